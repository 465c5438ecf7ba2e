from gpucomm._collectives.plan cimport Plan
from gpucomm._collectives.schedule.segment cimport Segment


# Gives MPI host memory in the place of each buffer that it cannot take. This may pin memory, and
# so runs on the caller's thread. It and the two conversions return MPI's error code.
cdef int open_staging(Plan *plan) noexcept nogil
cdef void close_staging(Plan *plan) noexcept nogil

# One segment each, before and after MPI's own collective.
cdef void write_download(Segment *segment) noexcept nogil
cdef void write_upload(Segment *segment) noexcept nogil
# Between those and MPI's own, under the engine's lock.
cdef int convert_input(Plan *plan) noexcept nogil
cdef int convert_output(Plan *plan) noexcept nogil
