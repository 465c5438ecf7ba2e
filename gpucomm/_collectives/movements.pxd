from libc.stdint cimport int64_t

from gpucomm._collectives.plan cimport Plan
from gpucomm._collectives.segment cimport Segment


# This rank's segments. Another rank may have more, in which this one has no part.
cdef int64_t count_movement_segments(const Plan *plan) noexcept nogil
cdef void write_movement(Segment *segment) noexcept nogil
