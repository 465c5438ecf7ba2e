from gpucomm._p2p.arguments cimport Arguments
from gpucomm._progress.api cimport Operation


# On the user's thread, for a send that may be handed over; nothing reaches MPI yet. NULL if it must
# take another way.
cdef Operation *prepare_copied_send(const Arguments *args) noexcept nogil
