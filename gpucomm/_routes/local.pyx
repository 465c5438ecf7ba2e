"""The local route, from a rank to itself: one copy, from the sender's own address."""

from gpucomm._driver.context cimport Context, context_of_memory
from gpucomm._driver.pointer cimport MEMORY_MANAGED, Memory, query_memory
from gpucomm._driver.table cimport Fault
from gpucomm._progress.api cimport FINISHED, RemoteKey
from gpucomm._routes.route cimport Refusal, Route, Transfer
from gpucomm._routes.single_copy cimport (
    SingleCopy, on_control, receive_from, release_single_copy, send,
)
from gpucomm._routes.table cimport refuse_after, route_named


cdef struct State:
    SingleCopy copy
    Context *source_context


cdef int offer(Transfer *transfer, RemoteKey *key, Refusal *_refusal) noexcept nogil:
    key.offset = <size_t>transfer.address
    return FINISHED


cdef int accept(Transfer *transfer, Refusal *refusal) noexcept nogil:
    """A GPU has no access to another's pool or VMM memory, unless that was granted."""
    cdef State *state = <State *>transfer.state
    cdef Memory source
    cdef Fault fault
    if transfer.key.gpu != transfer.operation.context.gpu:
        if query_memory(transfer.key.offset, &source, &fault) < 0:
            return refuse_after(transfer, refusal, &fault)
        if source.kind != MEMORY_MANAGED:
            state.source_context = context_of_memory(&source, &fault)
            if state.source_context == NULL:
                return refuse_after(transfer, refusal, &fault)
    return FINISHED


cdef int receive(Transfer *transfer, Refusal *refusal) noexcept nogil:
    return receive_from(
        transfer, transfer.key.offset, (<State *>transfer.state).source_context, refusal
    )


cdef Route *route = route_named("local")
route.state_size = sizeof(State)
route.offer, route.send, route.accept, route.receive = offer, send, accept, receive
route.on_control, route.release = on_control, release_single_copy
