"""The sending end of a device message that travels behind an RTS; see wire.pxd.

Each state is a function, and `operation.advance` points at the current one: `await_route`,
`await_posting`, `await_acknowledgement`, `await_fin`, `await_pack`. After a HANDOVER,
`await_done_event` and `await_handover` come before the last.
"""

from libc.errno cimport ESTALE
from libc.stdint cimport int64_t
from libc.string cimport memcpy, memset

from gpucomm._base.counters cimport REASON_COUNT, Reason
from gpucomm._base.log cimport LOG_ERROR, log
from gpucomm._base.threads cimport acquire, assert_that, atomic_load, monotonic_seconds, release
from gpucomm._driver.table cimport Fault
from gpucomm._message.buffer cimport Buffer
from gpucomm._mpi.table cimport SYNCHRONOUS, Handle, abort_job, mpi, post_send
from gpucomm._p2p.arguments cimport SendSequence, advance_send_sequence, is_next_send, is_stocked
from gpucomm._p2p.eager_send cimport announce_failure
from gpucomm._p2p.native_receives cimport FATE_FOREIGN, FATE_TRUNCATED, Fate
from gpucomm._p2p.packing cimport Packing, end_pack, has_moved, prepare_pack
from gpucomm._p2p.send_ring cimport RingSlot, return_ring_slot
from gpucomm._progress.api cimport (
    CONTROL_CHECK_REQUEST, CONTROL_CTS, CONTROL_FAILED, CONTROL_FIN, CONTROL_HANDOVER, CONTROL_NACK,
    CONTROL_PING, CONTROL_PONG, CONTROL_READY, CONTROL_REMOTE_KEY, CONTROL_RTS_ACK,
    CONTROL_WITHDRAWN, EVENT_AWAITED, EVENT_UNSEEN, FINISHED, FOR_ORDER, MOVED, RTS_SIZE, TEXT_SIZE,
    TRANSFER_FAILURE, WAITING, Control, Handover, Peer, PeerEvent, Progress, RemoteKey, Rts,
    RtsBytes, StreamOrder, WaitStream, acknowledge_event, bind_to_stream, check_mpi, come_after,
    drop_routes, fail, fail_protocol, has_failed, is_complete, is_handed_over, mark_end,
    new_operation, note_peers_gpu, note_queued_work, order_of, own_sources, place_in_stream,
    progress_lock, record_interprocess_event, record_ready_event, record_transfer, release_event,
    release_interprocess_event, report_if_broken, request_is_over, send_control, start_listening,
    stop_listening, take_wait_stream,
)
from gpucomm._routes.api cimport (
    Refusal, Route, ShownPattern, Transfer, count_refusal, enter_route, first_route, leave_route,
    pass_to_route, refuse, release_pattern, route_bit, routes_that_queue, show_pattern,
)

from gpucomm._base import settings

cdef enum:
    PINGS = 4  # since a match can be reported before the message is in its buffer
    # An unmatched send keeps its own. Any later one records its event only once it is matched.
    MAX_EVENTS_IN_RTS = 64

cdef double SECONDS_BETWEEN_PINGS = 0.05
cdef double answer_timeout = settings.ANSWER_TIMEOUT
cdef int events_in_rts = 0  # under the progress lock


cdef struct RendezvousSend:
    Operation operation
    Arguments args
    SendSequence sequence
    Packing packing
    Transfer transfer
    ShownPattern pattern

    RemoteKey key
    bint is_offered  # the key is filled in
    int64_t untried_routes
    bint has_renewed_key
    char last_refusal[TEXT_SIZE]
    Fault last_fault

    Handle request
    bint is_matched
    double next_ping
    bint awaits_pong
    int denials  # in a row, by the receiver, that it has the RTS
    Fate fate

    # What the receiver is owed, or has been told.
    bint owes_pattern
    bint owes_key
    bint told_ready
    bint told_failure

    # On a stream communicator.
    PeerEvent receivers_event
    Handover handover

    RtsBytes rts


cdef void pass_over(RendezvousSend *send, const Refusal *refusal) noexcept nogil:
    """For a route that has moved nothing yet."""
    count_refusal(send.transfer.route.id, refusal, send.last_refusal)
    if refusal.fault.call != NULL:
        send.last_fault = refusal.fault
    leave_route(&send.transfer)
    send.is_offered = False


cdef int fail_for_routes(RendezvousSend *send) noexcept nogil:
    send.operation.failure.fault = send.last_fault
    return fail(
        &send.operation, TRANSFER_FAILURE,
        "no route that GPUCOMM_ROUTES allows can carry this message to rank %d%s%s",
        send.args.peer, <const char *>"; " if send.last_refusal[0] else <const char *>"",
        send.last_refusal,
    )


cdef int choose_route(RendezvousSend *send) noexcept nogil:
    """FINISHED once the key is that of the fastest route not yet tried."""
    cdef Transfer *transfer = &send.transfer
    cdef const Route *route
    cdef Refusal refusal
    cdef int result
    send.untried_routes &= atomic_load(&send.args.comm.peers[send.args.peer].routes)
    while not send.is_offered:
        if transfer.route == NULL:
            if (route := first_route(send.untried_routes)) == NULL:
                return fail_for_routes(send)
            send.untried_routes &= ~route_bit(route)
            enter_route(transfer, route)
            memset(&send.key, 0, sizeof(RemoteKey))
            send.key.route, send.key.gpu = route.id, send.operation.context.gpu
        result = transfer.route.offer(transfer, &send.key, &refusal)
        if result < 0:
            pass_over(send, &refusal)
        elif result != FINISHED:
            return WAITING
        send.is_offered = result == FINISHED
    route = first_route(send.untried_routes)
    if route != NULL and route.stand_by != NULL and not route.stand_by(send.operation.context):
        return WAITING
    return FINISHED


cdef Operation *prepare_rendezvous_send(const Arguments *args) noexcept nogil:
    cdef Operation *operation = new_operation(sizeof(RendezvousSend), await_route, args.comm)
    cdef RendezvousSend *send = <RendezvousSend *>operation
    if operation == NULL:
        return NULL
    cdef Transfer *transfer = &send.transfer
    cdef Buffer *buffer = &send.args.buffer
    operation.on_control = on_control
    send.args, send.untried_routes = args[0], -1
    transfer.operation, transfer.peer.rank, transfer.is_sending = operation, args.peer, True
    if (
        bind_to_stream(operation, buffer, args.view_stream) == 0
        and prepare_pack(operation, &send.packing, &send.args) == 0
        and record_ready_event(operation, buffer.stream, &transfer.ready_event) == 0
    ):
        transfer.address, transfer.memory = buffer.address, &buffer.memory
        transfer.size = buffer.size
        transfer.order = place_in_stream(buffer.stream, operation.context)
        if choose_route(send) == FINISHED:
            operation.advance = await_posting
            prepare_handover(send)
    return operation


cdef void prepare_handover(RendezvousSend *send) noexcept nogil:
    """With the ready event in the RTS, the receiver can queue its copy without another word."""
    global events_in_rts
    cdef Transfer *transfer = &send.transfer
    transfer.may_hand_over = (
        send.args.may_hand_over and not send.packing.is_late
        and route_bit(transfer.route) & routes_that_queue
    )
    if not transfer.may_hand_over:
        return
    send.handover.stream, send.handover.stream_name = send.args.view_stream, transfer.order.stream
    acquire(&progress_lock)
    note_queued_work(send.args.comm, send.operation.context)
    send.rts.fields.sources = own_sources(send.args.comm)
    if transfer.ready_event.handle != NULL and events_in_rts < MAX_EVENTS_IN_RTS:
        events_in_rts += record_interprocess_event(
            &send.operation, send.args.view_stream, 0, &send.rts.fields.ready_event
        )
    release(&progress_lock)


cdef Event take_pack_event(Operation *operation) noexcept nogil:
    """The ready event comes after it."""
    cdef Event event = (<RendezvousSend *>operation).packing.done
    (<RendezvousSend *>operation).packing.done.handle = NULL
    return event


cdef bint is_acceptable(const RendezvousSend *send, const Control *control) noexcept nogil:
    """A key gets one answer at a time, and the route cannot change once chunks are moving."""
    if control.kind == CONTROL_HANDOVER:
        return send.transfer.may_hand_over and not send.transfer.is_finished
    if control.kind not in (CONTROL_CHECK_REQUEST, CONTROL_NACK, CONTROL_CTS):
        return True
    if send.owes_pattern or send.owes_key or send.transfer.is_cleared:
        return False
    if control.kind == CONTROL_NACK:
        return 0 <= control.body.nack.reason < <int>REASON_COUNT
    return control.kind != CONTROL_CTS or (control.number >= 0 and control.extra > 0)


cdef void take_nack(RendezvousSend *send, const Control *control) noexcept nogil:
    cdef Refusal refusal
    refuse(&refusal, <Reason>control.body.nack.reason, "%s", control.body.nack.text)
    refusal.fault.code = control.body.nack.result
    # Its span had lost a piece that is not under this buffer, and has been forgotten since.
    if refusal.fault.code == -ESTALE and not send.has_renewed_key:
        send.has_renewed_key = True
        send.untried_routes |= route_bit(send.transfer.route)
    send.untried_routes &= control.number
    drop_routes(send.args.comm, send.args.peer, control.extra)
    pass_over(send, &refusal)
    send.owes_key = True


cdef void on_control(Operation *operation, const Control *control) noexcept nogil:
    cdef RendezvousSend *send = <RendezvousSend *>operation
    cdef Transfer *transfer = &send.transfer
    if not is_acceptable(send, control):
        fail_protocol(operation, &transfer.peer)
    elif control.kind == CONTROL_RTS_ACK:
        transfer.is_acknowledged, transfer.peer.id = True, control.origin
        transfer.wants_ready_event = control.number and not send.packing.is_late
        note_peers_gpu(operation.comm, transfer.peer.rank, control.extra, operation.context)
    elif control.kind == CONTROL_PONG and send.awaits_pong:
        send.awaits_pong = operation.comm.peers[send.args.peer].is_being_pinged = False
        send.fate = FATE_FOREIGN if control.number == FATE_FOREIGN else FATE_TRUNCATED
        send.denials = send.denials + 1 if control.number in (FATE_FOREIGN, FATE_TRUNCATED) else 0
        send.next_ping = monotonic_seconds() + SECONDS_BETWEEN_PINGS
    elif control.kind == CONTROL_CHECK_REQUEST:
        send.owes_pattern = True
    elif control.kind == CONTROL_NACK:
        take_nack(send, control)
    elif control.kind == CONTROL_CTS:
        transfer.is_cleared, transfer.largest_chunk = True, control.extra
        transfer.size = min(control.number, send.args.buffer.size)
    elif control.kind == CONTROL_HANDOVER:
        transfer.is_finished, send.receivers_event.name = True, control.body.event
    elif control.kind == CONTROL_FIN:
        transfer.is_finished = True
        if control.body.text[0]:
            fail(
                operation, TRANSFER_FAILURE, "rank %d could not receive the message: %s",
                send.args.peer, control.body.text,
            )
    else:
        pass_to_route(transfer, control)


cdef Progress await_route(Operation *operation) noexcept nogil:
    """Only a send that a progress pass has prepared waits here."""
    cdef RendezvousSend *send = <RendezvousSend *>operation
    if not operation.is_abandoned:
        if choose_route(send) == WAITING:
            return WAITING
        if has_failed(operation):
            return finish(send)
    operation.advance = await_posting
    return await_posting(operation)


cdef int post_rts(RendezvousSend *send) noexcept nogil:
    cdef Arguments *args = &send.args
    cdef Transfer *transfer = &send.transfer
    cdef Rts *rts = &send.rts.fields
    if start_listening(&send.operation) < 0:
        return -1
    memcpy(rts.secret, args.comm.secret, sizeof(rts.secret))
    rts.sender, rts.size, rts.key = send.operation.id, args.buffer.size, send.key
    rts.ready = send.told_ready = transfer.ready_event.handle == NULL and not send.packing.is_late
    rts.is_in_stream, rts.may_hand_over = args.in_stream, transfer.may_hand_over
    # Synchronous, so that we learn of a match by a receive that will never answer.
    return check_mpi(&send.operation, post_send(
        SYNCHRONOUS, rts, RTS_SIZE, mpi.byte, args.peer, args.tag, args.mpi_comm, &send.request
    ))


cdef Progress await_posting(Operation *operation) noexcept nogil:
    cdef RendezvousSend *send = <RendezvousSend *>operation
    if operation.is_abandoned:
        announce_failure(operation, &send.args, &send.sequence)
        return finish(send)
    if not is_next_send(&send.args, &send.sequence):
        operation.activity.obstacles |= FOR_ORDER
        return WAITING
    operation.was_sent = post_rts(send) == 0
    advance_send_sequence(&send.args)
    operation.advance = await_acknowledgement
    return MOVED if operation.was_sent else finish(send)


cdef inline bint is_public(const RendezvousSend *send) noexcept nogil:
    return send.args.mpi_comm == send.args.comm.mpi_comm


cdef bint will_never_be_answered(RendezvousSend *send) noexcept nogil:
    """A receiver that is held up, as by a driver call behind a long kernel, answers no ping, and is
    waited for. On the private communicator, only a collective's count can be the cause."""
    cdef Peer *peer = &send.args.comm.peers[send.args.peer]
    cdef double now = monotonic_seconds()
    if send.next_ping == 0:
        send.next_ping = now + (SECONDS_BETWEEN_PINGS if is_public(send) else answer_timeout)
    if send.denials < PINGS and not peer.is_being_pinged and now >= send.next_ping:
        send.awaits_pong = peer.is_being_pinged = True
        send_control(
            &send.operation, &send.transfer.peer, CONTROL_PING, send.denials == PINGS - 1,
            send.args.tag,
        )
    return send.denials == PINGS


cdef void give_up(RendezvousSend *send) noexcept nogil:
    if send.fate == FATE_FOREIGN and is_public(send):
        log(
            LOG_ERROR,
            "rank %d received a device message of %lld bytes (from rank %d, with tag %d) outside "
            "gpucomm, and so got its announcement in place of the data. C code on a wrapped "
            "communicator does that, as does a receive posted or a method saved before the first "
            "wrap. Give such code a duplicate, from comm.plain().Dup(), or send it a host copy",
            send.args.peer, <long long>send.args.buffer.size, send.args.comm.rank, send.args.tag,
        )
        abort_job(send.args.comm.private_comm)
    # Should the receiver wake up after all, it must not trust what it finds in our buffer.
    send_control(&send.operation, &send.transfer.peer, CONTROL_WITHDRAWN)
    fail(
        &send.operation, TRANSFER_FAILURE,
        "rank %d matched a message of %lld bytes with a host buffer under %d, and so truncated it, "
        "unless a receive outside gpucomm took it first",
        send.args.peer, <long long>send.args.buffer.size, <int>RTS_SIZE,
    )


cdef bint is_matched(RendezvousSend *send) noexcept nogil:
    if not send.is_matched:
        send.is_matched = request_is_over(&send.operation, &send.request, &send.operation.status)
    return send.is_matched


cdef bint data_is_ready(RendezvousSend *send) noexcept nogil:
    return is_complete(&send.operation, &send.transfer.ready_event) and has_moved(
        &send.operation, &send.packing, send.args.buffer.size
    )


cdef Progress await_acknowledgement(Operation *operation) noexcept nogil:
    """A probe acknowledges too, but names no receive."""
    cdef RendezvousSend *send = <RendezvousSend *>operation
    if send.transfer.peer.id != 0:
        operation.advance = await_fin
        return await_fin(operation)
    if is_matched(send) and not send.transfer.is_acknowledged:
        if has_failed(operation):
            return finish(send)
        if will_never_be_answered(send):
            give_up(send)
            return finish(send)
    if send.packing.is_late:
        data_is_ready(send)  # a receive into the same array may be waiting for the pack
    return WAITING


cdef void settle_route(RendezvousSend *send) noexcept nogil:
    """Answers a CHECK_REQUEST or a NACK."""
    cdef Refusal refusal
    cdef int result
    if send.owes_pattern:
        result = show_pattern(&send.transfer, &send.pattern, &refusal)
        send.owes_pattern = result == WAITING
        if result < 0:
            pass_over(send, &refusal)
            send.owes_key = True
    if send.owes_key and choose_route(send) == FINISHED:
        send.owes_key = False
        send_control(
            &send.operation, &send.transfer.peer, CONTROL_REMOTE_KEY, 0, 0, &send.key,
            sizeof(RemoteKey),
        )


cdef Progress await_fin(Operation *operation) noexcept nogil:
    cdef RendezvousSend *send = <RendezvousSend *>operation
    cdef Transfer *transfer = &send.transfer
    cdef bint moved = False, is_over = is_matched(send) and not send.awaits_pong
    transfer.is_ready = data_is_ready(send)
    if not has_failed(operation):
        settle_route(send)
    if transfer.is_ready and not send.told_ready and not has_failed(operation):
        send.told_ready = True
        send_control(operation, &transfer.peer, CONTROL_READY)
    if not send.owes_key and transfer.route.send != NULL:
        moved = transfer.route.send(transfer)
    if has_failed(operation) and not send.told_failure and not transfer.is_finished:
        send.told_failure = True
        send_control(
            operation, &transfer.peer, CONTROL_FAILED, transfer.bytes_sent, 0,
            operation.failure.text, TEXT_SIZE,
        )
    is_over &= is_stocked(operation.comm, transfer.peer.rank, operation.context)
    if not (is_over and transfer.is_finished and leave_route(transfer)):
        return MOVED if moved else WAITING
    if send.receivers_event.name.serial == 0:
        return finish(send)
    operation.advance = await_done_event
    return await_done_event(operation)


cdef Progress await_done_event(Operation *operation) noexcept nogil:
    """An event of this process's takes its place, so that the receiver need not keep it for as long
    as the program takes to wait."""
    cdef RendezvousSend *send = <RendezvousSend *>operation
    cdef PeerEvent *event = &send.receivers_event
    cdef WaitStream *wait_stream = NULL
    if event.state == EVENT_UNSEEN:
        wait_stream = take_wait_stream(
            operation.context, StreamOrder(0, 0, 0), order_of(&event.name)
        )
    if not come_after(operation, wait_stream, send.args.peer, event):
        return WAITING
    if event.state == EVENT_AWAITED and not mark_end(wait_stream, &send.handover.done):
        event.state = EVENT_UNSEEN
        if not come_after(operation, NULL, send.args.peer, event):
            return WAITING
    acknowledge_event(operation.comm, send.args.peer, &event.name)
    release_event(&send.transfer.ready_event)  # the copy comes after both
    release_event(&send.packing.done)
    if send.args.ring_slot != NULL:
        return finish(send)
    operation.advance = await_handover
    return await_handover(operation)


cdef Progress await_handover(Operation *operation) noexcept nogil:
    cdef RendezvousSend *send = <RendezvousSend *>operation
    return finish(send) if is_handed_over(operation, &send.handover) else WAITING


cdef Progress finish(RendezvousSend *send) noexcept nogil:
    global events_in_rts
    cdef Operation *operation = &send.operation
    record_transfer(operation, "sent", "to", send.args.peer, send.key.route, send.args.buffer.size)
    leave_route(&send.transfer)
    assert_that(send.transfer.route == NULL, "no chunk is under way when a send ends")
    release_pattern(&send.transfer, &send.pattern)
    stop_listening(operation)
    if has_failed(operation) and send.receivers_event.name.serial:
        report_if_broken(operation.comm)
    events_in_rts -= send.rts.fields.ready_event.serial != 0
    release_interprocess_event(&send.rts.fields.ready_event)
    operation.advance = await_pack
    return await_pack(operation)


cdef Progress await_pack(Operation *operation) noexcept nogil:
    """A send that ends early may have left its pack in the user's stream."""
    cdef RendezvousSend *send = <RendezvousSend *>operation
    cdef Event *last_use = &send.handover.done
    if not end_pack(operation, &send.packing):
        return WAITING
    if send.args.ring_slot != NULL:
        last_use = &send.transfer.ready_event if last_use.handle == NULL else last_use
        return_ring_slot(<RingSlot *>send.args.ring_slot, last_use)
    release_event(&send.transfer.ready_event)
    return FINISHED
