from gpucomm._collectives.plan cimport Plan
from gpucomm._mpi.table cimport Handle
from gpucomm._progress.operation cimport Operation
from gpucomm._progress.wire cimport Note


cdef struct Alarming:
    Note note
    int unheard
    Handle *requests


# These need the engine's lock.

# Tells the ranks that would get the failed operation's data. NULL if there are none.
cdef Alarming *raise_alarm(Operation *operation, const Plan *plan) noexcept nogil
# True, and then it is freed, once they all have the note.
cdef bint is_heard(Operation *operation, Alarming *alarming) noexcept nogil
# Fails the operation if a peer has raised an alarm about this collective. Its note has been
# matched by the end of MPI's own call, but is delivered only once `has_delivered` says so.
cdef void heed_alarms(Operation *operation, const Plan *plan) noexcept nogil

# A quick look without the lock. False means that there is no alarm.
cdef bint may_have_alarms(const Plan *plan) noexcept nogil


cdef inline bint may_be_alarmed(const Plan *plan) noexcept nogil:
    """Such a rank must keep reading its notes while it waits for MPI."""
    return plan.is_small and plan.channel.has_devices and plan.receive != NULL
