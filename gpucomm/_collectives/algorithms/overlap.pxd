from libc.stdint cimport int64_t

from gpucomm._collectives.plan cimport Place, Plan
from gpucomm._collectives.schedule.segment cimport Segment


# For a plan that may become a schedule.
cdef bint may_overwrite_input(const Plan *plan) noexcept nogil
# The room that a snapshot of the send buffer takes there. On a device the workspace must have it.
cdef int64_t snapshot_size(const Plan *plan, Place place) noexcept nogil

# In this order, before the schedule. The first returns MPI's error code.
cdef int open_snapshot(Plan *plan) noexcept nogil
cdef void write_snapshot(Segment *segment) noexcept nogil
cdef void send_from_snapshot(Plan *plan) noexcept nogil
