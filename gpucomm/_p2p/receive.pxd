from gpucomm._mpi.table cimport Handle, Status
from gpucomm._p2p.arguments cimport Arguments
from gpucomm._progress.api cimport Operation, Probed


# All run on the user's thread, before the operation is submitted.

# Nothing reaches MPI yet. NULL if memory ran out.
cdef Operation *prepare_receive(const Arguments *args) noexcept nogil
# The same for a message from gpucomm's own sends that nobody wants. The call's buffer is empty.
cdef Operation *prepare_discarding_receive(const Arguments *args) noexcept nogil
# Posts it, or gives it the message that a probe took, which it frees. Failures stay in it.
cdef void post_prepared_receive(Operation *operation, Probed *probed) noexcept nogil
# Or: MPI has already received this message, which may be an RTS, into the host buffer.
cdef void adopt_received(Operation *operation, const Status *status) noexcept nogil


# Takes over `request`, a posted receive into the call's host buffer, which may hold an RTS.
# If memory ran out, the receive is cancelled and the result is NULL.
cdef Operation *watch_host_receive(const Arguments *args, Handle request) noexcept nogil
