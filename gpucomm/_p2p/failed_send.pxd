from gpucomm._p2p.arguments cimport Call, Ticket
from gpucomm._progress.operation cimport Operation


# Under the engine's lock, for a send that will not be posted. If the driver is why, the receive
# that it would have matched fails too, unless the call may be repeated. True if it does fail, and
# then the ticket, issued or not, is no longer the send's to end.
cdef bint announce_failure(Operation *send, const Call *call, Ticket *ticket) noexcept nogil
# The same with the GIL and not the lock, for a send that has no operation yet.
cdef bint announce_error(const Call *call, object error) except -1
