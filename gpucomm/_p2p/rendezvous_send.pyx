"""The sending end of a device message that travels behind an envelope; see wire.pxd."""

from libc.stdint cimport int64_t, uint64_t
from libc.stdio cimport snprintf
from libc.string cimport memcpy

from gpucomm._base.counters cimport (
    ROUTE_BOUNCE, ROUTE_COUNT, ROUTE_IPC, ROUTE_LOCAL, ROUTE_PASSTHROUGH, ROUTE_STAGED, Route,
    count_fallback, route_name,
)
from gpucomm._base.log cimport LOG_ERROR, log
from gpucomm._base.threads cimport atomic_load, atomic_store, monotonic_seconds
from gpucomm._driver.pointer cimport MEMORY_DEVICE, kind_name
from gpucomm._driver.table cimport Fault, result_name
from gpucomm._memory.importers cimport add_importer
from gpucomm._memory.ipc_handle cimport Exported, export_memory, process_identity
from gpucomm._message.message cimport Buffer
from gpucomm._mpi.table cimport SYNCHRONOUS, Handle, abort_job, mpi, post_send
from gpucomm._p2p.arguments cimport Ticket, is_my_turn, pass_turn
from gpucomm._p2p.failed_send cimport announce_failure
from gpucomm._p2p.native_receives cimport FATE_FOREIGN, FATE_TRUNCATED, Fate
from gpucomm._p2p.packing cimport Packing, end_pack, has_moved, prepare_pack
from gpucomm._progress.communicator cimport Peer, drop_routes, route_bit
from gpucomm._progress.control cimport Partner, fail_protocol, start_listening, stop_listening, tell
from gpucomm._progress.events cimport Marker, bind_to_stream, drop_marker, has_passed, mark_stream
from gpucomm._progress.operation cimport (
    FINISHED, MOVED, TRANSFER_FAILURE, WAITING, Progress, fail, fail_mpi, has_failed, new_operation,
    record_transfer, request_is_over,
)
from gpucomm._progress.trace cimport FOR_TURN
from gpucomm._progress.wire cimport (
    ENVELOPE_SIZE, NOTE_DONE, NOTE_DOUBT, NOTE_FAILED, NOTE_OFFER, NOTE_PING, NOTE_PONG, NOTE_PULL,
    NOTE_QUEUED, NOTE_READY, NOTE_REFUSED, NOTE_SAMPLE, NOTE_SEEN, NOTE_SIGNAL, NOTE_TAKEN,
    NOTE_WAITED, NOTE_WITHDRAWN, TEXT_SIZE, Envelope, EnvelopeBytes, Note, Offer, SignalName,
)
from gpucomm._routes.bounce cimport acquire_ring, release_ring, set_ring_aside
from gpucomm._routes.ipc cimport (
    Relay, Signal, StreamOrder, open_signal, place_in_stream, record_signal, return_relay,
    return_signal, take_relay,
)
from gpucomm._routes.passthrough cimport why_not_passed
from gpucomm._routes.peer_check cimport Sample, acquire_sample, describe_sample, release_sample
from gpucomm._routes.pipeline cimport Pipeline, is_empty, plan_push, push

from gpucomm._base import settings

cdef enum:
    PINGS = 4  # since a match can be reported before the message is in its buffer

cdef double SECONDS_BETWEEN_PINGS = 0.05
cdef double answer_timeout = settings.ANSWER_TIMEOUT


cdef struct LargeSend:
    Operation operation
    Call call
    Ticket ticket
    Partner receiver
    Marker gate
    StreamOrder order  # of the gate
    Packing packing
    Offer offer
    int64_t untried_routes
    char last_refusal[TEXT_SIZE]
    Fault last_fault
    Pipeline pipeline
    Sample *sample
    Exported exported_sample

    Handle request
    bint is_posted
    bint is_matched
    double next_ping
    bint awaits_pong
    int denials  # in a row, by the receiver, that it has the envelope
    Fate fate

    # What the receiver has said.
    bint was_seen
    bint wants_signal
    bint was_doubted
    bint was_refused
    bint was_pulled
    bint is_done

    # What it has been told, or is owed.
    bint told_ready
    bint told_failure
    bint owes_waited
    Relay *relay
    Signal *signal

    EnvelopeBytes envelope


cdef void pass_over(LargeSend *send, Route route, const char *why) noexcept nogil:
    snprintf(send.last_refusal, TEXT_SIZE, "%s: %.180s", route_name(route), why)
    count_fallback(send.last_refusal)


cdef void pass_over_after(LargeSend *send, Route route, const Fault *fault) noexcept nogil:
    cdef char why[TEXT_SIZE]
    snprintf(why, TEXT_SIZE, "%s failed with %s", fault.call, result_name(fault.code))
    pass_over(send, route, why)
    send.last_fault = fault[0]


cdef bint can_offer(LargeSend *send, Route route) noexcept nogil:
    cdef Buffer *buffer = &send.call.buffer
    cdef Offer *offer = &send.offer
    cdef char why[TEXT_SIZE]
    cdef Fault fault
    offer.gpu = send.operation.context.gpu
    if route == ROUTE_PASSTHROUGH and why_not_passed(&buffer.memory) != NULL:
        pass_over(send, route, why_not_passed(&buffer.memory))
        return False
    if route in (ROUTE_LOCAL, ROUTE_PASSTHROUGH, ROUTE_STAGED):
        offer.exported.process = process_identity()
        offer.offset = <size_t>buffer.address if route == ROUTE_LOCAL else 0
        return True
    if route == ROUTE_BOUNCE:
        send.pipeline.ring = acquire_ring(send.operation.context, &fault)
        if send.pipeline.ring != NULL:
            offer.exported = send.pipeline.ring.exported
            return True
    elif buffer.memory.kind != MEMORY_DEVICE:
        snprintf(why, TEXT_SIZE, "%s memory cannot be exported", kind_name(buffer.memory.kind))
        pass_over(send, route, why)
        return False
    elif export_memory(&buffer.memory, &offer.exported, &fault) == 0:
        offer.offset = <size_t>buffer.address - offer.exported.base
        # A stale mapping turns a later message to bounce, which must not then wait for the device.
        if send.untried_routes & route_bit(ROUTE_BOUNCE):
            set_ring_aside(send.operation.context)
        return True
    pass_over_after(send, route, &fault)
    return False


cdef void record_imports(LargeSend *send) noexcept nogil:
    """For an offer that the receiver has seen, and is done with."""
    cdef uint64_t process = send.call.channel.peers[send.call.peer].process
    if send.offer.route in (ROUTE_IPC, ROUTE_BOUNCE):
        add_importer(process, &send.offer.exported, send.operation.context)
        if send.exported_sample.buffer_id:
            add_importer(process, &send.exported_sample, send.operation.context)


cdef void leave_ring(LargeSend *send) noexcept nogil:
    if send.pipeline.ring != NULL:
        release_ring(send.pipeline.ring)
        send.pipeline.ring = NULL


cdef int choose_route(LargeSend *send) noexcept nogil:
    """Fills in the offer for the fastest route not yet tried."""
    cdef int route
    leave_ring(send)
    send.untried_routes &= atomic_load(&send.call.channel.peers[send.call.peer].routes)
    for route in range(<int>ROUTE_LOCAL, <int>ROUTE_COUNT):
        if send.untried_routes & route_bit(<Route>route):
            send.untried_routes &= ~route_bit(<Route>route)
            if can_offer(send, <Route>route):
                send.offer.route = route
                return 0
    send.operation.failure.fault = send.last_fault
    return fail(
        &send.operation, TRANSFER_FAILURE,
        "no route that GPUCOMM_ROUTES allows can carry this message to rank %d%s%s",
        send.call.peer, <const char *>"; " if send.last_refusal[0] else <const char *>"",
        send.last_refusal,
    )


cdef Operation *prepare_large_send(const Call *call) noexcept nogil:
    cdef Operation *operation = new_operation(sizeof(LargeSend), advance, call.channel)
    cdef LargeSend *send = <LargeSend *>operation
    if operation == NULL:
        return NULL
    operation.take_note = take_note
    send.call = call[0]
    send.receiver.rank = call.peer
    send.untried_routes = -1
    if (
        bind_to_stream(operation, &send.call.buffer, call.view_stream) == 0
        and prepare_pack(operation, &send.packing, &send.call) == 0
        and mark_stream(operation, send.call.buffer.stream, &send.gate) == 0
    ):
        send.order = place_in_stream(send.call.buffer.stream, operation.context)
        send.pipeline.buffer = send.call.buffer.address
        choose_route(send)
    return operation


cdef bint is_acceptable(const LargeSend *send, const Note *note) noexcept nogil:
    """An offer gets one answer at a time, and the route cannot change once chunks are moving."""
    if note.kind != NOTE_DOUBT and note.kind != NOTE_REFUSED and note.kind != NOTE_PULL:
        return True
    if send.was_doubted or send.was_refused or send.was_pulled:
        return False
    return note.kind != NOTE_PULL or (note.number >= 0 and note.extra > 0)


cdef void take_note(Operation *operation, const Note *note) noexcept nogil:
    cdef LargeSend *send = <LargeSend *>operation
    if not is_acceptable(send, note):
        fail_protocol(operation, &send.receiver)
    elif note.kind == NOTE_SEEN:
        send.was_seen = True
        send.receiver.id = note.origin
        send.wants_signal = note.number and not send.packing.is_late
    elif note.kind == NOTE_PONG and send.awaits_pong:
        send.awaits_pong = operation.channel.peers[send.call.peer].is_being_pinged = False
        send.fate = FATE_FOREIGN if note.number == FATE_FOREIGN else FATE_TRUNCATED
        send.denials = send.denials + 1 if note.number in (FATE_FOREIGN, FATE_TRUNCATED) else 0
        send.next_ping = monotonic_seconds() + SECONDS_BETWEEN_PINGS
    elif note.kind == NOTE_DOUBT:
        send.was_doubted = True
    elif note.kind == NOTE_REFUSED:
        record_imports(send)
        send.was_refused = True
        send.untried_routes &= note.number
        drop_routes(operation.channel, send.call.peer, note.extra)
        pass_over(send, <Route>send.offer.route, note.body.text)
    elif note.kind == NOTE_PULL:
        send.was_pulled = True
        send.pipeline.is_passed = send.offer.route == ROUTE_PASSTHROUGH
        plan_push(&send.pipeline, min(note.number, send.call.buffer.size), note.extra)
    elif note.kind == NOTE_TAKEN:
        send.pipeline.taken += 1
    elif note.kind == NOTE_QUEUED:
        send.owes_waited = True
        operation.tail = open_signal(operation.context, &note.body.signal)
        atomic_store(&operation.has_tail, operation.tail != NULL)
    elif note.kind == NOTE_DONE:
        send.is_done = True
        if note.body.text[0]:
            fail(
                operation, TRANSFER_FAILURE, "rank %d could not receive the message: %s",
                send.call.peer, note.body.text,
            )


cdef void post_envelope(LargeSend *send) noexcept nogil:
    cdef Call *call = &send.call
    cdef Envelope *envelope = &send.envelope.fields
    if start_listening(&send.operation) < 0:
        return
    memcpy(envelope.secret, call.channel.secret, sizeof(envelope.secret))
    envelope.sender = send.operation.id
    envelope.size = call.buffer.size
    envelope.ready = send.told_ready = send.gate.event == NULL and not send.packing.is_late
    envelope.stream = send.order.stream if call.in_stream else 0
    envelope.offer = send.offer
    # Synchronous, so that we learn of a match by a receive that will never answer.
    cdef int code = post_send(
        SYNCHRONOUS, envelope, ENVELOPE_SIZE, mpi.byte, call.peer, call.tag, call.comm,
        &send.request,
    )
    send.operation.was_sent = send.is_posted = code == 0
    if code != 0:
        fail_mpi(&send.operation, code)


cdef bint will_never_be_answered(LargeSend *send) noexcept nogil:
    """A receiver that is held up, as by a driver call behind a long kernel, answers no ping, and is
    waited for. On the private communicator, only a collective's count can be the cause."""
    cdef Peer *peer = &send.call.channel.peers[send.call.peer]
    cdef double now = monotonic_seconds()
    if send.next_ping == 0:
        send.next_ping = now + (SECONDS_BETWEEN_PINGS if is_public(send) else answer_timeout)
    if send.denials < PINGS and not peer.is_being_pinged and now >= send.next_ping:
        send.awaits_pong = peer.is_being_pinged = True
        tell(&send.operation, &send.receiver, NOTE_PING, send.denials == PINGS - 1, send.call.tag)
    return send.denials == PINGS


cdef inline bint is_public(const LargeSend *send) noexcept nogil:
    return send.call.comm == send.call.channel.comm


cdef void give_up(LargeSend *send) noexcept nogil:
    if send.fate == FATE_FOREIGN and is_public(send):
        log(
            LOG_ERROR,
            "rank %d received a device message of %lld bytes (from rank %d, with tag %d) outside "
            "gpucomm, and so got its announcement in place of the data. C code on a wrapped "
            "communicator does that, as does a receive posted or a method saved before the first "
            "wrap. Give such code a duplicate, from comm.plain().Dup(), or send it a host copy",
            send.call.peer, <long long>send.call.buffer.size, send.call.channel.rank, send.call.tag,
        )
        abort_job(send.call.channel.private_comm)
    # Should the receiver wake up after all, it must not trust what it finds in our buffer.
    tell(&send.operation, &send.receiver, NOTE_WITHDRAWN)
    fail(
        &send.operation, TRANSFER_FAILURE,
        "rank %d matched a message of %lld bytes with a host buffer under %d, and so truncated it, "
        "unless a receive outside gpucomm took it first",
        send.call.peer, <long long>send.call.buffer.size, <int>ENVELOPE_SIZE,
    )


cdef void signal_readiness(LargeSend *send) noexcept nogil:
    """Lets the receiver queue its copy behind our stream, rather than wait for READY."""
    send.relay = take_relay(send.operation.context, send.order, send.gate.event, NULL)
    if send.relay != NULL:
        send.signal = record_signal(send.operation.context, send.relay)
    if send.signal != NULL:
        tell(
            &send.operation, &send.receiver, NOTE_SIGNAL, 0, 0, &send.signal.name,
            sizeof(SignalName),
        )


cdef void show_sample(LargeSend *send) noexcept nogil:
    """A route that cannot be checked counts as refused."""
    cdef Fault fault
    cdef Exported *described = &send.exported_sample
    if send.sample == NULL:
        send.sample = acquire_sample(send.operation.context, &fault)
    if send.sample != NULL and describe_sample(
        send.sample, send.offer.route != ROUTE_LOCAL, described, &fault
    ) == 0:
        tell(&send.operation, &send.receiver, NOTE_SAMPLE, 0, 0, described, sizeof(Exported))
    else:
        pass_over_after(send, <Route>send.offer.route, &fault)
        send.was_refused = True


cdef bint data_is_ready(LargeSend *send) noexcept nogil:
    return has_passed(&send.operation, &send.gate) and has_moved(
        &send.operation, &send.packing, send.call.buffer.size
    )


cdef bint serve_receiver(LargeSend *send) noexcept nogil:
    cdef Operation *operation = &send.operation
    cdef bint moved = False
    cdef bint is_ready = data_is_ready(send)
    if send.was_doubted and not has_failed(operation):
        send.was_doubted = False
        show_sample(send)
    if send.was_refused and not has_failed(operation):
        send.was_refused = False
        if choose_route(send) == 0:
            tell(operation, &send.receiver, NOTE_OFFER, 0, 0, &send.offer, sizeof(Offer))
    if is_ready and not send.told_ready and not has_failed(operation):
        send.told_ready = True
        tell(operation, &send.receiver, NOTE_READY)
    if not is_ready and send.wants_signal and send.offer.route == ROUTE_IPC:
        send.wants_signal = False
        signal_readiness(send)
    if is_ready and send.was_pulled:
        moved = push(operation, &send.receiver, &send.pipeline)
    if has_failed(operation) and not send.told_failure and not send.is_done:
        send.told_failure = True
        tell(
            operation, &send.receiver, NOTE_FAILED, send.pipeline.bytes_handed, 0,
            operation.failure.text, TEXT_SIZE,
        )
    if send.owes_waited and (operation.tail == NULL or send.is_done):
        send.owes_waited = False
        operation.tail = NULL
        tell(operation, &send.receiver, NOTE_WAITED)
    return moved


cdef Progress finish(LargeSend *send) noexcept nogil:
    cdef Operation *operation = &send.operation
    record_transfer(
        operation, "sent", "to", send.call.peer, <Route>send.offer.route, send.call.buffer.size
    )
    if send.was_seen:
        record_imports(send)
    stop_listening(operation)
    drop_marker(&send.gate)
    leave_ring(send)
    if send.sample != NULL:
        release_sample(send.sample)
    if send.signal != NULL:
        return_signal(operation.context, send.signal)
    if send.relay != NULL:
        return_relay(send.relay)
    operation.advance = await_pack
    return await_pack(operation)


cdef Progress await_pack(Operation *operation) noexcept nogil:
    """A send that ends early may have left its pack in the user's stream."""
    return FINISHED if end_pack(operation, &(<LargeSend *>operation).packing) else WAITING


cdef Progress advance(Operation *operation) noexcept nogil:
    cdef LargeSend *send = <LargeSend *>operation
    if operation.is_abandoned:
        announce_failure(operation, &send.call, &send.ticket)
        return finish(send)
    if not send.is_posted:
        if not is_my_turn(&send.call, &send.ticket):
            operation.activity.obstacles |= FOR_TURN
            return WAITING
        post_envelope(send)
        pass_turn(&send.call)
        return MOVED if send.is_posted else finish(send)
    if not send.is_matched:
        send.is_matched = request_is_over(operation, &send.request, &operation.status)
        if send.is_matched and not send.was_seen and has_failed(operation):
            return finish(send)
    if send.is_matched and not send.was_seen and will_never_be_answered(send):
        give_up(send)
        return finish(send)
    if send.receiver.id == 0:
        if send.packing.is_late:
            data_is_ready(send)  # a receive into the same array may be waiting for the pack
        return WAITING
    cdef bint moved = serve_receiver(send)
    if send.is_done and send.is_matched and not send.awaits_pong and is_empty(&send.pipeline):
        return finish(send)
    return MOVED if moved else WAITING
