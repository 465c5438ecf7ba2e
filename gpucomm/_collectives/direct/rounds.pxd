from gpucomm._collectives.direct.meeting cimport Meeting
from gpucomm._collectives.plan cimport Plan
from gpucomm._progress.api cimport Operation, Progress


# All need the progress lock, and are called in this order, within one portion.

# The buffers must be ready for the peers' kernels. NULL if this rank has no peer to meet, or if
# memory ran out, which fails the operation.
cdef Meeting *begin_meeting(Operation *operation, Plan *plan) noexcept nogil
# FINISHED once the plan says how its schedule is to be written. That must not run if
# `meeting.has_declined`, or if the plan's sizes differ.
cdef Progress advance_opening(Operation *operation, Meeting *meeting) noexcept nogil
# FINISHED, and then it is freed, once no peer's kernel uses the buffers. Then `must_redo` says
# whether a schedule of messages has yet to do what `plan.launched` leaves.
cdef Progress advance_closing(
    Operation *operation, Meeting *meeting, bint *must_redo) noexcept nogil
