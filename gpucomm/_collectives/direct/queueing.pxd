from gpucomm._collectives.direct.meeting cimport Meeting, Member
from gpucomm._collectives.plan cimport Drain, Plan
from gpucomm._memory.api cimport MappingRequest
from gpucomm._progress.api cimport Event, IpcEventHandle, Operation


# All need the progress lock, and serve a plan that queues nothing too. A bool is false for as long
# as it must be called again.

# If it can, it makes a wait stream wait for the two events, and releases them.
cdef void begin_queueing(Operation *operation, Plan *plan, Event *ready_events) noexcept nogil
cdef bint is_drained(Operation *operation, Plan *plan, Drain *drain) noexcept nogil
# Before steps that the host orders.
cdef bint stop_queueing(Operation *operation, Plan *plan) noexcept nogil
# After the last step. Once true, the operation may finish.
cdef bint end_queueing(Operation *operation, Plan *plan) noexcept nogil

# Names an event after what is queued, or else waits for that.
cdef bint mark_for_peers(
    Operation *operation, Plan *plan, int acks, IpcEventHandle *name, Drain *drain) noexcept nogil
# Later steps then come after the event in the member's Opening, or in its Outcome.
cdef bint is_after_opening(Operation *operation, Meeting *meeting, Member *member) noexcept nogil
cdef bint is_after_outcome(Operation *operation, Meeting *meeting, Member *member) noexcept nogil
# Releases it, at once or when the queued work is over.
cdef void release_after_work(Plan *plan, MappingRequest *request) noexcept nogil
