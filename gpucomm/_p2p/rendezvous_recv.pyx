"""The receiving end of a device message that travels behind an envelope; see wire.pxd.

Each stage is a function, and `operation.advance` points at the current one.
"""

from libc.stdint cimport int64_t
from libc.stdio cimport snprintf

from gpucomm._base.counters cimport (
    ROUTE_BOUNCE, ROUTE_IPC, ROUTE_LOCAL, ROUTE_PASSTHROUGH, ROUTE_STAGED, Route, count_fallback,
    route_name,
)
from gpucomm._base.threads cimport atomic_load, atomic_store
from gpucomm._driver.context cimport LANE_DEVICE
from gpucomm._driver.pointer cimport is_on_device
from gpucomm._driver.table cimport (
    GC_ALREADY_MAPPED, GC_OUT_OF_MEMORY, Fault, gc_event, gc_stream, result_name,
)
from gpucomm._memory.host_buffers cimport take_landing
from gpucomm._memory.ipc_cache cimport acquire_mapping, has_room_for, release_mapping
from gpucomm._memory.ipc_handle cimport process_identity
from gpucomm._memory.pinned cimport POOL_UPLOAD, slot_size
from gpucomm._message.message cimport LAYOUT_BYTES
from gpucomm._p2p.late_failures cimport add_unconfirmed, remove_unconfirmed
from gpucomm._p2p.packing cimport has_moved, unpack_behind
from gpucomm._p2p.receive_state cimport end_reception, expect_message, is_delivered
from gpucomm._p2p.repack cimport unpack
from gpucomm._progress.communicator cimport drop_routes, route_bit
from gpucomm._progress.control cimport (
    fail_protocol, read_notes, start_listening, stop_listening, tell, was_withdrawn,
)
from gpucomm._progress.events cimport has_passed, start_copy
from gpucomm._progress.operation cimport (
    MOVED, TRANSFER_FAILURE, WAITING, Operation, fail, fail_mpi, has_failed,
)
from gpucomm._progress.wire cimport (
    NOTE_CHUNK, NOTE_DONE, NOTE_DOUBT, NOTE_FAILED, NOTE_OFFER, NOTE_PULL, NOTE_QUEUED, NOTE_READY,
    NOTE_REFUSED, NOTE_SAMPLE, NOTE_SEEN, NOTE_SIGNAL, NOTE_WAITED, TEXT_SIZE, Note, Offer,
    SignalName,
)
from gpucomm._routes.ipc cimport (
    StreamOrder, open_signal, record_signal, return_relay, return_signal, take_relay,
)
from gpucomm._routes.passthrough cimport why_not_passed
from gpucomm._routes.peer_check cimport CORRUPT, SOUND, UNCHECKED, Verdict, check_copies, verdict_on
from gpucomm._routes.pipeline cimport LARGEST_CHUNK, Pipeline, announce_chunk, pull


cdef inline Progress go_to(
    Reception *reception, Progress (*stage)(Operation *) noexcept nogil,
) noexcept nogil:
    reception.operation.advance = stage
    return MOVED


cdef inline bint is_in_stream(const Reception *reception) noexcept nogil:
    return reception.call.in_stream or reception.envelope.stream != 0


cdef StreamOrder order_of_copy(const Reception *reception) noexcept nogil:
    """An end that is inside its stream makes that wait for each copy before asking for the next."""
    if reception.call.in_stream:
        return StreamOrder(process_identity(), reception.order.stream, reception.order.place)
    return StreamOrder(reception.envelope.offer.exported.process, reception.envelope.stream, 0)


cdef void fail_with_sender(Reception *reception, const char *why) noexcept nogil:
    fail(
        &reception.operation, TRANSFER_FAILURE, "rank %d could not send the message: %.*s",
        reception.sender.rank, <int>TEXT_SIZE, why,
    )


cdef void take_note(Operation *operation, const Note *note) noexcept nogil:
    cdef Reception *reception = <Reception *>operation
    if note.kind == NOTE_OFFER:
        reception.envelope.offer = note.body.offer
        reception.has_offer = True
    elif note.kind == NOTE_SAMPLE:
        reception.sample = note.body.sample
        reception.has_offer = reception.has_sample = True
    elif note.kind == NOTE_READY:
        reception.envelope.ready = True
    elif note.kind == NOTE_CHUNK:
        if not announce_chunk(&reception.pipeline, note.extra, note.number):
            fail_protocol(operation, &reception.sender)
    elif note.kind == NOTE_SIGNAL:
        reception.sender_signal = note.body.signal
        reception.has_sender_signal = True
    elif note.kind == NOTE_WAITED:
        reception.sender_has_waited = True
    elif note.kind == NOTE_FAILED:
        reception.pipeline.size = max(0, min(note.number, reception.pipeline.size))
        fail_with_sender(reception, note.body.text)


cdef bint sender_is_gone(Reception *reception) noexcept nogil:
    if not was_withdrawn(reception.operation.channel, &reception.sender):
        return False
    fail(
        &reception.operation, TRANSFER_FAILURE,
        "rank %d withdrew the message, which this rank took too long to answer",
        reception.sender.rank,
    )
    return True


cdef Progress open_envelope(Reception *reception) noexcept nogil:
    cdef Operation *operation = &reception.operation
    reception.sender.id = reception.envelope.sender
    reception.has_offer = True
    expect_message(reception, max(0, reception.envelope.size))
    if reception.envelope.failure[0]:
        fail_with_sender(reception, reception.envelope.failure)
        return end_reception(reception)
    operation.take_note = take_note
    if start_listening(operation) < 0:
        return end_reception(reception)
    operation.channel.open_envelopes += 1
    # Said before any driver call, which might take longer than the sender's patience.
    tell(operation, &reception.sender, NOTE_SEEN, is_in_stream(reception))
    return go_to(reception, consider_offer)


cdef void unmap(Reception *reception) noexcept nogil:
    if reception.mapping != NULL:
        release_mapping(reception.mapping)
        reception.mapping = NULL


cdef int64_t usable_routes(Reception *reception) noexcept nogil:
    cdef int64_t routes = atomic_load(&reception.call.channel.peers[reception.sender.rank].routes)
    # A host buffer gives us no reason to touch a GPU.
    return routes if is_on_device(&reception.call.buffer.memory) else (
        routes & route_bit(ROUTE_STAGED)
    )


cdef Progress refuse(Reception *reception, const char *why, int64_t dropped) noexcept nogil:
    """Both ends give up the `dropped` routes for good."""
    cdef char reason[TEXT_SIZE]
    unmap(reception)
    drop_routes(reception.call.channel, reception.sender.rank, dropped)
    snprintf(reason, TEXT_SIZE, "%s: %.180s", route_name(reception.route), why)
    count_fallback(reason)
    snprintf(reason, TEXT_SIZE, "%.180s", why)
    reception.has_offer = reception.has_sample = False
    tell(
        &reception.operation, &reception.sender, NOTE_REFUSED, usable_routes(reception), dropped,
        reason, TEXT_SIZE,
    )
    return go_to(reception, consider_offer)


cdef Progress refuse_after(Reception *reception, const Fault *fault) noexcept nogil:
    cdef char why[TEXT_SIZE]
    snprintf(
        why, TEXT_SIZE, "%s failed with %s when rank %d received from rank %d",
        fault.call, result_name(fault.code), reception.call.channel.rank, reception.sender.rank,
    )
    cdef bint may_pass = fault.code in (GC_ALREADY_MAPPED, GC_OUT_OF_MEMORY)
    return refuse(reception, why, 0 if may_pass else route_bit(reception.route))


cdef Progress refuse_peer_copies(Reception *reception) noexcept nogil:
    cdef char why[TEXT_SIZE]
    snprintf(
        why, TEXT_SIZE, "a test pattern copied from rank %d's GPU to rank %d's arrived damaged",
        reception.sender.rank, reception.call.channel.rank,
    )
    return refuse(
        reception, why, route_bit(ROUTE_LOCAL) | route_bit(ROUTE_IPC) | route_bit(ROUTE_BOUNCE)
    )


cdef Progress consider_offer(Operation *operation) noexcept nogil:
    cdef Reception *reception = <Reception *>operation
    cdef const Offer *offer = &reception.envelope.offer
    cdef Verdict verdict = SOUND
    cdef Fault fault
    if has_failed(operation) or reception.is_discarding or sender_is_gone(reception):
        return conclude(reception)
    if not reception.has_offer:
        return WAITING
    if reception.envelope.size < 0 or not <int>ROUTE_LOCAL <= offer.route <= <int>ROUTE_STAGED:
        fail_protocol(operation, &reception.sender)
        return conclude(reception)
    reception.route = <Route>offer.route
    if not usable_routes(reception) & route_bit(reception.route):
        if reception.route != ROUTE_STAGED and not is_on_device(&reception.call.buffer.memory):
            return refuse(reception, "the receive buffer is host memory", 0)
        return refuse(reception, "the receiver does not use this route", route_bit(reception.route))
    if reception.route == ROUTE_PASSTHROUGH:
        if why_not_passed(&reception.call.buffer.memory) != NULL:
            return refuse(reception, why_not_passed(&reception.call.buffer.memory), 0)
    elif reception.route != ROUTE_STAGED:
        verdict = verdict_on(offer.exported.process, offer.gpu, operation.context)
    if verdict == UNCHECKED and not reception.has_sample:
        reception.has_offer = False
        tell(operation, &reception.sender, NOTE_DOUBT)
        return WAITING
    if verdict == UNCHECKED:
        verdict = check_copies(&reception.sample, offer.gpu, operation.context, &fault)
    if verdict == UNCHECKED:
        return refuse_after(reception, &fault)
    if verdict == CORRUPT:
        return refuse_peer_copies(reception)
    if reception.route == ROUTE_IPC and not has_room_for(&offer.exported, operation.context):
        return refuse(reception, "idle mappings are far over GPUCOMM_IPC_CACHE_LIMIT", 0)
    if reception.route == ROUTE_IPC or reception.route == ROUTE_BOUNCE:
        reception.mapping = acquire_mapping(&offer.exported, operation.context, False, &fault)
        if reception.mapping == NULL:
            return refuse_after(reception, &fault)
    return go_to(reception, await_streams)


cdef bint can_queue_behind_streams(Reception *reception) noexcept nogil:
    """Takes a relay that waits for both ends' streams, if an end is inside its stream."""
    cdef gc_event sender_event = NULL
    if reception.route != ROUTE_IPC or not is_in_stream(reception) or reception.waits_on_host:
        return False
    if not reception.envelope.ready:
        if not reception.has_sender_signal:
            return False
        sender_event = open_signal(reception.operation.context, &reception.sender_signal)
    if reception.envelope.ready or sender_event != NULL:
        reception.relay = take_relay(
            reception.operation.context, order_of_copy(reception), sender_event,
            reception.gate.event,
        )
    reception.waits_on_host = reception.relay == NULL
    return reception.relay != NULL


cdef Progress await_streams(Operation *operation) noexcept nogil:
    cdef Reception *reception = <Reception *>operation
    cdef bint is_free = has_passed(operation, &reception.gate)
    if has_failed(operation) or sender_is_gone(reception):
        return conclude(reception)
    if reception.route != ROUTE_IPC and reception.route != ROUTE_LOCAL:
        return start_pulling(reception) if is_free else WAITING
    if is_free and reception.envelope.ready or can_queue_behind_streams(reception):
        return copy_directly(reception)
    return WAITING


cdef Progress copy_directly(Reception *reception) noexcept nogil:
    cdef Operation *operation = &reception.operation
    cdef Fault fault
    cdef size_t source = reception.envelope.offer.offset
    cdef gc_stream stream = NULL if reception.relay == NULL else reception.relay.stream
    if reception.mapping != NULL:
        source += reception.mapping.base
    if start_copy(
        operation.context, LANE_DEVICE, stream, reception.call.buffer.address, <void *>source,
        reception.size, &reception.copied, &fault,
    ) < 0:
        return refuse_after(reception, &fault)
    # Without a relay both streams were idle, and the copy is all that is left to wait for.
    if reception.route == ROUTE_IPC and reception.envelope.stream:
        if reception.relay == NULL:
            reception.relay = take_relay(
                operation.context, order_of_copy(reception), reception.copied.event, NULL
            )
        if reception.relay != NULL:
            reception.signal = record_signal(operation.context, reception.relay)
    if reception.signal != NULL:
        tell(
            operation, &reception.sender, NOTE_QUEUED, 0, 0, &reception.signal.name,
            sizeof(SignalName),
        )
    unpack_behind(operation, &reception.packing, LANE_DEVICE, stream, reception.size)
    if reception.call.in_stream and not reception.is_truncated:
        read_notes(operation.channel)
        if not sender_is_gone(reception):
            operation.tail = reception.copied.event
            if reception.packing.layout != NULL:
                operation.tail = reception.packing.done.event
            atomic_store(&operation.has_tail, operation.tail != NULL)
            add_unconfirmed(reception)
    return go_to(reception, await_copy)


cdef Progress await_copy(Operation *operation) noexcept nogil:
    cdef Reception *reception = <Reception *>operation
    if not has_passed(operation, &reception.copied):
        return WAITING
    if not has_moved(operation, &reception.packing, reception.size):
        return WAITING
    operation.tail = NULL
    atomic_store(&reception.is_copied, 1)
    read_notes(operation.channel)
    # A signal may fire though the sender's work has failed. Only READY says that it has not.
    if sender_is_gone(reception) or reception.envelope.ready or has_failed(operation):
        return conclude(reception)
    return WAITING


cdef Progress start_pulling(Reception *reception) noexcept nogil:
    cdef Pipeline *pipeline = &reception.pipeline
    pipeline.buffer = reception.call.buffer.address
    pipeline.size = reception.size
    pipeline.is_passed = reception.route == ROUTE_PASSTHROUGH
    pipeline.to_device = is_on_device(&reception.call.buffer.memory) and not pipeline.is_passed
    if reception.mapping != NULL:
        pipeline.peer_ring = <char *><size_t>reception.mapping.base
    if reception.call.buffer.layout != LAYOUT_BYTES:
        if reception.landing == NULL:
            reception.landing = take_landing(reception.size)
        if reception.landing == NULL:
            fail(&reception.operation, TRANSFER_FAILURE, "out of host memory")
            return conclude(reception)
        pipeline.buffer = reception.landing.address
    tell(
        &reception.operation, &reception.sender, NOTE_PULL, reception.size,
        <int64_t>slot_size(POOL_UPLOAD) if pipeline.to_device else LARGEST_CHUNK,
    )
    return go_to(reception, await_chunks)


cdef Progress await_chunks(Operation *operation) noexcept nogil:
    cdef Reception *reception = <Reception *>operation
    cdef Pipeline *pipeline = &reception.pipeline
    cdef int code
    if sender_is_gone(reception):
        pipeline.size = 0
    cdef bint moved = pull(operation, &reception.sender, pipeline)
    if not is_delivered(reception):
        return MOVED if moved else WAITING
    if reception.call.buffer.layout != LAYOUT_BYTES and not has_failed(operation):
        code = unpack(&reception.call.buffer, pipeline.buffer, reception.size)
        if code != 0:
            fail_mpi(operation, code)
    return conclude(reception)


cdef Progress conclude(Reception *reception) noexcept nogil:
    cdef Operation *operation = &reception.operation
    unmap(reception)
    if reception.relay != NULL:
        return_relay(reception.relay)
    tell(operation, &reception.sender, NOTE_DONE, 0, 0, operation.failure.text, TEXT_SIZE)
    operation.advance = await_sender
    return await_sender(operation)


cdef Progress await_sender(Operation *operation) noexcept nogil:
    cdef Reception *reception = <Reception *>operation
    if reception.signal != NULL:
        if not reception.sender_has_waited and not sender_is_gone(reception):
            return WAITING
        return_signal(operation.context, reception.signal)
    stop_listening(operation)
    remove_unconfirmed(reception)
    operation.channel.open_envelopes -= 1
    return end_reception(reception)
