from gpucomm._p2p.arguments cimport Call
from gpucomm._progress.operation cimport Operation


# On the user's thread; nothing reaches MPI yet. NULL if memory ran out.
cdef Operation *prepare_plain_send(const Call *call) noexcept nogil
