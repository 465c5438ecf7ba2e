"""The receiving end of a device message that travels behind an RTS; see wire.pxd.

Each state is a function, and `operation.advance` points at the current one: `await_key`,
`await_peer_check`, `await_acceptance`, `await_start`, `await_data`, `await_unpack`, `await_ready`,
`await_release`. A refusal leads from any of the first four back to the first. On a stream
communicator `await_handover` may take the place of the last four.
"""

from libc.stdlib cimport calloc
from libc.string cimport memset, strncpy

from gpucomm._base.counters cimport NOT_ALLOWED, PEER_CHECK_FAILED, RECEIVES_ON_HOST, VMM_FAILED
from gpucomm._base.threads cimport (
    acquire, assert_held, assert_that, atomic_add, atomic_exchange, atomic_load, atomic_store,
    monotonic_seconds, release,
)
from gpucomm._driver.context cimport Context
from gpucomm._driver.pointer cimport is_on_device
from gpucomm._driver.table cimport Fault
from gpucomm._driver.worker cimport is_idle
from gpucomm._memory.api cimport take_recv_buffer
from gpucomm._message.buffer cimport LAYOUT_BYTES
from gpucomm._p2p.arguments cimport is_stocked
from gpucomm._p2p.packing cimport has_moved, unpack_on_host
from gpucomm._p2p.receive_state cimport end_receive, expect_message, unpack_once_queued
from gpucomm._progress.api cimport (
    CONTROL_CHECK_PATTERN, CONTROL_FAILED, CONTROL_FIN, CONTROL_HANDOVER, CONTROL_NACK,
    CONTROL_READY, CONTROL_REMOTE_KEY, CONTROL_RTS_ACK, CONTROL_WITHDRAWN, FINISHED, FROM_CALL,
    MOVED, REFUSAL_SIZE, TEXT_SIZE, TRANSFER_FAILURE, WAITING, Control, Event, Handover,
    IpcEventHandle, Nack, Operation, RemoteKey, Withdrawal, advance_now, ask_sources, attend,
    check_sources, drop_routes, fail, fail_protocol, fail_with, has_failed, is_complete,
    is_handed_over, keep_late_failure, note_peers_gpu, progress_lock, read_controls,
    record_interprocess_event, release_event, release_operation, send_control, set_control_handler,
    spin, start_listening, stop_listening,
)
from gpucomm._routes.api cimport (
    PeerCheck, Refusal, Route, Transfer, awaits_pattern, check_peer, count_refusal, enter_route,
    find_route, leave_route, maps_vmm, pass_to_route, refuse, route_bit, routes_between_gpus,
    routes_into_host_buffers,
)

# A sender's word takes a tick of its progress thread. One that is held up must not hold up the
# receiver's next call too.
cdef double SECONDS_TO_CONFIRM = 1


cdef inline Progress go_to(
    Receive *receive, Progress (*state)(Operation *) noexcept nogil,
) noexcept nogil:
    receive.operation.advance = state
    return FINISHED if state(&receive.operation) == FINISHED else MOVED


cdef void fail_with_sender(Receive *receive, const char *why) noexcept nogil:
    fail(
        &receive.operation, TRANSFER_FAILURE, "rank %d could not send the message: %.*s",
        receive.transfer.peer.rank, <int>TEXT_SIZE, why,
    )


cdef void take_key(Receive *receive, const RemoteKey *key) noexcept nogil:
    """The sender may answer a CHECK_REQUEST with the next route's."""
    cdef Transfer *transfer = &receive.transfer
    cdef const Route *route = find_route(key.route)
    cdef bint replaces_pattern = (
        receive.operation.advance == await_peer_check and awaits_pattern(&receive.peer_check)
    )
    cdef bint is_due = receive.operation.advance == await_key and transfer.route == NULL
    if route == NULL or not (is_due or replaces_pattern):
        fail_protocol(&receive.operation, &transfer.peer)
        return
    leave_route(transfer)
    enter_route(transfer, route)
    memset(&receive.peer_check, 0, sizeof(PeerCheck))
    transfer.key, receive.route_id, receive.operation.advance = key[0], route.id, await_key


cdef void on_control(Operation *operation, const Control *control) noexcept nogil:
    cdef Receive *receive = <Receive *>operation
    cdef Transfer *transfer = &receive.transfer
    if control.kind == CONTROL_REMOTE_KEY:
        take_key(receive, &control.body.key)
    elif control.kind == CONTROL_CHECK_PATTERN:
        if awaits_pattern(&receive.peer_check):
            receive.peer_check.pattern, receive.peer_check.has_pattern = control.body.pattern, True
    elif control.kind == CONTROL_READY:
        transfer.is_ready = True
    elif control.kind == CONTROL_FAILED:
        transfer.size = max(0, min(control.number, transfer.size))
        fail_with_sender(receive, control.body.text)
    else:
        pass_to_route(transfer, control)


cdef void keep_withdrawal(Communicator *comm, int rank, const Control *control) noexcept nogil:
    cdef Withdrawal *withdrawal = <Withdrawal *>calloc(1, sizeof(Withdrawal))
    if withdrawal != NULL:
        withdrawal[0] = Withdrawal(rank, control.origin, comm.withdrawals)
        comm.withdrawals = withdrawal


cdef bint is_withdrawn(Receive *receive) noexcept nogil:
    cdef Transfer *transfer = &receive.transfer
    cdef Withdrawal *withdrawal = receive.args.comm.withdrawals
    while withdrawal != NULL and not transfer.is_withdrawn:
        if withdrawal.peer == transfer.peer.rank and withdrawal.sender == transfer.peer.id:
            transfer.is_withdrawn, transfer.size = True, 0
            fail(
                &receive.operation, TRANSFER_FAILURE,
                "rank %d withdrew the message, which this rank took too long to answer",
                transfer.peer.rank,
            )
        withdrawal = withdrawal.next
    return transfer.is_withdrawn


cdef inline bint must_stop(Receive *receive) noexcept nogil:
    return is_withdrawn(receive) or has_failed(&receive.operation)


cdef Progress accept_rts(Receive *receive, const Rts *rts) noexcept nogil:
    assert_held(&progress_lock)
    cdef Operation *operation = &receive.operation
    cdef Transfer *transfer = &receive.transfer
    transfer.peer.id, transfer.is_ready = rts.sender, rts.ready
    transfer.is_in_stream, transfer.is_peer_in_stream = receive.args.in_stream, rts.is_in_stream
    expect_message(receive, max(0, rts.size))
    if rts.may_hand_over and operation.comm.is_on_stream:
        transfer.may_hand_over = receive.args.may_hand_over and not receive.is_truncated
        transfer.peer_ready_event, receive.handover.sources = rts.ready_event, rts.sources
    if rts.failure[0]:
        fail_with_sender(receive, rts.failure)
        return end_receive(receive)
    operation.on_control, operation.advance = on_control, await_key
    if start_listening(operation) < 0:
        return end_receive(receive)
    operation.comm.open_rendezvous += 1
    # Said before any driver call, which might take longer than the sender's patience.
    cdef Context *context = operation.context if is_on_device(transfer.memory) else NULL
    cdef bint wants_ready_event = transfer.peer_ready_event.serial == 0 and (
        transfer.is_in_stream or transfer.is_peer_in_stream or transfer.may_hand_over
    )
    send_control(
        operation, &transfer.peer, CONTROL_RTS_ACK, wants_ready_event,
        0 if context == NULL else context.gpu,
    )
    note_peers_gpu(operation.comm, transfer.peer.rank, rts.key.gpu, context)
    if rts.size < 0:
        fail_protocol(operation, &transfer.peer)
    else:
        take_key(receive, &rts.key)
    return MOVED


cdef int64_t usable_routes(const Receive *receive) noexcept nogil:
    cdef int64_t routes = atomic_load(&receive.args.comm.peers[receive.transfer.peer.rank].routes)
    # A host buffer gives us no reason to touch a GPU.
    return routes if is_on_device(receive.transfer.memory) else routes & routes_into_host_buffers


cdef Progress send_nack(Receive *receive, const Refusal *refusal) noexcept nogil:
    cdef Transfer *transfer = &receive.transfer
    cdef char shown[TEXT_SIZE]
    cdef Nack nack
    cdef int64_t dropped = route_bit(transfer.route) if refusal.is_lasting else 0
    if refusal.reason == PEER_CHECK_FAILED:
        dropped = routes_between_gpus
    elif refusal.reason == VMM_FAILED and refusal.is_lasting:
        dropped = maps_vmm
    count_refusal(transfer.route.id, refusal, shown)
    drop_routes(receive.args.comm, transfer.peer.rank, dropped)
    leave_route(transfer)
    assert_that(transfer.route == NULL, "a route refuses only before it starts")
    nack.reason, nack.result = refusal.reason, refusal.fault.code
    strncpy(nack.text, refusal.text, REFUSAL_SIZE)
    send_control(
        &receive.operation, &transfer.peer, CONTROL_NACK, usable_routes(receive), dropped, &nack,
        sizeof(Nack),
    )
    receive.operation.advance = await_key
    return MOVED


cdef Progress await_key(Operation *operation) noexcept nogil:
    cdef Receive *receive = <Receive *>operation
    cdef const Route *route = receive.transfer.route
    cdef Refusal refusal
    if must_stop(receive) or receive.is_discarding:
        return send_fin(receive)
    if route == NULL:
        return WAITING
    if not is_stocked(operation.comm, receive.transfer.peer.rank, operation.context):
        return WAITING
    if usable_routes(receive) & route_bit(route):
        return go_to(receive, await_peer_check if route.copies_between_gpus else await_acceptance)
    if route.takes_host_buffers or is_on_device(receive.transfer.memory):
        refuse(&refusal, NOT_ALLOWED, "the receiver does not use this route")
        refusal.is_lasting = True
    else:
        refuse(&refusal, RECEIVES_ON_HOST, "the receive buffer is host memory")
    return send_nack(receive, &refusal)


cdef Progress await_peer_check(Operation *operation) noexcept nogil:
    cdef Receive *receive = <Receive *>operation
    cdef Refusal refusal
    if is_idle(&receive.peer_check.job) and must_stop(receive):
        return send_fin(receive)
    cdef int result = check_peer(&receive.transfer, &receive.peer_check, &refusal)
    if result < 0:
        return send_nack(receive, &refusal)
    return go_to(receive, await_acceptance) if result == FINISHED else WAITING


cdef Progress await_acceptance(Operation *operation) noexcept nogil:
    """A failure does not cut this short: the sender must keep its memory while that is opened."""
    cdef Receive *receive = <Receive *>operation
    cdef Transfer *transfer = &receive.transfer
    cdef Refusal refusal
    cdef int result = FINISHED
    if transfer.route.accept != NULL:
        result = transfer.route.accept(transfer, &refusal)
    if result < 0:
        return send_nack(receive, &refusal)
    if result != FINISHED:
        return WAITING
    if receive.args.buffer.layout != LAYOUT_BYTES:
        if receive.recv_buffer == NULL:
            receive.recv_buffer = take_recv_buffer(receive.size)
        if receive.recv_buffer == NULL:
            fail(operation, TRANSFER_FAILURE, "out of host memory")
        else:
            transfer.address = receive.recv_buffer.address
    return go_to(receive, await_start)


cdef Progress await_start(Operation *operation) noexcept nogil:
    cdef Receive *receive = <Receive *>operation
    cdef Transfer *transfer = &receive.transfer
    cdef Refusal refusal
    is_complete(operation, &transfer.ready_event)
    check_sources(operation, transfer.peer.rank, receive.handover.sources)
    if must_stop(receive):
        return send_fin(receive)
    cdef int result = transfer.route.receive(transfer, &refusal)
    if result < 0:
        return send_nack(receive, &refusal)
    if result == WAITING:
        return WAITING
    unpack_once_queued(receive)
    operation.advance = await_unpack if result == FINISHED else await_data
    if transfer.done_event.handle != NULL and transfer.is_in_stream and not receive.is_truncated:
        offer_to_stream(receive)
    elif transfer.may_hand_over and transfer.done_event.handle != NULL and transfer.stream != NULL:
        hand_over(receive)
    return MOVED


cdef void hand_over(Receive *receive) noexcept nogil:
    """Ends the rendezvous, if all that is left of it is queued."""
    cdef Operation *operation = &receive.operation
    cdef Transfer *transfer = &receive.transfer
    cdef Handover *handover = &receive.handover
    cdef Event *last = &transfer.done_event
    cdef IpcEventHandle name
    read_controls(operation.comm)
    if must_stop(receive) or receive.packing.is_due:
        return
    if not record_interprocess_event(operation, transfer.stream, 1, &name):
        return
    send_control(operation, &transfer.peer, CONTROL_HANDOVER, 0, 0, &name, sizeof(IpcEventHandle))
    stop_listening(operation)
    transfer.is_handed_over = True
    leave_route(transfer)
    if receive.packing.layout != NULL:
        release_event(last)
        last = &receive.packing.done
    handover.done, last.handle = last[0], NULL
    handover.stream, handover.stream_name = receive.args.view_stream, transfer.order.stream
    handover.mappings, handover.mapping_count = &transfer.mapping, transfer.mapping != NULL
    operation.advance = await_handover


cdef Progress await_handover(Operation *operation) noexcept nogil:
    if not is_handed_over(operation, &(<Receive *>operation).handover):
        return WAITING
    operation.comm.open_rendezvous -= 1
    return end_receive(<Receive *>operation)


cdef void offer_to_stream(Receive *receive) noexcept nogil:
    """Lets the caller make its stream wait for the rest, and return."""
    cdef Operation *operation = &receive.operation
    read_controls(operation.comm)
    if is_withdrawn(receive):
        return
    operation.done_event = receive.transfer.done_event.handle
    if receive.packing.layout != NULL:
        operation.done_event = receive.packing.done.handle
    atomic_store(&operation.has_done_event, operation.done_event != NULL)
    add_unconfirmed(receive)


cdef Progress await_data(Operation *operation) noexcept nogil:
    cdef Receive *receive = <Receive *>operation
    cdef Refusal refusal
    is_withdrawn(receive)
    cdef int result = receive.transfer.route.receive(&receive.transfer, &refusal)
    assert_that(result >= 0, "a route refuses only before it starts")
    unpack_once_queued(receive)
    return go_to(receive, await_unpack) if result == FINISHED else <Progress>result


cdef Progress await_unpack(Operation *operation) noexcept nogil:
    cdef Receive *receive = <Receive *>operation
    cdef Fault fault
    if not has_moved(operation, &receive.packing, receive.size):
        return WAITING
    if receive.args.buffer.layout != LAYOUT_BYTES and not has_failed(operation):
        if unpack_on_host(&receive.args.buffer, receive.transfer.address, receive.size, &fault) < 0:
            fail_with(operation, &fault)
    operation.done_event = NULL
    atomic_store(&receive.is_copied, 1)
    return go_to(receive, await_ready)


cdef Progress await_ready(Operation *operation) noexcept nogil:
    """An event may fire though the sender's work has failed. Only READY, or a chunk, says that it
    has not."""
    cdef Receive *receive = <Receive *>operation
    if not receive.transfer.is_cleared:
        read_controls(operation.comm)
        if not must_stop(receive) and not receive.transfer.is_ready:
            return WAITING
    return send_fin(receive)


cdef Progress send_fin(Receive *receive) noexcept nogil:
    cdef Operation *operation = &receive.operation
    leave_route(&receive.transfer)
    send_control(
        operation, &receive.transfer.peer, CONTROL_FIN, 0, 0, operation.failure.text, TEXT_SIZE
    )
    operation.advance = await_release
    return await_release(operation)


cdef Progress await_release(Operation *operation) noexcept nogil:
    cdef Receive *receive = <Receive *>operation
    if receive.transfer.route != NULL:
        is_withdrawn(receive)
    if not leave_route(&receive.transfer):
        return WAITING
    stop_listening(operation)
    remove_unconfirmed(receive)
    if receive.handover.sources and not has_failed(operation):  # the sender's own sources
        ask_sources(operation.comm, receive.handover.sources, True)
    operation.comm.open_rendezvous -= 1
    return end_receive(receive)


cdef void add_unconfirmed(Receive *receive) noexcept nogil:
    cdef Communicator *comm = receive.args.comm
    receive.is_unconfirmed, receive.older = True, <Receive *>comm.newest_unconfirmed
    if receive.older == NULL:
        comm.oldest_unconfirmed = receive
    else:
        receive.older.newer = receive
    comm.newest_unconfirmed = receive
    atomic_add(&unconfirmed_receives, 1)


cdef void remove_unconfirmed(Receive *receive) noexcept nogil:
    cdef Communicator *comm = receive.args.comm
    if not receive.is_unconfirmed:
        return
    receive.is_unconfirmed = False
    if receive.older == NULL:
        comm.oldest_unconfirmed = receive.newer
    else:
        receive.older.newer = receive.newer
    if receive.newer == NULL:
        comm.newest_unconfirmed = receive.older
    else:
        receive.newer.older = receive.older
    # Before the count falls, so that a call in between cannot find neither.
    if receive.operation.is_unobserved and has_failed(&receive.operation):
        keep_late_failure(comm, receive.operation.failure.text)
        receive.operation.is_unobserved = False
    atomic_add(&unconfirmed_receives, -1)


cdef bint confirm_oldest(Communicator *comm) noexcept nogil:
    """True if the receive has finished."""
    cdef int idle_passes = 0
    acquire(&progress_lock)
    cdef Receive *receive = <Receive *>comm.oldest_unconfirmed
    cdef Operation *operation = <Operation *>receive
    if receive != NULL:
        atomic_add(&operation.references, 1)
    release(&progress_lock)
    if receive == NULL:
        return False
    advance_now(operation)
    cdef double deadline = monotonic_seconds() + SECONDS_TO_CONFIRM
    while atomic_load(&receive.is_copied) and not atomic_load(&operation.finished):
        if atomic_load(&receive.is_overdue) or monotonic_seconds() > deadline:
            atomic_exchange(&receive.is_overdue, 1)
            break
        if not attend(operation, FROM_CALL):
            spin(FROM_CALL, &idle_passes)
    cdef bint is_finished = atomic_load(&operation.finished)
    release_operation(operation)
    return is_finished


cdef void confirm_receives(Communicator *comm) noexcept nogil:
    while confirm_oldest(comm):
        pass


set_control_handler(CONTROL_WITHDRAWN, keep_withdrawal)
