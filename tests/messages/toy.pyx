"""A route that exists only in test_new_route.py: ipc's one copy, for every size but one."""

from gpucomm._base.counters cimport NOT_EXPORTABLE
from gpucomm._driver.table cimport Fault
from gpucomm._memory.api cimport MappingRequest, export_memory, release_requested_mapping
from gpucomm._progress.api cimport FINISHED, RemoteKey
from gpucomm._routes.route cimport Refusal, Route, Transfer
from gpucomm._routes.single_copy cimport SingleCopy, receive_from
from gpucomm._routes.table cimport map_remote_key, refuse, refuse_after, route_named


cdef struct State:
    SingleCopy copy
    MappingRequest mapped


cdef int offer(Transfer *transfer, RemoteKey *key, Refusal *refusal) noexcept nogil:
    cdef Fault fault
    if export_memory(transfer.memory, &key.ipc_handle, &fault) < 0:
        return refuse_after(transfer, refusal, &fault)
    key.offset = <size_t>transfer.address - key.ipc_handle.base
    return FINISHED


cdef int accept(Transfer *transfer, Refusal *refusal) noexcept nogil:
    if transfer.size == 300_001:
        return refuse(refusal, NOT_EXPORTABLE, "not that size")
    return map_remote_key(transfer, &(<State *>transfer.state).mapped, refusal)


cdef int receive(Transfer *transfer, Refusal *refusal) noexcept nogil:
    cdef State *state = <State *>transfer.state
    return receive_from(transfer, state.mapped.mapping.base + transfer.key.offset, NULL, refusal)


cdef bint release(Transfer *transfer) noexcept nogil:
    release_requested_mapping(&(<State *>transfer.state).mapped)
    return True


cdef Route *route = route_named("toy")
route.state_size = sizeof(State)
route.offer, route.accept, route.receive, route.release = offer, accept, receive, release
