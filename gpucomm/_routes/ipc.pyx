"""The ipc route: the receiver maps the sender's allocation, and makes one copy."""

from gpucomm._base.counters cimport MAPPINGS_OVER_LIMIT, NOT_EXPORTABLE, VMM_FAILED
from gpucomm._base.threads cimport atomic_load
from gpucomm._driver.pointer cimport MEMORY_VMM
from gpucomm._driver.table cimport Fault
from gpucomm._driver.worker cimport is_idle
from gpucomm._memory.api cimport (
    IpcHandle, MappingRequest, add_importer, export_range, has_room_for, release_requested_mapping,
    why_not_exportable,
)
from gpucomm._progress.api cimport FINISHED, WAITING, Peer, RemoteKey
from gpucomm._routes.route cimport Refusal, Route, Transfer, peer_process
from gpucomm._routes.single_copy cimport (
    SingleCopy, on_control, receive_from, release_single_copy, send,
)
from gpucomm._routes.table cimport map_remote_key, maps_vmm, refuse, refuse_after, route_named


cdef struct State:
    SingleCopy copy
    IpcHandle offered  # the sender's
    MappingRequest mapped  # the receiver's


cdef inline State *state_of(Transfer *transfer) noexcept nogil:
    return <State *>transfer.state


cdef int offer(Transfer *transfer, RemoteKey *key, Refusal *refusal) noexcept nogil:
    cdef bint is_vmm = transfer.memory.kind == MEMORY_VMM
    cdef Peer *peer = &transfer.operation.comm.peers[transfer.peer.rank]
    cdef const char *why
    cdef Fault fault
    if is_vmm and not atomic_load(&peer.routes) & maps_vmm:
        return refuse(refusal, VMM_FAILED, "these ranks could not map VMM memory before")
    cdef int result = export_range(
        transfer.memory, <size_t>transfer.address, transfer.size, False, &key.ipc_handle, &fault
    )
    if result == 0:
        return WAITING
    if result < 0:
        if (why := why_not_exportable(transfer.memory, <size_t>transfer.address)) != NULL:
            return refuse(refusal, NOT_EXPORTABLE, "%s", why)
        return refuse_after(transfer, refusal, &fault, is_vmm)
    key.offset = <size_t>transfer.address - key.ipc_handle.base
    state_of(transfer).offered = key.ipc_handle
    return FINISHED


cdef int accept(Transfer *transfer, Refusal *refusal) noexcept nogil:
    cdef State *state = state_of(transfer)
    if is_idle(&state.mapped.job):
        if not has_room_for(&transfer.key.ipc_handle, transfer.operation.context):
            return refuse(
                refusal, MAPPINGS_OVER_LIMIT, "idle mappings are far over GPUCOMM_IPC_CACHE_LIMIT"
            )
    return map_remote_key(transfer, &state.mapped, refusal)


cdef int receive(Transfer *transfer, Refusal *refusal) noexcept nogil:
    return receive_from(
        transfer, state_of(transfer).mapped.mapping.base + transfer.key.offset, NULL, refusal
    )


cdef bint release(Transfer *transfer) noexcept nogil:
    cdef State *state = state_of(transfer)
    if transfer.is_handed_over:
        transfer.mapping, state.mapped.mapping = state.mapped.mapping, NULL
    release_requested_mapping(&state.mapped)
    if state.offered.buffer_id and transfer.is_acknowledged:
        add_importer(peer_process(transfer), &state.offered, transfer.operation.context)
    return release_single_copy(transfer)


cdef Route *route = route_named("ipc")
route.state_size = sizeof(State)
route.offer, route.send, route.accept, route.receive = offer, send, accept, receive
route.on_control, route.release = on_control, release
