"""A route that exists only in test_new_route.py: ipc's one copy, for every size but one."""

from gpucomm._base.counters cimport NOT_EXPORTABLE
from gpucomm._driver.table cimport Fault
from gpucomm._memory.api cimport MappingRequest, export_memory, release_requested_mapping
from gpucomm._progress.api cimport FINISHED, WAITING, RemoteKey, is_complete
from gpucomm._routes.route cimport Refusal, Route, Transfer, is_buffer_free
from gpucomm._routes.table cimport copy_directly, map_remote_key, refuse, refuse_after, route_named


cdef int offer(Transfer *transfer, RemoteKey *key, Refusal *refusal) noexcept nogil:
    cdef Fault fault
    if export_memory(transfer.memory, &key.ipc_handle, &fault) < 0:
        return refuse_after(transfer, refusal, &fault)
    key.offset = <size_t>transfer.address - key.ipc_handle.base
    return FINISHED


cdef int accept(Transfer *transfer, Refusal *refusal) noexcept nogil:
    if transfer.size == 300_001:
        return refuse(refusal, NOT_EXPORTABLE, "not that size")
    return map_remote_key(transfer, <MappingRequest *>transfer.state, refusal)


cdef int receive(Transfer *transfer, Refusal *refusal) noexcept nogil:
    cdef MappingRequest *mapped = <MappingRequest *>transfer.state
    if transfer.is_queued:
        return FINISHED if is_complete(transfer.operation, &transfer.done_event) else WAITING
    if is_buffer_free(transfer) and transfer.is_ready:
        return copy_directly(transfer, mapped.mapping.base + transfer.key.offset, NULL, refusal)
    return WAITING


cdef bint release(Transfer *transfer) noexcept nogil:
    release_requested_mapping(<MappingRequest *>transfer.state)
    return True


cdef Route *route = route_named("toy")
route.state_size = sizeof(MappingRequest)
route.offer, route.accept, route.receive, route.release = offer, accept, receive, release
