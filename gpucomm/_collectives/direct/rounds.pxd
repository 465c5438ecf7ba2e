from gpucomm._collectives.direct.meeting cimport Meeting
from gpucomm._progress.api cimport Operation, Progress


# Both need the progress lock, and a meeting whose openings are sent.

# FINISHED once the plan says how its schedule is to be written. That must not run if
# `meeting.has_declined`, or if the plan's sizes differ.
cdef Progress advance_opening(Operation *operation, Meeting *meeting) noexcept nogil
# FINISHED once no peer's kernel uses the buffers. Then `must_redo` says whether a schedule of
# messages has yet to do what `plan.launched` leaves.
cdef Progress advance_closing(
    Operation *operation, Meeting *meeting, bint *must_redo) noexcept nogil
