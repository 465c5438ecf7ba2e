from libc.stdint cimport int64_t, uint64_t

from gpucomm._collectives.direct.meeting cimport Meeting, Member
from gpucomm._collectives.plan cimport Plan, Range
from gpucomm._progress.api cimport Operation


# All need the progress lock. A bool is false for as long as it must be called again.

# Fills in the handles of this rank's Opening, or else leaves the plan UNABLE.
cdef bint export_buffers(Meeting *meeting) noexcept nogil
# Adds the ranges for one member, and returns how many.
cdef int list_ranges(const Meeting *meeting, Member *member) noexcept nogil
# For the v and w forms, where `is_everyone`: a hash of the blocks that this rank sends, less one of
# those that it expects. The ranks' add up to zero if their counts match.
cdef uint64_t balance_of(const Plan *plan) noexcept nogil
cdef void fail_for_counts(
    Operation *operation, const Plan *plan, int rank, int64_t theirs, int64_t ours) noexcept nogil
# Fails the operation unless the member's ranges have the sizes that this rank expects.
cdef void check_ranges(Operation *operation, const Meeting *meeting, Member *member) noexcept nogil
# Leaves it REACHED or OUT_OF_REACH.
cdef bint map_buffers(Meeting *meeting, Member *member) noexcept nogil
# The receive block after `block`, which starts at -1, that this rank reads from that one; or -1.
cdef int next_block_from(const Plan *plan, int rank, int block) noexcept nogil
# Where the member has what is read into the first such block, the second, and so on.
cdef Range mapped_range(const Member *member, int read) noexcept nogil
# Fills in `meeting.mapped`; for a rank that will launch nothing, with no addresses.
cdef void locate_buffers(Meeting *meeting, bint is_void) noexcept nogil
# Once this rank's kernels have ended, and the peers', or are queued.
cdef void release_buffers(Meeting *meeting) noexcept nogil
