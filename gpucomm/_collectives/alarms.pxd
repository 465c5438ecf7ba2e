from gpucomm._collectives.plan cimport Plan
from gpucomm._transport.operation cimport Operation


# These two need the engine's lock.
cdef void raise_alarm(Operation *operation, const Plan *plan) noexcept nogil
# Fails the operation if a peer has raised an alarm about this collective.
cdef void heed_alarms(Operation *operation, const Plan *plan) noexcept nogil
# A quick look without the lock. False means that there is no alarm.
cdef bint may_have_alarms(const Plan *plan) noexcept nogil
