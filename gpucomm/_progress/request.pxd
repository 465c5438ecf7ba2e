from gpucomm._progress.operation cimport Operation


# Gives the operation a real MPI request. Call before submitting it. Returns MPI's error code.
cdef int attach_grequest(Operation *operation) noexcept nogil
