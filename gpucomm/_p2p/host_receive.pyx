"""A nonblocking host receive. It seldom gets an envelope, so it stays small until it does."""

from libc.stdint cimport int64_t

from gpucomm._base.counters cimport ROUTE_HOST
from gpucomm._mpi.table cimport Status, bytes_in, mpi, source_of
from gpucomm._p2p.receive cimport adopt_received, prepare_receive
from gpucomm._progress.operation cimport (
    FINISHED, MOVED, TRANSFER_FAILURE, WAITING, Progress, cancellable_is_over, fail, has_failed,
    new_operation, record_transfer, release_operation, was_cancelled,
)
from gpucomm._progress.wire cimport ENVELOPE_SIZE


cdef struct HostReceive:
    Operation operation
    Call call
    Handle request
    Operation *reception  # never submitted: this operation advances it


cdef Operation *watch_host_receive(const Call *call, Handle request) noexcept nogil:
    cdef Operation *operation = new_operation(sizeof(HostReceive), await_message, call.channel)
    cdef Status status
    if operation == NULL:
        mpi.cancel(&request)
        mpi.wait(&request, &status)
    else:
        (<HostReceive *>operation).call = call[0]
        (<HostReceive *>operation).request = request
    return operation


cdef Progress await_message(Operation *operation) noexcept nogil:
    cdef HostReceive *receive = <HostReceive *>operation
    if not cancellable_is_over(operation, &receive.request):
        return WAITING
    if has_failed(operation) or was_cancelled(operation):
        return FINISHED
    cdef int64_t size = bytes_in(&operation.status)
    if size != ENVELOPE_SIZE:
        record_transfer(NULL, "received", "from", source_of(&operation.status)[0], ROUTE_HOST, size)
        return FINISHED
    receive.reception = prepare_receive(&receive.call)
    if receive.reception == NULL:
        fail(operation, TRANSFER_FAILURE, "out of host memory")
        return FINISHED
    receive.reception.carrier = operation
    adopt_received(receive.reception, &operation.status)
    operation.advance = await_reception
    return MOVED


cdef Progress await_reception(Operation *operation) noexcept nogil:
    cdef Operation *reception = (<HostReceive *>operation).reception
    cdef Progress progress = reception.advance(reception)
    if progress == FINISHED:
        operation.status, operation.failure = reception.status, reception.failure
        release_operation(reception)
    return progress
