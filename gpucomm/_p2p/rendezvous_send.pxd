from gpucomm._p2p.arguments cimport Arguments
from gpucomm._progress.api cimport Operation


# On the user's thread; nothing reaches MPI yet. NULL if memory ran out.
cdef Operation *prepare_rendezvous_send(const Arguments *args) noexcept nogil
