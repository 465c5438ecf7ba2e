"""Runs a send, a receive or both, by the cheapest means that keeps MPI's rules."""

from libc.stdint cimport int64_t

from gpucomm._base.counters cimport ROUTE_HOST
from gpucomm._base.threads cimport (
    acquire, atomic_add, atomic_load, atomic_store, monotonic_seconds, release,
)
from gpucomm._driver.context cimport enter, leave, relax_capture, restore_capture
from gpucomm._driver.pointer cimport is_on_device
from gpucomm._driver.table cimport GC_SUCCESS, Fault, cu
from gpucomm._message.message cimport LAYOUT_MIXED
from gpucomm._mpi.table cimport (
    BUFFERED, bytes_in, mend_null_status, mpi, post_receive, post_send, send_now, source_of,
)
from gpucomm._p2p.arguments cimport involves_gpu
from gpucomm._p2p.eager_send cimport prepare_plain_send
from gpucomm._p2p.host_receive cimport watch_host_receive
from gpucomm._p2p.matching cimport find_stashed, unstash
from gpucomm._p2p.native_receives cimport (
    is_short_receive, list_receive, note_truncation, unlist_receive,
)
from gpucomm._p2p.receive cimport adopt_received, post_prepared_receive, prepare_receive
from gpucomm._p2p.rendezvous_send cimport prepare_large_send
from gpucomm._progress.communicator cimport Channel
from gpucomm._progress.engine cimport (
    FROM_CALL, FROM_RELAXED_CALL, Caller, active_operations, engine_lock, leave_unobserved, spin,
    submit, submit_idle, wait_for, wait_native, wake_helper,
)
from gpucomm._progress.operation cimport (
    FINISHED, WAITING, Progress, fail_mpi, has_failed, new_operation, record_transfer,
    release_operation,
)
from gpucomm._progress.request cimport attach_grequest
from gpucomm._progress.trace cimport describe, is_tracing, label_of
from gpucomm._progress.wire cimport ENVELOPE_SIZE

from gpucomm._base import settings

cdef int64_t largest_plain_send = (
    settings.INLINE_LIMIT if "inline" in settings.ROUTES else ENVELOPE_SIZE
)
cdef double answer_timeout = settings.ANSWER_TIMEOUT


# A nonblocking send and receive behind one request.
cdef struct Pair:
    Operation operation
    Operation *send
    Operation *receive
    bint is_cancelled
    double deadline


cdef bint may_hold_envelope(const Call *call) noexcept nogil:
    return call.channel.has_devices and call.buffer.size >= ENVELOPE_SIZE


cdef bint needs_envelope(const Call *call) noexcept nogil:
    return (
        is_on_device(&call.buffer.memory) and call.buffer.size > largest_plain_send
        and call.mode != BUFFERED
    )


cdef inline bint would_overtake(const Call *call) noexcept nogil:
    return call.peer != mpi.proc_null and atomic_load(&call.channel.held_sends) > 0


cdef inline bint is_sound(const Leg *leg) noexcept nogil:
    if leg == NULL:
        return True
    return leg.code == 0 and (leg.operation == NULL or not has_failed(leg.operation))


cdef inline void adopt(Leg *leg, Operation *operation) noexcept nogil:
    leg.operation = operation
    if operation == NULL:
        leg.code = mpi.err_other
    else:
        operation.owner, leg.owner = leg.owner, NULL


cdef void prepare_send(Leg *leg, bint needs_operation) noexcept nogil:
    cdef Call *call = &leg.call
    if needs_envelope(call):
        adopt(leg, prepare_large_send(call))
    elif call.peer == mpi.proc_null:
        pass
    elif needs_operation or involves_gpu(call) or would_overtake(call):
        adopt(leg, prepare_plain_send(call))


cdef void post(Leg *leg) noexcept nogil:
    cdef Call *call = &leg.call
    cdef Channel *channel = call.channel
    cdef Probed *probed = leg.probed
    acquire(&channel.match_lock)
    if probed == NULL and channel.stash != NULL and call.comm == channel.comm:
        probed = find_stashed(channel, call.peer, call.tag)
        if probed != NULL and leg.operation == NULL:
            adopt(leg, prepare_receive(call))
        if probed != NULL and leg.operation != NULL:
            unstash(channel, probed)
    if leg.operation != NULL:
        list_receive(channel, &leg.listing, NULL)
    elif may_hold_envelope(call):
        list_receive(channel, &leg.listing, &call.buffer)
    if leg.operation != NULL:
        leg.probed = NULL
        post_prepared_receive(leg.operation, probed)
    elif leg.code == 0:
        leg.code = post_receive(
            call.buffer.address, call.buffer.count, call.buffer.datatype, call.peer, call.tag,
            call.comm, &leg.request,
        )
    release(&channel.match_lock)


cdef inline void unlist(Leg *receive) noexcept nogil:
    if receive != NULL and receive.listing.is_listed:
        unlist_receive(receive.call.channel, &receive.listing)


cdef void abandon(Leg *leg) noexcept nogil:
    if leg != NULL and leg.operation != NULL:
        leg.operation.is_abandoned = leg.operation.is_repeatable = True
        atomic_store(&leg.operation.cancel_wanted, 1)
        submit(leg.operation)
        wait_for(leg.operation, FROM_CALL)
        leg.is_announced = leg.operation.was_sent


cdef void describe_leg(Leg *leg, const char *kind, const char *relation) noexcept nogil:
    if leg == NULL or leg.operation == NULL or leg.call.peer == mpi.proc_null:
        return
    cdef Call *call = &leg.call
    # A private tag would mean nothing to the user.
    cdef int tag = call.tag if call.comm == call.channel.comm else -1
    describe(
        &leg.operation.activity, label_of(call.channel), kind, relation, call.peer, tag,
        call.buffer.size,
    )


cdef bint prepare(Leg *send, Leg *receive, bint needs_operations) noexcept nogil:
    """Makes the operations that are needed and posts the receive. False if it cannot be done."""
    if send != NULL:
        prepare_send(send, needs_operations)
    if receive != NULL and is_sound(send):
        if (
            needs_operations or receive.probed != NULL or involves_gpu(&receive.call)
            or receive.call.buffer.layout == LAYOUT_MIXED and may_hold_envelope(&receive.call)
        ):
            adopt(receive, prepare_receive(&receive.call))
        if is_sound(receive):
            post(receive)
    if is_sound(send) and is_sound(receive):
        if is_tracing:
            describe_leg(send, "send", "to")
            describe_leg(receive, "receive", "from")
        return True
    abandon(send)
    abandon(receive)
    return False


cdef void post_native_send(Leg *leg, bint may_block) noexcept nogil:
    cdef Call *call = &leg.call
    if may_block:
        leg.code = send_now(
            call.mode, call.buffer.address, call.buffer.count, call.buffer.datatype, call.peer,
            call.tag, call.comm,
        )
    else:
        leg.code = post_send(
            call.mode, call.buffer.address, call.buffer.count, call.buffer.datatype, call.peer,
            call.tag, call.comm, &leg.request,
        )
    if leg.code == 0:
        record_transfer(NULL, "sent", "to", call.peer, ROUTE_HOST, call.buffer.size)


cdef bint leave_to_stream(Operation *operation, const Call *call) noexcept nogil:
    """Makes the caller's stream wait for the rest of the operation. False if it cannot."""
    cdef Fault fault
    cdef bint is_ordered = False
    cdef int entered
    acquire(&engine_lock)
    atomic_store(&operation.has_tail, 0)
    if operation.tail != NULL and not (has_failed(operation) or atomic_load(&operation.finished)):
        entered = enter(operation.context, &fault)
        if entered >= 0:
            is_ordered = cu.stream_wait_event(call.view_stream, operation.tail, 0) == GC_SUCCESS
        leave(entered)
    operation.tail = NULL
    if is_ordered:
        leave_unobserved(operation)
    release(&engine_lock)
    return is_ordered


cdef void await_leg(Leg *leg, Caller caller) noexcept nogil:
    cdef Operation *operation = leg.operation
    cdef int idle_turns = 0
    while not atomic_load(&operation.finished):
        if atomic_load(&operation.has_tail) and leave_to_stream(operation, &leg.call):
            # Its outcome so far is all that the caller gets; the engine owns it from here.
            leg.status = operation.status
            leg.operation = NULL
            release_operation(operation)
            return
        spin(caller, &idle_turns)
    leg.status = operation.status


cdef void await_receive(Leg *leg, Caller caller) noexcept nogil:
    cdef int64_t size = 0
    if leg.operation == NULL:
        leg.code = wait_native(&leg.request, &leg.status)
        if leg.code == 0:
            mend_null_status(leg.call.peer, &leg.status)
            size = bytes_in(&leg.status)
            if size > leg.call.buffer.size:  # which MPICH may not report, from ANY_SOURCE
                leg.code = mpi.err_truncate
        if leg.code != 0:
            if is_short_receive(&leg.call):
                note_truncation(leg.call.channel, leg.call.peer, leg.call.tag)
            return
        if size != ENVELOPE_SIZE or not may_hold_envelope(&leg.call):
            if leg.call.peer != mpi.proc_null:
                record_transfer(
                    NULL, "received", "from", source_of(&leg.status)[0], ROUTE_HOST, size
                )
            return
        adopt(leg, prepare_receive(&leg.call))
        if leg.operation == NULL:
            return
        adopt_received(leg.operation, &leg.status)
        submit(leg.operation)
    await_leg(leg, caller)


cdef bint is_past_hope(const Operation *failed_send, double *deadline) noexcept nogil:
    """Whether to cancel the receive of its exchange. `deadline` starts at zero.

    If the peer has had a message or an error from it, the exchange counts as made, and a message
    left behind would hang its sender or meet a later receive. But an answer may never come.
    """
    if deadline[0] == 0:
        deadline[0] = monotonic_seconds() + answer_timeout
    return not failed_send.was_sent or monotonic_seconds() > deadline[0]


cdef bint receive_is_in_vain(Leg *send, Leg *receive, Caller caller) noexcept nogil:
    cdef Operation *receiving = receive.operation
    cdef Status status
    cdef int idle_turns = 0, done = 0
    cdef double deadline = 0
    if send.operation == NULL:
        return send.code != 0
    while True:
        if atomic_load(&send.operation.finished):
            if not has_failed(send.operation) or is_past_hope(send.operation, &deadline):
                return has_failed(send.operation)
        if receiving != NULL:
            done = atomic_load(&receiving.finished) or atomic_load(&receiving.has_tail)
        elif mpi.request_status(receive.request, &done, &status) != 0:
            done = True
        if done:
            return False
        spin(caller, &idle_turns)


cdef void transfer_and_wait(Leg *send, Leg *receive, Caller caller) noexcept nogil:
    cdef bint send_is_posted = False
    if send != NULL:
        if send.operation != NULL:
            send.operation.is_repeatable = receive == NULL
            submit(send.operation)
        elif receive == NULL and atomic_load(&active_operations) == 0:
            post_native_send(send, True)
        else:
            post_native_send(send, False)
            send_is_posted = send.code == 0
    if receive != NULL:
        if receive.operation != NULL:
            submit(receive.operation)
            unlist(receive)
        if send != NULL and receive_is_in_vain(send, receive, caller):
            if receive.operation == NULL:
                mpi.cancel(&receive.request)
            else:
                atomic_store(&receive.operation.cancel_wanted, 1)
        await_receive(receive, caller)
    if send_is_posted:
        send.code = wait_native(&send.request, &send.status)
    elif send != NULL and send.operation != NULL:
        await_leg(send, caller)


cdef inline bint uses_gpu(const Leg *leg) noexcept nogil:
    return leg != NULL and involves_gpu(&leg.call)


cdef void run_blocking(Leg *send, Leg *receive) noexcept nogil:
    cdef bint relaxed = uses_gpu(send) or uses_gpu(receive)
    cdef int capture_mode = relax_capture() if relaxed else 0
    # Only an operation can be traced.
    if prepare(send, receive, is_tracing):
        transfer_and_wait(send, receive, FROM_RELAXED_CALL if relaxed else FROM_CALL)
    unlist(receive)
    if relaxed:
        restore_capture(capture_mode)
    wake_helper()


cdef Progress await_both(Operation *operation) noexcept nogil:
    cdef Pair *pair = <Pair *>operation
    cdef bint is_sent = pair.send == NULL or atomic_load(&pair.send.finished)
    cdef bint send_has_failed = pair.send != NULL and is_sent and has_failed(pair.send)
    if not pair.is_cancelled and (
        atomic_load(&operation.cancel_wanted)
        or send_has_failed and is_past_hope(pair.send, &pair.deadline)
    ):
        pair.is_cancelled = True
        atomic_store(&pair.receive.cancel_wanted, 1)
    if not is_sent or not atomic_load(&pair.receive.finished):
        return WAITING
    operation.status = pair.receive.status
    operation.failure = pair.receive.failure
    release_operation(pair.receive)
    if pair.send != NULL:
        if send_has_failed:
            operation.failure = pair.send.failure
        release_operation(pair.send)
    return FINISHED


cdef bint start_host_receive(Leg *leg, Handle *request, Operation **whole) noexcept nogil:
    """For one that is posted, and large enough for an envelope."""
    adopt(leg, watch_host_receive(&leg.call, leg.request))
    cdef Operation *operation = leg.operation
    if operation == NULL:
        return False
    cdef int code = attach_grequest(operation)
    if code != 0:
        fail_mpi(operation, code)
        abandon(leg)
        return False
    request[0] = operation.grequest
    whole[0], leg.operation = operation, NULL
    operation.is_patient = True
    submit_idle(operation)
    return True


cdef bint start_operations(
    Leg *send, Leg *receive, Handle *request, Operation **whole,
) noexcept nogil:
    cdef Leg *leg = send if receive == NULL else receive
    cdef Pair *pair = NULL
    cdef Operation *operation = leg.operation
    cdef int code = 0
    if send != NULL and receive != NULL:
        operation = new_operation(sizeof(Pair), await_both, leg.call.channel)
        pair = <Pair *>operation
    else:
        atomic_add(&operation.references, 1)
    if request != NULL:
        code = mpi.err_other if operation == NULL else attach_grequest(operation)
    if code != 0:
        fail_mpi(leg.operation, code)
        abandon(send)
        abandon(receive)
        if operation != NULL:
            release_operation(operation)
        return False
    if request != NULL:
        request[0] = operation.grequest
    whole[0] = operation
    operation.is_patient = True
    if send != NULL and send.operation != NULL:
        send.operation.is_patient = True
        submit(send.operation)
    if receive != NULL:
        receive.operation.is_patient = True
        submit(receive.operation)
    if pair != NULL:
        pair.send, send.operation = send.operation, NULL
        pair.receive, receive.operation = receive.operation, NULL
        operation.parts[0], operation.parts[1] = pair.receive, pair.send
        submit(operation)
    return True


cdef bint start(Leg *send, Leg *receive, Handle *request, Operation **whole) noexcept nogil:
    cdef Leg *leg = send if receive == NULL else receive
    cdef bint is_pair = send != NULL and receive != NULL
    # Without a driver there may be no helper thread, and so a plain request stays plain.
    cdef bint is_traced = is_tracing and leg.call.channel.has_devices
    cdef bint needs_operation = is_pair or request == NULL or is_traced
    if not prepare(send, receive, needs_operation):
        return False
    if leg.operation != NULL:
        return start_operations(send, receive, request, whole)
    if leg == receive and may_hold_envelope(&leg.call):
        return start_host_receive(leg, request, whole)
    if leg == send:
        post_native_send(send, request == NULL)
    else:
        record_transfer(NULL, "expected", "from", leg.call.peer, ROUTE_HOST, leg.call.buffer.size)
    if request != NULL:
        request[0] = leg.request
    return leg.code == 0


cdef bint start_nonblocking(
    Leg *send, Leg *receive, Handle *request, Operation **whole,
) noexcept nogil:
    cdef bint relaxed = uses_gpu(send) or uses_gpu(receive)
    cdef int capture_mode = relax_capture() if relaxed else 0
    cdef bint started = start(send, receive, request, whole)
    unlist(receive)
    if relaxed:
        restore_capture(capture_mode)
    wake_helper()
    return started


cdef bint start_persistent(
    const Call *call, bint is_send, Handle *request, int *code,
) noexcept nogil:
    cdef Channel *channel = call.channel
    acquire(&channel.match_lock)
    cdef bint is_in_order = (
        not would_overtake(call) if is_send else find_stashed(channel, call.peer, call.tag) == NULL
    )
    if is_in_order:
        code[0] = mpi.start(request)
    release(&channel.match_lock)
    return is_in_order
