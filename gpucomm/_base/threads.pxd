# Declarations only: there is no module behind this file.
from libc.stdint cimport int64_t
from posix.signal cimport SIG_SETMASK, sigfillset, sigset_t
from posix.time cimport CLOCK_MONOTONIC, timespec


cdef extern from "gpucomm/threads.h" nogil:
    int64_t atomic_load "gc_load"(const int64_t *cell)
    void atomic_store "gc_store"(int64_t *cell, int64_t value)
    void atomic_publish "gc_publish"(int64_t *cell, int64_t value)
    int64_t atomic_add "gc_add"(int64_t *cell, int64_t amount)
    int64_t atomic_exchange "gc_exchange"(int64_t *cell, int64_t value)
    double monotonic_seconds "gc_seconds"()

    const bint GPUCOMM_ASSERTIONS
    # `holds` must have no side effect.
    void assert_that "gc_assert"(bint holds, const char *rule)
    void abort_on_invariant "gc_abort"(const char *text, const char *more)


# On Linux a zeroed mutex or condition variable is ready for use.
cdef extern from "<pthread.h>" nogil:
    ctypedef struct pthread_mutex_t:
        pass
    ctypedef struct pthread_cond_t:
        pass
    ctypedef struct pthread_condattr_t:
        pass
    ctypedef unsigned long pthread_t

    int pthread_mutex_lock(pthread_mutex_t *mutex)
    int pthread_mutex_trylock(pthread_mutex_t *mutex)
    int pthread_mutex_unlock(pthread_mutex_t *mutex)
    int pthread_condattr_init(pthread_condattr_t *attributes)
    int pthread_condattr_setclock(pthread_condattr_t *attributes, int clock)
    int pthread_cond_init(pthread_cond_t *condition, const pthread_condattr_t *attributes)
    int pthread_cond_wait(pthread_cond_t *condition, pthread_mutex_t *mutex)
    int pthread_cond_timedwait(
        pthread_cond_t *condition, pthread_mutex_t *mutex, const timespec *deadline)
    int pthread_cond_signal(pthread_cond_t *condition)
    int pthread_cond_broadcast(pthread_cond_t *condition)
    int pthread_create(
        pthread_t *thread, const void *attributes,
        void *(*run)(void *) noexcept nogil, void *argument)
    pthread_t pthread_self()
    int pthread_setname_np(pthread_t thread, const char *name)
    int pthread_detach(pthread_t thread)
    int pthread_join(pthread_t thread, void **result)
    int pthread_atfork(
        void (*prepare)() noexcept nogil, void (*parent)() noexcept nogil,
        void (*child)() noexcept nogil)


cdef extern from "<signal.h>" nogil:
    int pthread_sigmask(int how, const sigset_t *mask, sigset_t *previous)


cdef extern from "<sched.h>" nogil:
    int sched_yield()


cdef extern from "<unistd.h>" nogil:
    int usleep(unsigned microseconds)


cdef inline int start_thread(pthread_t *thread, void *(*run)(void *) noexcept nogil) noexcept nogil:
    """One that takes no signals, so that they keep going to the program's own threads."""
    cdef sigset_t everything, previous
    sigfillset(&everything)
    pthread_sigmask(SIG_SETMASK, &everything, &previous)
    cdef int code = pthread_create(thread, NULL, run, NULL)
    pthread_sigmask(SIG_SETMASK, &previous, NULL)
    return code


cdef inline void use_monotonic_clock(pthread_cond_t *condition) noexcept nogil:
    """For `wait_until`, before any other use."""
    cdef pthread_condattr_t attributes
    pthread_condattr_init(&attributes)
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC)
    pthread_cond_init(condition, &attributes)


cdef inline void wait_until(
    pthread_cond_t *condition, pthread_mutex_t *mutex, double moment,
) noexcept nogil:
    cdef timespec deadline
    deadline.tv_sec = <long>moment
    deadline.tv_nsec = <long>((moment - <double>deadline.tv_sec) * 1e9)
    pthread_cond_timedwait(condition, mutex, &deadline)


# A mutex that pollers share with threads that need it once. A plain mutex would let a poller
# take it back forever, so pollers stand aside while anyone waits.
cdef struct PolledLock:
    pthread_mutex_t mutex
    int64_t waiters
    int64_t holder  # atomic; kept only in test builds


cdef inline void set_holder(PolledLock *lock, bint is_held) noexcept nogil:
    if GPUCOMM_ASSERTIONS:
        atomic_publish(&lock.holder, pthread_self() if is_held else 0)


cdef inline bint is_holder(const PolledLock *lock) noexcept nogil:
    """Only for assertions."""
    return GPUCOMM_ASSERTIONS and <pthread_t>atomic_load(&lock.holder) == pthread_self()


cdef inline void assert_held(const PolledLock *lock) noexcept nogil:
    assert_that(is_holder(lock), "the caller holds the lock")


cdef inline void acquire(PolledLock *lock) noexcept nogil:
    assert_that(not is_holder(lock), "a thread does not wait for a lock that it holds")
    if pthread_mutex_trylock(&lock.mutex) != 0:
        atomic_add(&lock.waiters, 1)
        pthread_mutex_lock(&lock.mutex)
        atomic_add(&lock.waiters, -1)
    set_holder(lock, True)


cdef inline bint try_acquire(PolledLock *lock) noexcept nogil:
    if atomic_load(&lock.waiters) or pthread_mutex_trylock(&lock.mutex) != 0:
        return False
    set_holder(lock, True)
    return True


cdef inline void release(PolledLock *lock) noexcept nogil:
    assert_held(lock)
    set_holder(lock, False)
    pthread_mutex_unlock(&lock.mutex)
