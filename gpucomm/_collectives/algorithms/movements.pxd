from libc.stdint cimport int64_t

from gpucomm._collectives.plan cimport Plan
from gpucomm._collectives.schedule.segment cimport Segment
from gpucomm._message.blocks cimport Block


# This rank's segments. Another rank may have more, in which this one has no part.
cdef int64_t count_movement_segments(const Plan *plan) noexcept nogil
cdef void write_movement(Segment *segment) noexcept nogil
# Whether the block is one message's, as it is: that takes any datatype, and a shorter message.
cdef bint travels_whole(const Plan *plan, const Block *block) noexcept nogil
