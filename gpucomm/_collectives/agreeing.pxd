from libc.stdint cimport int64_t

from gpucomm._collectives.plan cimport Plan
from gpucomm._driver.table cimport Fault
from gpucomm._mpi.table cimport Handle
from gpucomm._progress.api cimport Control, Operation


cdef bint is_small_size(const Plan *plan, int64_t size) noexcept nogil

# Each round is one of MPI's collectives, so the caller's sequence number must be current. It blocks
# unless there is a request, and its second function follows once it is over. The first returns
# MPI's code.

cdef int hear_root(Plan *plan, Handle *request) noexcept nogil
cdef int follow_root(Plan *plan, Fault *fault) noexcept nogil
cdef int begin_agreeing(Plan *plan, Handle *request) noexcept nogil
cdef void end_agreeing(Plan *plan) noexcept nogil

cdef void fail_for_sizes(Operation *operation, const Plan *plan) noexcept nogil


cdef struct SentNotifications:
    Control control
    int unheard
    Handle *requests


# These need the progress lock.

# Tells the ranks that would get the failed operation's data. NULL if there are none.
cdef SentNotifications *notify_error(Operation *operation, const Plan *plan) noexcept nogil
# True, and then it is freed, once they all have the control message.
cdef bint is_heard(Operation *operation, SentNotifications *notifications) noexcept nogil
# Fails the operation if a peer has raised an error notification about this collective. Its control
# message has been matched by the end of MPI's own call, but is delivered only once `has_delivered`
# says so.
cdef void fail_if_notified(Operation *operation, const Plan *plan) noexcept nogil

# A quick look without the lock. False means that there is none.
cdef bint may_have_notifications(const Plan *plan) noexcept nogil


cdef inline bint may_be_notified(const Plan *plan) noexcept nogil:
    """Such a rank must keep reading its control messages while it waits for MPI."""
    return plan.is_small and plan.comm.has_devices and plan.receive != NULL
