from gpucomm._progress.operation cimport Operation, Progress

ctypedef Progress (*Visit)(Operation *) noexcept nogil


# All need the engine's lock.

cdef void enrol(Operation *operation) noexcept nogil
cdef void strike_off(Operation *operation) noexcept nogil
# For an unfinished operation that is likely to move soon.
cdef void keep_in_view(Operation *operation) noexcept nogil

# Whether a round now leaves some patient operations out. Without the lock, this is a hint.
cdef bint is_crowded() noexcept nogil
# `visit` may strike off its own operation, and no other. True if any visit was not WAITING.
cdef bint visit_all(Visit visit) noexcept nogil
# The same for those that are due. `rate` is how many visits to spend on searching a crowd, for
# each second since the last round.
cdef bint visit_due(Visit visit, double rate) noexcept nogil
# For one that is about to move, and to finish soon.
cdef void make_urgent(Operation *operation) noexcept nogil
