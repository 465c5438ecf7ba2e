from libc.stdint cimport uint64_t


# Whether GPUCOMM_NVTX is on and a profiler listens. Constant after import.
cdef bint has_profiler

# Only if there is a profiler. Safe without the GIL, and a range may end on another thread.
cdef uint64_t start_range(const char *text) noexcept nogil
cdef void end_range(uint64_t range_id) noexcept nogil
