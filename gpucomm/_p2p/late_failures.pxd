from libc.stdint cimport int64_t

from gpucomm._base.threads cimport atomic_load
from gpucomm._p2p.receive_state cimport Reception
from gpucomm._progress.communicator cimport Channel, late_failures


cdef int64_t unconfirmed_receives  # atomic; over all channels

# Under the engine's lock, for a receive whose call may return before its sender's work has ended.
cdef void add_unconfirmed(Reception *reception) noexcept nogil
cdef void remove_unconfirmed(Reception *reception) noexcept nogil
# Needs the GIL. Each failure is raised once.
cdef int raise_late_failure(Channel *channel) except -1
# Once the engine has stopped.
cdef void fail_exit_if_unraised() noexcept nogil


cdef inline bint may_have_late_failures() noexcept nogil:
    return atomic_load(&unconfirmed_receives) or atomic_load(&late_failures)
