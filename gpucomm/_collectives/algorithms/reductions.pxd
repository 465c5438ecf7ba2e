from libc.stdint cimport int64_t

from gpucomm._collectives.plan cimport Plan
from gpucomm._collectives.schedule.segment cimport Segment


cdef int64_t count_reduction_segments(const Plan *plan) noexcept nogil
cdef void write_reduction(Segment *segment) noexcept nogil
