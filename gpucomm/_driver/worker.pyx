"""Threads for the driver calls that may wait for the device, which a progress pass must not make.

They exist only while there are jobs, and there are several so that one wait holds up no other.
"""

from libc.string cimport memset

from gpucomm._base.threads cimport (
    assert_that, atomic_add, atomic_exchange, atomic_store, monotonic_seconds, pthread_atfork,
    pthread_detach, pthread_mutex_lock, pthread_mutex_t, pthread_mutex_unlock, pthread_setname_np,
    start_thread, usleep,
)
from gpucomm._driver.context cimport relax_capture, restore_capture

cdef enum:
    MAX_WORKERS = 4

cdef double SECONDS_TO_END = 2

# Guards the queue and the count. Never held while a job runs.
cdef pthread_mutex_t lock
cdef Job *oldest = NULL
cdef Job *newest = NULL
cdef int64_t workers = 0  # atomic too


cdef Job *take_job() noexcept nogil:
    """NULL ends the worker."""
    global oldest
    pthread_mutex_lock(&lock)
    cdef Job *job = oldest
    if job == NULL:
        atomic_add(&workers, -1)
    else:
        oldest = job.next
    pthread_mutex_unlock(&lock)
    return job


cdef void run_jobs() noexcept nogil:
    cdef Job *job
    cdef int mode
    while (job := take_job()) != NULL:
        mode = relax_capture()
        job.result = job.run(job, &job.fault)
        restore_capture(mode)
        atomic_store(&job.state, JOB_DONE)


cdef void *run_worker(void *_unused) noexcept nogil:
    pthread_setname_np(pthread_self(), "gpucomm worker")
    run_jobs()
    return NULL


cdef void start_job(Job *job, int (*run)(Job *, Fault *) noexcept nogil) noexcept nogil:
    global newest, oldest
    cdef pthread_t thread
    assert_that(is_inside_pass(), "only a progress pass starts a job")
    assert_that(not is_running(job), "a job is started once at a time")
    job.run, job.next = run, NULL
    atomic_store(&job.state, JOB_RUNNING)
    pthread_mutex_lock(&lock)
    if oldest == NULL:
        oldest = job
    else:
        newest.next = job
    newest = job
    cdef bint needs_worker = atomic_load(&workers) < MAX_WORKERS
    atomic_add(&workers, needs_worker)
    pthread_mutex_unlock(&lock)
    if not needs_worker:
        return
    if start_thread(&thread, run_worker) == 0:
        pthread_detach(thread)
        return
    # A wait is better than a lost message.
    cdef int64_t in_pass = atomic_exchange(&thread_in_pass, 0)
    run_jobs()
    atomic_store(&thread_in_pass, in_pass)


cdef int poll_job(Job *job, Fault *fault) noexcept nogil:
    if is_running(job):
        return 0
    atomic_store(&job.state, JOB_IDLE)
    if job.result < 0:
        fault[0] = job.fault
        return -1
    return 1


cdef void await_workers() noexcept nogil:
    cdef double deadline = monotonic_seconds() + SECONDS_TO_END
    while atomic_load(&workers) and monotonic_seconds() < deadline:
        usleep(100)


cdef void after_fork_in_child() noexcept nogil:
    global oldest
    memset(&lock, 0, sizeof(lock))
    oldest = NULL
    atomic_store(&workers, 0)


pthread_atfork(NULL, NULL, after_fork_in_child)
