from gpucomm._collectives.direct.meeting cimport Meeting, Member, Result
from gpucomm._collectives.plan cimport Plan
from gpucomm._progress.api cimport Operation


# All need the progress lock. A meeting lasts for one portion.

# The buffers must be ready for the peers' kernels. NULL if this rank has no peer to meet.
cdef Meeting *begin_meeting(Plan *plan) noexcept nogil
# False if it must be called again.
cdef bint send_openings(Operation *operation, Meeting *meeting) noexcept nogil
# Whether the latest exchange with the member is over, both ways.
cdef bint has_heard(Operation *operation, Member *member) noexcept nogil
# Notes what it says of the member's GPU and of its data's sources, and for `stats`.
cdef void read_opening(Operation *operation, Meeting *meeting, const Member *member) noexcept nogil
cdef void send_outcome(
    Operation *operation, Meeting *meeting, Member *member, Result result) noexcept nogil
# Once every exchange is over. It takes on any failure that a member has told of, and frees it.
# False if it must be called again.
cdef bint end_meeting(Operation *operation, Meeting *meeting) noexcept nogil
