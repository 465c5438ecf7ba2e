from gpucomm._progress.operation cimport Operation


# One request of a wait.
cdef struct Awaited:
    void *slot  # where the request object keeps its handle
    Operation *operation  # what the handle stands for, if that is unfinished; else NULL


# These keep the engine turning, and return MPI's error code. No request may be persistent.
cdef int wait_for_one(const Awaited *awaited) noexcept nogil
cdef int wait_for_all(const Awaited *awaited, int count) noexcept nogil
