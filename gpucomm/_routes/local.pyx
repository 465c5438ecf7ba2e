"""The local route, from a rank to itself: one copy, from the sender's own address."""

from gpucomm._driver.context cimport Context, context_of_memory
from gpucomm._driver.pointer cimport MEMORY_MANAGED, Memory, query_memory
from gpucomm._driver.table cimport Fault
from gpucomm._progress.api cimport FINISHED, WAITING, RemoteKey, is_complete
from gpucomm._routes.route cimport Refusal, Route, Transfer, is_buffer_free
from gpucomm._routes.table cimport copy_directly, refuse_after, route_named


cdef int offer(Transfer *transfer, RemoteKey *key, Refusal *_refusal) noexcept nogil:
    key.offset = <size_t>transfer.address
    return FINISHED


cdef int copy(Transfer *transfer, Refusal *refusal) noexcept nogil:
    """A GPU has no access to another's pool or VMM memory, unless that was granted."""
    cdef Context *source_context = NULL
    cdef Memory source
    cdef Fault fault
    if transfer.key.gpu != transfer.operation.context.gpu:
        if query_memory(transfer.key.offset, &source, &fault) < 0:
            return refuse_after(transfer, refusal, &fault)
        if source.kind != MEMORY_MANAGED:
            if (source_context := context_of_memory(&source, &fault)) == NULL:
                return refuse_after(transfer, refusal, &fault)
    return copy_directly(transfer, transfer.key.offset, NULL, refusal, source_context)


cdef int receive(Transfer *transfer, Refusal *refusal) noexcept nogil:
    if transfer.is_queued:
        return FINISHED if is_complete(transfer.operation, &transfer.done_event) else WAITING
    if is_buffer_free(transfer) and transfer.is_ready:
        return copy(transfer, refusal)
    return WAITING


cdef Route *route = route_named("local")
route.offer, route.receive = offer, receive
