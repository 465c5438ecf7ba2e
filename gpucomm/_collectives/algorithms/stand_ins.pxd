from libc.stdint cimport int64_t

from gpucomm._collectives.plan cimport Place, Plan
from gpucomm._collectives.schedule.segment cimport Segment
from gpucomm._driver.table cimport Fault


# Gives MPI host memory in the place of each buffer that it cannot take. This may pin memory, and
# so runs on the caller's thread.
cdef int open_staging(Plan *plan, Fault *fault) noexcept nogil
cdef void close_staging(Plan *plan) noexcept nogil

# One segment each, before and after MPI's own collective.
cdef void write_download(Segment *segment) noexcept nogil
cdef void write_upload(Segment *segment) noexcept nogil
# Between those and MPI's own, under the progress lock.
cdef int convert_input(Plan *plan, Fault *fault) noexcept nogil
cdef int convert_output(Plan *plan, Fault *fault) noexcept nogil


# For a plan that may become a schedule.
cdef bint may_overwrite_input(const Plan *plan) noexcept nogil
# The room that a snapshot of the send buffer takes there. On a device the workspace must have it.
cdef int64_t snapshot_size(const Plan *plan, Place place) noexcept nogil

# In this order, before the schedule.
cdef int open_snapshot(Plan *plan, Fault *fault) noexcept nogil
cdef void write_snapshot(Segment *segment) noexcept nogil
cdef void send_from_snapshot(Plan *plan) noexcept nogil
