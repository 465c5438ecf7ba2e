"""Runs a send, a receive or both, by the cheapest means that keeps MPI's rules."""

from cpython.ref cimport Py_INCREF, Py_XDECREF
from libc.stdint cimport int64_t
from libc.string cimport memcpy

from gpucomm._arrays.api cimport Description
from gpucomm._base.counters cimport ROUTE_HOST
from gpucomm._base.threads cimport (
    acquire, atomic_add, atomic_load, atomic_store, monotonic_seconds, release,
)
from gpucomm._driver.context cimport enter, leave, relax_capture, restore_capture
from gpucomm._driver.pointer cimport is_on_device
from gpucomm._driver.table cimport GC_SUCCESS, Fault, cu
from gpucomm._memory.api cimport has_free_slot, is_overdrawn, pool_for_whole
from gpucomm._message.buffer cimport LAYOUT_BYTES, LAYOUT_MIXED
from gpucomm._message.message cimport hold_datatype
from gpucomm._mpi.table cimport (
    BUFFERED, SYNCHRONOUS, bytes_in, copy_status, mend_null_status, mpi, post_receive, post_send,
    request_slot, send_now, source_of,
)
from gpucomm._p2p.arguments cimport involves_gpu, needs_room_for_rts
from gpucomm._p2p.copied_send cimport prepare_copied_send
from gpucomm._p2p.eager_send cimport prepare_eager_send
from gpucomm._p2p.loans cimport finish_in_stream
from gpucomm._p2p.matching cimport find_unexpected, remove_unexpected
from gpucomm._p2p.native_receives cimport (
    is_short_receive, list_receive, record_truncation, unlist_receive, watch_short_receive,
)
from gpucomm._p2p.receive cimport (
    adopt_received, post_prepared_receive, prepare_receive, watch_host_receive,
)
from gpucomm._p2p.rendezvous_send cimport prepare_rendezvous_send
from gpucomm._progress.api cimport (
    FINISHED, FROM_CALL, FROM_RELAXED_CALL, RTS_SIZE, WAITING, Caller, Communicator, Pending,
    Progress, active_operations, attach_grequest, describe, fail_mpi, failure_error, has_failed,
    has_no_work, is_out_of_band_tag, is_tracing, label_of, lacks_memory, leave_unobserved,
    new_operation, progress_lock, record_transfer, release_operation, run_deferred_releases,
    shares_gpu, spin, submit, submit_idle, submit_later, take_over_release, wait_for, wait_native,
    wake_progress_thread,
)
from gpucomm._routes.api cimport routes_into_host_buffers

from mpi4py import MPI

from gpucomm._base import settings
from gpucomm._base.errors import TransferError

cdef int64_t largest_eager_send = (
    settings.INLINE_LIMIT if "inline" in settings.ROUTES else RTS_SIZE
)
cdef int64_t largest_eager_send_on_shared_gpu = (
    settings.SHARED_GPU_LIMIT if "inline" in settings.ROUTES else 0
)
cdef double answer_timeout = settings.ANSWER_TIMEOUT


# A nonblocking send and receive behind one request.
cdef struct Pair:
    Operation operation
    Operation *send
    Operation *receive
    bint is_cancelled
    double deadline


cdef bint may_hold_rts(const Arguments *args) noexcept nogil:
    return args.comm.has_devices and args.buffer.size >= RTS_SIZE or needs_room_for_rts(args)


cdef bint is_quicker_through_host(const Arguments *args) noexcept nogil:
    """Than a copy on a GPU that both ranks use. But a view's call could not then be left queued,
    and one that waited for its stream would hold back later sends."""
    cdef Communicator *comm = args.comm
    return (
        args.buffer.size <= largest_eager_send_on_shared_gpu and args.view_stream == NULL
        and (args.mpi_comm == comm.mpi_comm or not is_out_of_band_tag(args.tag))
        and shares_gpu(comm, args.peer, args.buffer.memory.device)
        and atomic_load(&comm.peers[args.peer].routes) & routes_into_host_buffers
        and has_free_slot(pool_for_whole(args.buffer.size)) and has_no_work(&args.buffer)
    )


cdef bint needs_rts(const Arguments *args) noexcept nogil:
    return (
        is_on_device(&args.buffer.memory) and args.buffer.size > largest_eager_send
        and args.mode != BUFFERED and not is_quicker_through_host(args)
    )


cdef inline bint may_be_copied(const Arguments *args) noexcept nogil:
    """Its receiver may turn out to have a host buffer."""
    return (
        args.may_hand_over and args.mode != BUFFERED
        and atomic_load(&args.comm.peers[args.peer].routes) & routes_into_host_buffers
    )


cdef inline bint would_overtake(const Arguments *args) noexcept nogil:
    return args.peer != mpi.proc_null and atomic_load(&args.comm.held_sends) > 0


cdef inline bint is_sound(const Call *call) noexcept nogil:
    if call == NULL:
        return True
    return call.code == 0 and (call.operation == NULL or not has_failed(call.operation))


cdef inline void adopt(Call *call, Operation *operation) noexcept nogil:
    call.operation = operation
    if operation == NULL:
        call.code = mpi.err_other
    else:
        operation.keep_alive, call.keep_alive = call.keep_alive, NULL


cdef void prepare_send(Call *call, bint needs_operation) noexcept nogil:
    cdef Arguments *args = &call.args
    cdef Operation *copied
    if needs_rts(args) or args.may_hand_over and args.mode == SYNCHRONOUS:
        adopt(call, prepare_rendezvous_send(args))
    elif args.peer == mpi.proc_null:
        pass
    elif may_be_copied(args) and (copied := prepare_copied_send(args)) != NULL:
        adopt(call, copied)
    elif needs_operation or involves_gpu(args) or would_overtake(args):
        adopt(call, prepare_eager_send(args))


cdef void post(Call *call) noexcept nogil:
    cdef Arguments *args = &call.args
    cdef Communicator *comm = args.comm
    cdef Probed *probed = call.probed
    acquire(&comm.match_lock)
    if probed == NULL and comm.unexpected != NULL and args.mpi_comm == comm.mpi_comm:
        probed = find_unexpected(comm, args.peer, args.tag)
        if probed != NULL and call.operation == NULL:
            adopt(call, prepare_receive(args))
        if probed != NULL and call.operation != NULL:
            remove_unexpected(comm, probed)
    if call.operation != NULL:
        list_receive(comm, &call.listing, NULL)
    elif may_hold_rts(args):
        list_receive(comm, &call.listing, &args.buffer)
    if call.operation != NULL:
        call.probed = NULL
        post_prepared_receive(call.operation, probed)
    elif call.code == 0:
        call.code = post_receive(
            args.buffer.address, args.buffer.count, args.buffer.datatype, args.peer, args.tag,
            args.mpi_comm, &call.request,
        )
    release(&comm.match_lock)


cdef inline void unlist(Call *receive) noexcept nogil:
    if receive != NULL and receive.listing.is_listed:
        unlist_receive(receive.args.comm, &receive.listing)


cdef void abandon(Call *call) noexcept nogil:
    if call != NULL and call.operation != NULL:
        call.operation.is_abandoned = call.operation.is_repeatable = True
        atomic_store(&call.operation.cancel_wanted, 1)
        submit(call.operation)
        wait_for(call.operation, FROM_CALL)
        call.is_announced = call.operation.was_sent


cdef void describe_call(Call *call, const char *kind, const char *relation) noexcept nogil:
    if call == NULL or call.operation == NULL or call.args.peer == mpi.proc_null:
        return
    cdef Arguments *args = &call.args
    # A private tag would mean nothing to the user.
    cdef int tag = args.tag if args.mpi_comm == args.comm.mpi_comm else -1
    describe(
        &call.operation.activity, label_of(args.comm), kind, relation, args.peer, tag,
        args.buffer.size,
    )


cdef int prepare(Call *send, Call *receive, bint needs_operations) noexcept nogil:
    """Makes the operations that are needed and posts the receive."""
    if send != NULL:
        prepare_send(send, needs_operations)
    if receive != NULL and is_sound(send):
        if (
            needs_operations or receive.probed != NULL or involves_gpu(&receive.args)
            or receive.args.buffer.layout == LAYOUT_MIXED and may_hold_rts(&receive.args)
            or needs_room_for_rts(&receive.args)
        ):
            adopt(receive, prepare_receive(&receive.args))
        if is_sound(receive):
            post(receive)
    if is_sound(send) and is_sound(receive):
        if is_tracing:
            describe_call(send, "send", "to")
            describe_call(receive, "receive", "from")
        return 0
    abandon(send)
    abandon(receive)
    return -1


cdef void post_native_send(Call *call, bint may_block) noexcept nogil:
    cdef Arguments *args = &call.args
    if may_block:
        call.code = send_now(
            args.mode, args.buffer.address, args.buffer.count, args.buffer.datatype, args.peer,
            args.tag, args.mpi_comm,
        )
    else:
        call.code = post_send(
            args.mode, args.buffer.address, args.buffer.count, args.buffer.datatype, args.peer,
            args.tag, args.mpi_comm, &call.request,
        )
    if call.code == 0:
        record_transfer(NULL, "sent", "to", args.peer, ROUTE_HOST, args.buffer.size)


cdef bint wait_in_view_stream(Operation *operation, const Arguments *args) noexcept nogil:
    """Makes the caller's stream wait for the rest of the operation. False if it cannot."""
    cdef Fault fault
    cdef bint is_ordered = False
    cdef int entered
    acquire(&progress_lock)
    atomic_store(&operation.has_done_event, 0)
    if (
        operation.done_event != NULL
        and not (has_failed(operation) or atomic_load(&operation.finished))
    ):
        entered = enter(operation.context, &fault)
        if entered >= 0:
            is_ordered = cu.stream_wait_event(
                args.view_stream, operation.done_event, 0
            ) == GC_SUCCESS
        leave(entered)
    operation.done_event = NULL
    if is_ordered:
        leave_unobserved(operation)
    release(&progress_lock)
    return is_ordered


cdef void await_call(Call *call, Caller caller) noexcept nogil:
    cdef Operation *operation = call.operation
    cdef int idle_passes = 0
    while not atomic_load(&operation.finished):
        if atomic_load(&operation.has_done_event) and call.args.may_hand_over:
            return  # the rest needs the GIL
        if atomic_load(&operation.has_done_event) and wait_in_view_stream(operation, &call.args):
            # Its outcome so far is all that the caller gets; the engine owns it from here.
            call.status = operation.status
            call.operation = NULL
            release_operation(operation)
            return
        spin(caller, &idle_passes)
    call.status = operation.status


cdef void await_receive(Call *call, Caller caller) noexcept nogil:
    cdef int64_t size = 0
    if call.operation == NULL:
        call.code = wait_native(&call.request, &call.status)
        if call.code == 0:
            mend_null_status(call.args.peer, &call.status)
            size = bytes_in(&call.status)
            if size > call.args.buffer.size:  # which MPICH may not report, from ANY_SOURCE
                call.code = mpi.err_truncate
        if call.code != 0:
            if is_short_receive(&call.args):
                record_truncation(call.args.comm, call.args.peer, call.args.tag)
            return
        if size != RTS_SIZE or not may_hold_rts(&call.args):
            if call.args.peer != mpi.proc_null:
                record_transfer(
                    NULL, "received", "from", source_of(&call.status)[0], ROUTE_HOST, size
                )
            return
        adopt(call, prepare_receive(&call.args))
        if call.operation == NULL:
            return
        adopt_received(call.operation, &call.status)
        submit(call.operation)
    await_call(call, caller)


cdef bint should_cancel_receive(const Operation *failed_send, double *deadline) noexcept nogil:
    """Whether to cancel the receive of its exchange. `deadline` starts at zero.

    If the peer has had a message or an error from it, the exchange counts as made, and a message
    left behind would hang its sender or meet a later receive. But an answer may never come.
    """
    if deadline[0] == 0:
        deadline[0] = monotonic_seconds() + answer_timeout
    return not failed_send.was_sent or monotonic_seconds() > deadline[0]


cdef bint must_cancel_receive(Call *send, Call *receive, Caller caller) noexcept nogil:
    cdef Operation *receiving = receive.operation
    cdef Status status
    cdef int idle_passes = 0, done = 0
    cdef double deadline = 0
    if send.operation == NULL:
        return send.code != 0
    while True:
        if atomic_load(&send.operation.finished):
            if not has_failed(send.operation) or should_cancel_receive(send.operation, &deadline):
                return has_failed(send.operation)
        if receiving != NULL:
            done = atomic_load(&receiving.finished) or atomic_load(&receiving.has_done_event)
        elif mpi.request_status(receive.request, &done, &status) != 0:
            done = True
        if done:
            return False
        spin(caller, &idle_passes)


cdef void transfer_and_wait(Call *send, Call *receive, Caller caller) noexcept nogil:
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
        if send != NULL and must_cancel_receive(send, receive, caller):
            if receive.operation == NULL:
                mpi.cancel(&receive.request)
            else:
                atomic_store(&receive.operation.cancel_wanted, 1)
        await_receive(receive, caller)
    if send_is_posted:
        send.code = wait_native(&send.request, &send.status)
    elif send != NULL and send.operation != NULL:
        await_call(send, caller)


cdef inline bint uses_gpu(const Call *call) noexcept nogil:
    return call != NULL and involves_gpu(&call.args)


cdef void run_blocking(Call *send, Call *receive) noexcept nogil:
    cdef bint relaxed = uses_gpu(send) or uses_gpu(receive)
    cdef int capture_mode = relax_capture() if relaxed else 0
    # Only an operation can be traced.
    if prepare(send, receive, is_tracing) == 0:
        transfer_and_wait(send, receive, FROM_RELAXED_CALL if relaxed else FROM_CALL)
    unlist(receive)
    if relaxed:
        restore_capture(capture_mode)
    wake_progress_thread()


cdef inline bint is_all_queued(Operation *part) noexcept nogil:
    return part == NULL or part.handover != NULL or atomic_load(&part.finished)


cdef Progress await_both(Operation *operation) noexcept nogil:
    cdef Pair *pair = <Pair *>operation
    cdef bint is_sent = pair.send == NULL or atomic_load(&pair.send.finished)
    cdef bint send_has_failed = pair.send != NULL and is_sent and has_failed(pair.send)
    if not pair.is_cancelled and (
        atomic_load(&operation.cancel_wanted)
        or send_has_failed and should_cancel_receive(pair.send, &pair.deadline)
    ):
        pair.is_cancelled = True
        atomic_store(&pair.receive.cancel_wanted, 1)
    if not is_sent or not atomic_load(&pair.receive.finished):
        if operation.comm.is_on_stream and is_all_queued(pair.send) and is_all_queued(pair.receive):
            atomic_store(&operation.has_done_event, 1)
        return WAITING
    operation.status = pair.receive.status
    operation.failure = pair.receive.failure
    release_operation(pair.receive)
    if pair.send != NULL:
        if send_has_failed:
            operation.failure = pair.send.failure
        release_operation(pair.send)
    return FINISHED


cdef int start_host_receive(Call *call, Handle *request, Operation **whole) noexcept nogil:
    """For one that is posted, and large enough for an RTS."""
    adopt(call, watch_host_receive(&call.args, call.request))
    cdef Operation *operation = call.operation
    if operation == NULL:
        return -1
    cdef int code = attach_grequest(operation)
    if code != 0:
        fail_mpi(operation, code)
        abandon(call)
        return -1
    request[0] = operation.grequest
    whole[0], call.operation = operation, NULL
    operation.polls_lazily = True
    submit_idle(operation)
    return 0


cdef int start_operations(
    Call *send, Call *receive, Handle *request, Operation **whole,
) noexcept nogil:
    cdef Call *call = send if receive == NULL else receive
    cdef Pair *pair = NULL
    cdef Operation *operation = call.operation
    cdef int code = 0
    if send != NULL and receive != NULL:
        operation = new_operation(sizeof(Pair), await_both, call.args.comm)
        pair = <Pair *>operation
    else:
        atomic_add(&operation.references, 1)
    if request != NULL:
        code = mpi.err_other if operation == NULL else attach_grequest(operation)
    if code != 0:
        fail_mpi(call.operation, code)
        abandon(send)
        abandon(receive)
        if operation != NULL:
            release_operation(operation)
        return -1
    if request != NULL:
        request[0] = operation.grequest
    whole[0] = operation
    operation.polls_lazily = True
    if send != NULL and send.operation != NULL:
        send.operation.polls_lazily = True
        submit(send.operation)
    if receive != NULL:
        receive.operation.polls_lazily = True
        submit(receive.operation)
    if pair != NULL:
        pair.send, send.operation = send.operation, NULL
        pair.receive, receive.operation = receive.operation, NULL
        operation.parts[0], operation.parts[1] = pair.receive, pair.send
        submit(operation)
    return 0


cdef int start(Call *send, Call *receive, Handle *request, Operation **whole) noexcept nogil:
    cdef Call *call = send if receive == NULL else receive
    cdef bint is_pair = send != NULL and receive != NULL
    # Without a driver there may be no progress thread, and so a plain request stays plain.
    cdef bint is_traced = is_tracing and call.args.comm.has_devices
    cdef bint needs_operation = is_pair or request == NULL or is_traced
    if prepare(send, receive, needs_operation) < 0:
        return -1
    if call.operation != NULL:
        return start_operations(send, receive, request, whole)
    if call == receive and may_hold_rts(&call.args):
        return start_host_receive(call, request, whole)
    if call == send:
        post_native_send(send, request == NULL)
    else:
        record_transfer(NULL, "expected", "from", call.args.peer, ROUTE_HOST, call.args.buffer.size)
    if request != NULL:
        request[0] = call.request
    return 0 if call.code == 0 else -1


cdef int start_nonblocking(
    Call *send, Call *receive, Handle *request, Operation **whole,
) noexcept nogil:
    """`request` gets what the user waits for, and `whole` the operation behind it, if there is one,
    with a reference. With no `request` it runs unobserved. A failure's cause is in its call."""
    cdef bint relaxed = uses_gpu(send) or uses_gpu(receive)
    cdef int capture_mode = relax_capture() if relaxed else 0
    cdef int result = start(send, receive, request, whole)
    unlist(receive)
    if relaxed:
        restore_capture(capture_mode)
    wake_progress_thread()
    return result


cdef bint start_persistent(
    const Arguments *args, bint is_send, Handle *request, int *code,
) noexcept nogil:
    cdef Communicator *comm = args.comm
    acquire(&comm.match_lock)
    cdef bint is_in_order = (
        not would_overtake(args) if is_send else find_unexpected(comm, args.peer, args.tag) == NULL
    )
    if is_in_order:
        code[0] = mpi.start(request)
    release(&comm.match_lock)
    return is_in_order


cdef Operation *start_in_pass(const Arguments *args, bint is_send) noexcept nogil:
    cdef Operation *operation
    if not is_send:
        operation = prepare_receive(args)
    elif needs_rts(args):
        operation = prepare_rendezvous_send(args)
    else:
        operation = prepare_eager_send(args)
    if operation == NULL:
        return NULL
    if has_failed(operation):
        operation.is_abandoned = True
        atomic_store(&operation.cancel_wanted, 1)
    elif not is_send:
        post_prepared_receive(operation, NULL)
    submit_later(operation)
    return operation


# Runs a call's send and receive from Python: lends out their arrays, and raises their errors.

cdef inline bint is_plain_host_array(Message message) noexcept:
    """Then a reference to the array is all it takes to keep the message valid."""
    if message is None or type(message.owner) is not Description:
        return False
    cdef Description array = <Description>message.owner
    if array.has_view or array.managed != NULL or is_on_device(&array.memory):
        return False
    return message.buffer.layout == LAYOUT_BYTES and (array.c_contiguous or array.f_contiguous)


cdef inline object keep_alive_of(Message message):
    # With thousands of requests open, each object less is a cache miss less.
    return (<Description>message.owner).owner if is_plain_host_array(message) else message


cdef int keep_alive_for(Call *call, Message message) except -1:
    """For a transfer that may outlive the call."""
    if message is not None:
        hold_datatype(message)
        call.args.buffer.datatype = message.buffer.datatype
        kept = keep_alive_of(message)
        Py_INCREF(kept)
        call.keep_alive = <PyObject *>kept
    return 0


cdef object error_of_call(const Call *call):
    cdef const Operation *operation = call.operation
    error = failure_error(&operation.failure)
    if not lacks_memory(operation) or call.args.mpi_comm != call.args.comm.mpi_comm:
        return error
    if operation.is_repeatable and not operation.was_sent:
        return error
    # Programs answer that error by calling again, which would put them out of step with the peer.
    lost = TransferError(f"the message is lost: {error}")
    lost.__cause__ = error
    return lost


cdef object close_call(Call *call, bint is_over):
    """Lets go of what the call holds. Returns its error, or None."""
    error = None
    if call == NULL:
        return None
    Py_XDECREF(call.keep_alive)
    if call.code != 0:
        error = MPI.Exception(call.code)
    elif is_over and call.operation != NULL and has_failed(call.operation):
        error = error_of_call(call)
    if call.operation != NULL:
        release_operation(call.operation)
    return error


cdef inline bint holds_nothing(const Call *call) noexcept:
    return call == NULL or call.code == 0 and call.operation == NULL and call.keep_alive == NULL


cdef int close_calls(Call *send, Call *receive, bint is_over) except -1:
    if holds_nothing(send) and holds_nothing(receive):
        run_deferred_releases()
        return 0
    send_error, receive_error = close_call(send, is_over), close_call(receive, is_over)
    run_deferred_releases()
    if send_error is not None:
        raise send_error
    if receive_error is not None:
        raise receive_error
    return 0


cdef inline bint may_leave_to_stream(const Call *call) noexcept:
    if call == NULL or call.args.view_stream == NULL or not involves_gpu(&call.args):
        return False
    return not call.args.comm.is_on_stream and (call.args.scratch == 0 or not is_overdrawn())


cdef inline bint may_hand_over(const Call *call) noexcept:
    return call != NULL and call.args.may_hand_over


cdef int finish_handed_over(Call *call, Message message) except -1:
    if may_hand_over(call) and call.operation != NULL:
        finish_in_stream(call.operation, (message, <object>call.stream_owner))
        call.status = call.operation.status
    return 0


cdef int run_call(
    Call *send, Message sent, Call *receive, Message received, Status *status,
) except -1:
    if may_leave_to_stream(send):
        send.args.in_stream = True
        keep_alive_for(send, sent)
    if may_leave_to_stream(receive):
        receive.args.in_stream = True
        keep_alive_for(receive, received)
    with nogil:
        run_blocking(send, receive)
    finish_handed_over(receive, received)
    finish_handed_over(send, sent)
    if receive != NULL:
        copy_status(status, &receive.status)
    return close_calls(send, receive, True)


cdef object start_call(object request, Call *send, Message sent, Call *receive, Message received):
    cdef void *slot = NULL if request is None else request_slot(request)
    cdef Handle handle = 0
    cdef Operation *whole = NULL
    cdef bint started
    cdef Pending pending = None
    if send != NULL:
        keep_alive_for(send, sent)
    if receive != NULL:
        keep_alive_for(receive, received)
    with nogil:
        started = start_nonblocking(send, receive, NULL if slot == NULL else &handle, &whole) == 0
    if whole != NULL:
        pending = Pending.__new__(Pending)
        pending.operation = whole
        if may_hand_over(send) or may_hand_over(receive):
            stream_owner = <object>(receive if send == NULL else send).stream_owner
            pending.loans = (sent, received, stream_owner)
        # It holds neither device memory nor an export, so it may last as long as the request.
        if send == NULL and is_plain_host_array(received):
            take_over_release(whole)
    if started and slot != NULL:
        memcpy(slot, &handle, mpi.request_size)
    close_calls(send, receive, not started)
    if pending is not None:
        return pending
    if send == NULL and is_short_receive(&receive.args):
        return watch_short_receive(&receive.args, keep_alive_of(received))
    return keep_alive_of(received if send == NULL else sent)
