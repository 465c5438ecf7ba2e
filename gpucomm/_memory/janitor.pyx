"""The thread that closes idle mappings.

A close waits for the whole device, and the driver holds up other threads' copies meanwhile. So it
deadlocks with a running kernel that depends on a later message, and no driver call tells whether
there is one. The janitor puts a close off while it can see work, but not for long: a sender that
has run out of memory gets back what it frees only once the mapping is closed.
"""

from libc.math cimport INFINITY
from libc.string cimport memset
from posix.time cimport CLOCK_MONOTONIC, timespec

from gpucomm._base.log cimport LOG_WARNING, log
from gpucomm._base.threads cimport (
    monotonic_seconds, pthread_atfork, pthread_cond_signal, pthread_cond_t, pthread_cond_timedwait,
    pthread_cond_wait, pthread_join, pthread_mutex_lock, pthread_mutex_unlock, pthread_t,
    start_thread,
)
from gpucomm._driver.context cimport (
    Context, enter, is_alive, leave, relax_capture, restore_capture,
)
from gpucomm._driver.table cimport GC_CAPTURE_IMPLICIT, GC_NOT_READY, GC_STREAM_LEGACY, Fault, cu
from gpucomm._memory.mappings cimport Mapping, cache, close_unused, end_idling, first_over_limit

import atexit

from gpucomm._base import settings

cdef extern from "<pthread.h>" nogil:
    ctypedef struct pthread_condattr_t:
        pass
    int pthread_condattr_init(pthread_condattr_t *attributes)
    int pthread_condattr_setclock(pthread_condattr_t *attributes, int clock)
    int pthread_cond_init(pthread_cond_t *condition, const pthread_condattr_t *attributes)


cdef struct Janitor:
    pthread_t thread
    pthread_cond_t alarm
    bint is_started
    bint is_parked
    double next_round


# A round asks once about each context. They are few, since a query can ruin a capture that begins
# just after `is_visibly_busy` has looked for one.
cdef double SECONDS_BETWEEN_ROUNDS = 0.25
cdef double LONGEST_DELAY = 4
cdef double idle_timeout = settings.IPC_IDLE_TIMEOUT

# Under the cache's lock, which everything below is called with.
cdef Janitor janitor
cdef bint exiting = False


cdef bint is_visibly_busy(Context *context) noexcept nogil:
    """Only the default stream can be asked: any other of the program's may have been destroyed."""
    cdef Fault fault
    cdef int capturing = 0
    pthread_mutex_unlock(&cache.lock)
    cdef int mode = relax_capture()
    cdef int entered = enter(context, &fault) if is_alive(context) else -1
    cdef bint is_busy = entered >= 0 and (
        cu.stream_is_capturing(GC_STREAM_LEGACY, &capturing) == GC_CAPTURE_IMPLICIT
        or cu.stream_query(GC_STREAM_LEGACY) == GC_NOT_READY
    )
    leave(entered)
    restore_capture(mode)
    pthread_mutex_lock(&cache.lock)
    return is_busy


cdef inline bint is_idle_since(const Mapping *mapping, double moment) noexcept nogil:
    return mapping != NULL and mapping.idle_since <= moment


cdef void close_older(double moment, Context *context) noexcept nogil:
    """Those of the context, or of any for NULL, that have been idle since that moment."""
    cdef Mapping *mapping = cache.oldest_idle
    while not exiting and is_idle_since(mapping, moment):
        if context == NULL or mapping.context == context:
            end_idling(mapping)
            close_unused(mapping)
            mapping = cache.oldest_idle  # the lock was let go
        else:
            mapping = mapping.newer


cdef Context *next_to_ask(double moment) noexcept nogil:
    """A context with mappings idle since that moment. Each is returned once for one moment."""
    cdef Context *context = NULL
    cdef Mapping *mapping = cache.oldest_idle
    while is_idle_since(mapping, moment):
        if context == NULL and mapping.last_round != moment:
            context = mapping.context
        if mapping.context == context:
            mapping.last_round = moment
        mapping = mapping.newer
    return context


cdef void close_expired(double now) noexcept nogil:
    cdef double moment = now - idle_timeout
    cdef Context *context
    while not exiting and (context := next_to_ask(moment)) != NULL:
        if not is_visibly_busy(context):
            close_older(moment, context)
    # Last, since these wait for their busy contexts.
    close_older(moment + SECONDS_BETWEEN_ROUNDS - LONGEST_DELAY, NULL)


cdef double tidy() noexcept nogil:
    """Does one thing that is due, and returns when to look again."""
    cdef double due, now = monotonic_seconds()
    cdef Mapping *mapping = first_over_limit()
    # Never put off: the next receive would then do it, and hold up the engine meanwhile.
    if mapping != NULL:
        end_idling(mapping)
        close_unused(mapping)
        return now
    if cache.oldest_idle == NULL:
        # Staying on a timer while there is traffic spares each release the wake-up call.
        due = cache.last_release + idle_timeout
        return due if now < due else INFINITY
    due = max(cache.oldest_idle.idle_since + idle_timeout, janitor.next_round)
    if now < due:
        return due
    close_expired(now)
    janitor.next_round = monotonic_seconds() + SECONDS_BETWEEN_ROUNDS
    return now


cdef void *run(void *unused) noexcept nogil:
    cdef double due
    cdef timespec deadline
    <void>unused
    pthread_mutex_lock(&cache.lock)
    while not exiting:
        due = tidy()
        if due == INFINITY:
            janitor.is_parked = True
            pthread_cond_wait(&janitor.alarm, &cache.lock)
            janitor.is_parked = False
        elif not exiting and monotonic_seconds() < due:
            deadline.tv_sec = <long>due
            deadline.tv_nsec = <long>((due - <double>deadline.tv_sec) * 1e9)
            pthread_cond_timedwait(&janitor.alarm, &cache.lock, &deadline)
    pthread_mutex_unlock(&cache.lock)
    return NULL


cdef void start_janitor() noexcept nogil:
    cdef pthread_condattr_t attributes
    if janitor.is_started or exiting:
        return
    pthread_condattr_init(&attributes)
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC)
    pthread_cond_init(&janitor.alarm, &attributes)
    janitor.is_started = start_thread(&janitor.thread, run) == 0
    if not janitor.is_started:
        log(LOG_WARNING, "ipc: cannot start a thread; idle mappings stay until gpucomm.trim()")


cdef void alert_janitor() noexcept nogil:
    if janitor.is_parked or first_over_limit() != NULL:
        pthread_cond_signal(&janitor.alarm)


def _stop() -> None:
    """The cache goes on working without it, for the messages that MPI's finalisation ends."""
    global exiting
    cdef bint running
    with nogil:
        pthread_mutex_lock(&cache.lock)
        running = janitor.is_started and not exiting
        exiting = True
        pthread_cond_signal(&janitor.alarm)
        pthread_mutex_unlock(&cache.lock)
        if running:
            pthread_join(janitor.thread, NULL)


cdef void after_fork_in_child() noexcept nogil:
    memset(&janitor, 0, sizeof(janitor))


pthread_atfork(NULL, NULL, after_fork_in_child)
atexit.register(_stop)
