from gpucomm._collectives.direct.meeting cimport Meeting
from gpucomm._progress.api cimport Operation, Progress


# Both need the progress lock, and a meeting whose openings are sent.

# Before the schedule is written. That then runs beside `advance_pairs`.
cdef void begin_pairs(Meeting *meeting) noexcept nogil
# FINISHED, from then on, once no peer's kernel uses the buffers.
cdef Progress advance_pairs(Operation *operation, Meeting *meeting) noexcept nogil
# False while the schedule's messages would overtake work that is only queued.
cdef bint may_send_messages(Operation *operation, Meeting *meeting) noexcept nogil
