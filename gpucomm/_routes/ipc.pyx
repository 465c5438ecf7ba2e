"""The ipc route: the receiver maps the sender's allocation, and makes one copy.

For a call inside a stream, the GPU orders that copy: wait streams, which are the only streams of
gpucomm's that wait for a user's, and IPC events. Every wait is for an event that has been recorded
already, so waits cannot form a cycle. Transfers share a wait stream only where one user's stream
orders them already, so an idle stream never waits for a busy one.
"""

from libc.stdint cimport uint64_t
from libc.stdio cimport snprintf
from libc.stdlib cimport calloc, free

from gpucomm._base.counters cimport (
    MAPPINGS_OVER_LIMIT, NO_IPC_EVENTS, NO_ROUTE, NOT_EXPORTABLE, VMM_FAILED, count_fallback,
)
from gpucomm._base.threads cimport atomic_load, atomic_store
from gpucomm._driver.context cimport IPC_EVENT_POOLS, Context, enter, leave
from gpucomm._driver.pointer cimport MEMORY_VMM
from gpucomm._driver.table cimport (
    GC_EVENT_DISABLE_TIMING, GC_EVENT_INTERPROCESS, GC_NOT_READY, GC_NOT_SUPPORTED,
    GC_OUT_OF_MEMORY, GC_STREAM_NON_BLOCKING, Fault, cu, failed, gc_event, gc_stream, result_name,
)
from gpucomm._driver.worker cimport is_idle
from gpucomm._memory.api cimport (
    IpcHandle, MappingRequest, add_importer, export_range, has_room_for, process_identity,
    release_requested_mapping, why_not_exportable,
)
from gpucomm._progress.api cimport (
    CONTROL_DONE_EVENT, CONTROL_EVENT_ACK, CONTROL_READY_EVENT, FINISHED, MOVED, WAITING, Control,
    ControlKind, IpcEventHandle, Operation, Peer, RemoteKey, StreamOrder, has_failed, is_complete,
    send_control,
)
from gpucomm._routes.route cimport Refusal, Route, Transfer, is_buffer_free, peer_process
from gpucomm._routes.table cimport (
    copy_directly, map_remote_key, maps_vmm, refuse, refuse_after, route_named,
)

cdef enum:
    WAIT_STREAMS = 64
    MAX_IPC_EVENTS = 1000  # drivers have had a limit on interprocess events
    BUCKETS = 256


cdef struct WaitStream:
    gc_stream stream
    int users
    bint may_be_busy  # a transfer left it before its waits were over
    StreamOrder latest


# A wait binds to an event's latest record, so one is returned only once the peer has waited.
cdef struct IpcEvent:
    gc_event event
    IpcEventHandle name
    IpcEvent *next


# One per context, under the progress lock.
cdef struct Pools:
    WaitStream wait_streams[WAIT_STREAMS]
    IpcEvent *idle_ipc_events
    IpcEvent *opened[BUCKETS]  # for the life of the process, as the peers' originals


cdef struct State:
    IpcHandle offered
    bint owes_event_ack
    MappingRequest mapped
    IpcEventHandle ready_event
    bint has_ready_event
    bint waits_on_host
    bint has_event_ack
    # At both ends.
    WaitStream *wait_stream
    IpcEvent *ipc_event


cdef uint64_t ipc_events_made = 0


cdef void *wait_on_host(const Fault *fault) noexcept nogil:
    """Counts the reason, and gives NULL."""
    cdef char reason[200]
    snprintf(
        reason, sizeof(reason), "on_stream waits on the host: %s failed with %s",
        fault.call, result_name(fault.code),
    )
    count_fallback(NO_IPC_EVENTS, reason, NO_ROUTE, fault.code)
    return NULL


cdef Pools *pools_of(Context *context, Fault *fault) noexcept nogil:
    cdef void **slot = &context.slots[<int>IPC_EVENT_POOLS]
    if slot[0] == NULL:
        slot[0] = calloc(1, sizeof(Pools))
    if slot[0] == NULL:
        failed(GC_OUT_OF_MEMORY, "calloc", fault)
    return <Pools *>slot[0]


cdef inline bint comes_after(const StreamOrder *later, const StreamOrder *earlier) noexcept nogil:
    if later.process != earlier.process or later.stream != earlier.stream:
        return False
    return later.place >= earlier.place


cdef WaitStream *wait_stream_for(
    Pools *pools, const StreamOrder *order, Fault *fault,
) noexcept nogil:
    cdef WaitStream *unused = NULL
    cdef WaitStream *wait_stream
    cdef int index
    for index in range(WAIT_STREAMS):
        wait_stream = &pools.wait_streams[index]
        if wait_stream.users and comes_after(order, &wait_stream.latest):
            return wait_stream
        if unused == NULL and not wait_stream.users and wait_stream.may_be_busy:
            wait_stream.may_be_busy = cu.stream_query(wait_stream.stream) == GC_NOT_READY
        if unused == NULL and not wait_stream.users and not wait_stream.may_be_busy:
            unused = wait_stream
        if wait_stream.stream == NULL:
            break
    if unused == NULL:
        failed(GC_OUT_OF_MEMORY, "the pool of streams", fault)
    elif unused.stream == NULL and failed(
        cu.stream_create(&unused.stream, GC_STREAM_NON_BLOCKING), "cuStreamCreate", fault
    ):
        return NULL
    return unused


cdef bint cannot_wait(WaitStream *wait_stream, gc_event event, Fault *fault) noexcept nogil:
    if event == NULL:
        return False
    return failed(cu.stream_wait_event(wait_stream.stream, event, 0), "cuStreamWaitEvent", fault)


cdef WaitStream *take_wait_stream(
    Context *context, StreamOrder order, gc_event first, gc_event second,
) noexcept nogil:
    cdef Fault fault
    cdef Pools *pools = pools_of(context, &fault)
    cdef int entered = -1 if pools == NULL else enter(context, &fault)
    if entered < 0:
        return <WaitStream *>wait_on_host(&fault)
    cdef WaitStream *wait_stream = wait_stream_for(pools, &order, &fault)
    if (
        wait_stream == NULL or cannot_wait(wait_stream, first, &fault)
        or cannot_wait(wait_stream, second, &fault)
    ):
        wait_stream = <WaitStream *>wait_on_host(&fault)
    else:
        wait_stream.users += 1
        wait_stream.latest = order
    leave(entered)
    return wait_stream


cdef int add_ipc_event(Pools *pools, Fault *fault) noexcept nogil:
    global ipc_events_made
    if cu.ipc_export_event == NULL:
        return -failed(GC_NOT_SUPPORTED, "cuIpcGetEventHandle", fault)
    cdef IpcEvent *ipc_event = NULL if ipc_events_made == MAX_IPC_EVENTS else <IpcEvent *>calloc(
        1, sizeof(IpcEvent)
    )
    if ipc_event == NULL:
        return -failed(GC_OUT_OF_MEMORY, "the pool of interprocess events", fault)
    if failed(
        cu.event_create(&ipc_event.event, GC_EVENT_INTERPROCESS | GC_EVENT_DISABLE_TIMING),
        "cuEventCreate", fault,
    ):
        free(ipc_event)
        return -1
    if failed(
        cu.ipc_export_event(&ipc_event.name.handle, ipc_event.event), "cuIpcGetEventHandle", fault
    ):
        cu.event_destroy(ipc_event.event)
        free(ipc_event)
        return -1
    ipc_events_made += 1
    ipc_event.name.process = process_identity()
    ipc_event.name.serial = ipc_events_made
    pools.idle_ipc_events = ipc_event
    return 0


cdef IpcEvent *record_ipc_event(Context *context, WaitStream *wait_stream) noexcept nogil:
    cdef Fault fault
    cdef IpcEvent *ipc_event = NULL
    cdef Pools *pools = pools_of(context, &fault)
    cdef int entered = -1 if pools == NULL else enter(context, &fault)
    if entered >= 0 and (pools.idle_ipc_events != NULL or add_ipc_event(pools, &fault) == 0):
        if not failed(
            cu.event_record(pools.idle_ipc_events.event, wait_stream.stream), "cuEventRecord",
            &fault
        ):
            ipc_event = pools.idle_ipc_events
            pools.idle_ipc_events = ipc_event.next
    leave(entered)
    return <IpcEvent *>wait_on_host(&fault) if ipc_event == NULL else ipc_event


cdef void return_ipc_event(Context *context, IpcEvent *ipc_event) noexcept nogil:
    cdef Fault fault
    cdef Pools *pools = pools_of(context, &fault)
    ipc_event.next = pools.idle_ipc_events
    pools.idle_ipc_events = ipc_event


cdef IpcEvent *import_ipc_event(
    Context *context, const IpcEventHandle *name, Fault *fault,
) noexcept nogil:
    if cu.ipc_open_event == NULL:
        failed(GC_NOT_SUPPORTED, "cuIpcOpenEventHandle", fault)
        return NULL
    cdef IpcEvent *ipc_event = <IpcEvent *>calloc(1, sizeof(IpcEvent))
    if ipc_event == NULL:
        failed(GC_OUT_OF_MEMORY, "calloc", fault)
        return NULL
    ipc_event.name = name[0]
    cdef int entered = enter(context, fault)
    if entered < 0 or failed(
        cu.ipc_open_event(&ipc_event.event, name.handle), "cuIpcOpenEventHandle", fault
    ):
        free(ipc_event)
        ipc_event = NULL
    leave(entered)
    return ipc_event


cdef gc_event open_ipc_event(Context *context, const IpcEventHandle *name) noexcept nogil:
    cdef Fault fault
    cdef Pools *pools = pools_of(context, &fault)
    if pools == NULL:
        return <gc_event>wait_on_host(&fault)
    cdef IpcEvent **bucket = &pools.opened[(name.process + name.serial) % BUCKETS]
    cdef IpcEvent *ipc_event = bucket[0]
    while ipc_event != NULL:
        if ipc_event.name.process == name.process and ipc_event.name.serial == name.serial:
            return ipc_event.event
        ipc_event = ipc_event.next
    ipc_event = import_ipc_event(context, name, &fault)
    if ipc_event == NULL:
        return <gc_event>wait_on_host(&fault)
    ipc_event.next = bucket[0]
    bucket[0] = ipc_event
    return ipc_event.event


cdef inline State *state_of(Transfer *transfer) noexcept nogil:
    return <State *>transfer.state


cdef void send_event(Transfer *transfer, ControlKind kind) noexcept nogil:
    """One that is recorded on the transfer's wait stream, if it has that."""
    cdef State *state = state_of(transfer)
    if state.wait_stream != NULL:
        state.ipc_event = record_ipc_event(transfer.operation.context, state.wait_stream)
    if state.ipc_event != NULL:
        send_control(
            transfer.operation, &transfer.peer, kind, 0, 0, &state.ipc_event.name,
            sizeof(IpcEventHandle),
        )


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


cdef bint send(Transfer *transfer) noexcept nogil:
    cdef State *state = state_of(transfer)
    cdef Operation *operation = transfer.operation
    if transfer.wants_ready_event and not transfer.is_ready:
        transfer.wants_ready_event = False
        state.wait_stream = take_wait_stream(
            operation.context, transfer.order, transfer.ready_event.handle, NULL
        )
        send_event(transfer, CONTROL_READY_EVENT)
    if state.owes_event_ack and (operation.done_event == NULL or transfer.is_finished):
        state.owes_event_ack, operation.done_event = False, NULL
        send_control(operation, &transfer.peer, CONTROL_EVENT_ACK)
    return False


cdef int accept(Transfer *transfer, Refusal *refusal) noexcept nogil:
    cdef State *state = state_of(transfer)
    if is_idle(&state.mapped.job):
        if not has_room_for(&transfer.key.ipc_handle, transfer.operation.context):
            return refuse(
                refusal, MAPPINGS_OVER_LIMIT, "idle mappings are far over GPUCOMM_IPC_CACHE_LIMIT"
            )
    return map_remote_key(transfer, &state.mapped, refusal)


cdef StreamOrder order_of_copy(const Transfer *transfer) noexcept nogil:
    """An end that is inside its stream makes that wait for each copy before asking for the next."""
    if transfer.is_in_stream:
        return StreamOrder(process_identity(), transfer.order.stream, transfer.order.place)
    return StreamOrder(peer_process(transfer), transfer.peer_stream, 0)


cdef bint can_queue_behind_streams(Transfer *transfer) noexcept nogil:
    """Takes a wait stream that waits for both ends' streams, if an end is inside its stream."""
    cdef State *state = state_of(transfer)
    cdef Context *context = transfer.operation.context
    cdef gc_event sender_event = NULL
    if not (transfer.is_in_stream or transfer.peer_stream) or state.waits_on_host:
        return False
    if not transfer.is_ready:
        if not state.has_ready_event:
            return False
        sender_event = open_ipc_event(context, &state.ready_event)
    if transfer.is_ready or sender_event != NULL:
        state.wait_stream = take_wait_stream(
            context, order_of_copy(transfer), sender_event, transfer.ready_event.handle
        )
    state.waits_on_host = state.wait_stream == NULL
    return state.wait_stream != NULL


cdef int receive(Transfer *transfer, Refusal *refusal) noexcept nogil:
    cdef State *state = state_of(transfer)
    if transfer.is_queued:
        return FINISHED if is_complete(transfer.operation, &transfer.done_event) else WAITING
    if not (is_buffer_free(transfer) and transfer.is_ready or can_queue_behind_streams(transfer)):
        return WAITING
    if copy_directly(
        transfer, state.mapped.mapping.base + transfer.key.offset,
        NULL if state.wait_stream == NULL else state.wait_stream.stream, refusal,
    ) < 0:
        return -1
    if transfer.peer_stream:
        # Without a wait stream both were idle, and the copy is all that is left to wait for.
        if state.wait_stream == NULL:
            state.wait_stream = take_wait_stream(
                transfer.operation.context, order_of_copy(transfer), transfer.done_event.handle,
                NULL,
            )
        send_event(transfer, CONTROL_DONE_EVENT)
    return MOVED


cdef bint on_control(Transfer *transfer, const Control *control) noexcept nogil:
    cdef State *state = state_of(transfer)
    cdef Operation *operation = transfer.operation
    if control.kind == CONTROL_DONE_EVENT and transfer.is_sending:
        state.owes_event_ack = True
        operation.done_event = open_ipc_event(operation.context, &control.body.event)
        atomic_store(&operation.has_done_event, operation.done_event != NULL)
    elif control.kind == CONTROL_READY_EVENT:
        state.ready_event, state.has_ready_event = control.body.event, True
    elif control.kind == CONTROL_EVENT_ACK:
        state.has_event_ack = True
    return True


cdef bint release(Transfer *transfer) noexcept nogil:
    cdef State *state = state_of(transfer)
    cdef Context *context = transfer.operation.context
    release_requested_mapping(&state.mapped)
    if state.wait_stream != NULL:
        state.wait_stream.users -= 1
        state.wait_stream.may_be_busy |= has_failed(transfer.operation) or not (
            transfer.is_finished if transfer.is_sending else transfer.is_queued
        )
        state.wait_stream = NULL
    if state.ipc_event != NULL:
        if not (transfer.is_sending or state.has_event_ack or transfer.is_withdrawn):
            return False
        return_ipc_event(context, state.ipc_event)
    if state.offered.buffer_id and transfer.is_acknowledged:
        add_importer(peer_process(transfer), &state.offered, context)
    return True


cdef Route *route = route_named("ipc")
route.state_size = sizeof(State)
route.offer, route.send, route.accept, route.receive = offer, send, accept, receive
route.on_control, route.release = on_control, release
