from gpucomm._mpi.table cimport Handle
from gpucomm._p2p.arguments cimport Call
from gpucomm._progress.operation cimport Operation


# Takes over `request`, a posted receive into the call's host buffer, which may hold an envelope.
# If memory ran out, the receive is cancelled and the result is NULL.
cdef Operation *watch_host_receive(const Call *call, Handle request) noexcept nogil
