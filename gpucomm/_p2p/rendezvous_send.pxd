from gpucomm._p2p.arguments cimport Arguments
from gpucomm._progress.api cimport Event, Operation


# On the user's thread; nothing reaches MPI yet. NULL if memory ran out.
cdef Operation *prepare_rendezvous_send(const Arguments *args) noexcept nogil
# For one that is prepared: the end of its pack in the user's stream, which the caller must release.
cdef Event take_pack_event(Operation *operation) noexcept nogil
