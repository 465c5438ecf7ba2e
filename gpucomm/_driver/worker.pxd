from libc.stdint cimport int64_t

from gpucomm._base.threads cimport (
    GPUCOMM_ASSERTIONS, abort_on_invariant, atomic_load, pthread_self, pthread_t,
)
from gpucomm._driver.table cimport Fault


cdef enum:
    JOB_IDLE
    JOB_RUNNING
    JOB_DONE


# Zeroed, it is idle. Whoever starts it embeds it first in a struct with the arguments and results,
# and leaves all of that alone while it runs.
cdef struct Job:
    int (*run)(Job *, Fault *) noexcept nogil
    int64_t state  # atomic
    int result
    Fault fault
    Job *next


# Atomic: the thread that is making a progress pass, or 0.
cdef int64_t thread_in_pass

# All are safe on any thread without the GIL.

# `run` is called on a worker thread, in relaxed capture mode, and may wait for the device. It must
# not wait for another job, which may be queued behind it.
cdef void start_job(Job *job, int (*run)(Job *, Fault *) noexcept nogil) noexcept nogil
# For one that was started: 0 while it runs, and then 1 or -1. After either it is idle again.
cdef int poll_job(Job *job, Fault *fault) noexcept nogil
# Gives the jobs that are left a moment to end, so that the driver is not unloaded under them.
cdef void await_workers() noexcept nogil


cdef inline bint is_idle(const Job *job) noexcept nogil:
    return atomic_load(&job.state) == JOB_IDLE


cdef inline bint is_running(const Job *job) noexcept nogil:
    return atomic_load(&job.state) == JOB_RUNNING


cdef inline bint is_inside_pass() noexcept nogil:
    """Whether one is further up this thread's stack, so that waiting for one would never end."""
    return <pthread_t>atomic_load(&thread_in_pass) == pthread_self()


cdef inline void assert_may_block(const char *call) noexcept nogil:
    """A pass holds up every transfer of the process, and may run inside MPI's own progress loop."""
    if GPUCOMM_ASSERTIONS and is_inside_pass():
        abort_on_invariant("a progress pass made the blocking call ", call)
