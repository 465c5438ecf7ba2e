from gpucomm._p2p.arguments cimport Arguments, SendSequence
from gpucomm._progress.api cimport Operation


# On the user's thread; nothing reaches MPI yet. NULL if memory ran out.
cdef Operation *prepare_eager_send(const Arguments *args) noexcept nogil


# Under the progress lock, for a send that will not be posted. If the driver is why, the receive
# that it would have matched fails too, unless the call may be repeated. True if it does fail, and
# then the sequence number, issued or not, is no longer the send's to end.
cdef bint announce_failure(
    Operation *send, const Arguments *args, SendSequence *sequence) noexcept nogil
# The same with the GIL and not the lock, for a send that has no operation yet.
cdef bint announce_error(const Arguments *args, object error) except -1
