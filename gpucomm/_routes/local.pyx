"""The local route, from a rank to itself: one copy, from the sender's own address."""

from gpucomm._progress.api cimport FINISHED, WAITING, RemoteKey, is_complete
from gpucomm._routes.route cimport Refusal, Route, Transfer, is_buffer_free
from gpucomm._routes.table cimport copy_directly, route_named


cdef int offer(Transfer *transfer, RemoteKey *key, Refusal *_refusal) noexcept nogil:
    key.offset = <size_t>transfer.address
    return FINISHED


cdef int receive(Transfer *transfer, Refusal *refusal) noexcept nogil:
    if transfer.is_queued:
        return FINISHED if is_complete(transfer.operation, &transfer.done_event) else WAITING
    if is_buffer_free(transfer) and transfer.is_ready:
        return copy_directly(transfer, transfer.key.offset, NULL, refusal)
    return WAITING


cdef Route *route = route_named("local")
route.offer, route.receive = offer, receive
