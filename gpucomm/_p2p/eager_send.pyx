"""Sends that travel as themselves: the inline route, and host sends that must wait for an earlier
one."""

from libc.stdio cimport snprintf
from libc.stdlib cimport free, malloc
from libc.string cimport memcpy

from gpucomm._base.counters cimport NO_PINNED_SLOT, ROUTE_HOST, ROUTE_INLINE, count_fallback
from gpucomm._base.log cimport LOG_ERROR, log
from gpucomm._base.threads cimport acquire, assert_held, release
from gpucomm._driver.context cimport DOWNLOAD_STREAM
from gpucomm._driver.pointer cimport is_on_device
from gpucomm._driver.table cimport GC_OUT_OF_MEMORY, Fault
from gpucomm._memory.api cimport (
    GROWING, POOL_SMALL, Shortage, Slot, pool_for_whole, return_slot, slot_size, take_slot,
)
from gpucomm._message.buffer cimport Buffer
from gpucomm._mpi.table cimport STANDARD, Handle, mpi, post_send
from gpucomm._p2p.arguments cimport advance_send_sequence, anchor_comm, involves_gpu, is_next_send
from gpucomm._p2p.packing cimport Packing, end_pack, has_moved, prepare_pack
from gpucomm._progress.api cimport (
    FINISHED, FOR_ORDER, FOR_SLOT, MOVED, RTS_SIZE, TEXT_SIZE, TRANSFER_FAILURE, WAITING, Event,
    Progress, RtsBytes, bind_to_stream, check_mpi, download_in_stream, fail, fail_mpi, fail_with,
    has_failed, is_complete, lacks_memory, new_operation, progress_lock, record_ready_event,
    record_transfer, release_operation, request_is_over, start_copy, submit_later,
    wake_progress_thread,
)

from gpucomm._base.errors import DriverError


cdef struct EagerSend:
    Operation operation
    Arguments args
    SendSequence sequence
    Event event  # the user's stream, and then the download
    Packing packing
    bint needs_download
    Slot *slot
    char *copy  # in the slot, or else pageable; NULL for a host buffer
    Handle request
    bint is_posted


cdef int make_room(EagerSend *send) noexcept nogil:
    """In a progress pass it may have to be called again, while `copy` is NULL."""
    cdef size_t size = send.args.buffer.size
    cdef Shortage why
    if size <= slot_size(pool_for_whole(size)):
        send.slot = take_slot(pool_for_whole(size), send.operation.context, &why)
        if send.slot == NULL and why == GROWING:
            return 0
        if send.slot == NULL:
            count_fallback(
                NO_PINNED_SLOT, "no pinned slot was free, so an inline send used pageable memory"
            )
    send.copy = <char *>malloc(size) if send.slot == NULL else send.slot.address
    if send.copy == NULL:
        return fail(&send.operation, TRANSFER_FAILURE, "out of host memory")
    return 0


cdef void come_after_stream(EagerSend *send) noexcept nogil:
    cdef Operation *operation = &send.operation
    cdef Buffer *buffer = &send.args.buffer
    if bind_to_stream(operation, buffer, send.args.view_stream) < 0:
        return
    if is_on_device(&buffer.memory):
        if make_room(send) < 0 or prepare_pack(operation, &send.packing, &send.args) < 0:
            return
        # Into pageable memory, the copy would make the host wait for the stream. A larger one would
        # make the stream look busy to the next send; see `is_quicker_through_host`.
        if buffer.stream != NULL and send.slot != NULL and send.slot.pinned:
            if send.slot.pool == POOL_SMALL and not send.packing.is_late and download_in_stream(
                operation, buffer.stream, send.copy, buffer.address, buffer.size, &send.event
            ) != 0:
                return
        send.needs_download = True
    record_ready_event(operation, buffer.stream, &send.event)


cdef Operation *prepare_eager_send(const Arguments *args) noexcept nogil:
    cdef EagerSend *send = <EagerSend *>new_operation(sizeof(EagerSend), advance, args.comm)
    if send != NULL:
        send.args = args[0]
        if involves_gpu(args):
            come_after_stream(send)
    return <Operation *>send


cdef void post(EagerSend *send) noexcept nogil:
    cdef Arguments *args = &send.args
    send.operation.was_sent = send.is_posted = 0 == check_mpi(&send.operation, post_send(
        args.mode, args.buffer.address if send.copy == NULL else send.copy, args.buffer.count,
        args.buffer.datatype, args.peer, args.tag, args.mpi_comm, &send.request,
    ))


cdef Progress finish(EagerSend *send) noexcept nogil:
    cdef int route = ROUTE_HOST if send.copy == NULL else ROUTE_INLINE
    if not end_pack(&send.operation, &send.packing):
        return WAITING  # only an abandoned send gets here before its pack is over
    record_transfer(&send.operation, "sent", "to", send.args.peer, route, send.args.buffer.size)
    if send.slot != NULL:
        return_slot(send.slot)
    else:
        free(send.copy)
    return FINISHED


cdef Progress wind_down(Operation *operation) noexcept nogil:
    cdef EagerSend *send = <EagerSend *>operation
    return finish(send) if is_complete(operation, &send.event) else WAITING


cdef Progress advance(Operation *operation) noexcept nogil:
    cdef EagerSend *send = <EagerSend *>operation
    cdef Fault fault
    if send.is_posted:
        is_over = request_is_over(operation, &send.request, &operation.status)
        return finish(send) if is_over else WAITING
    if operation.is_abandoned:
        announce_failure(operation, &send.args, &send.sequence)
        operation.advance = wind_down
        return wind_down(operation)
    cdef bint is_next = is_next_send(&send.args, &send.sequence)
    if not is_next:
        operation.activity.obstacles |= FOR_ORDER
    if operation.keep_alive != NULL:
        anchor_comm(&send.args)
    if not is_complete(operation, &send.event):
        return WAITING
    if not has_moved(operation, &send.packing, send.args.buffer.size):
        return WAITING
    if send.needs_download and send.copy == NULL and not has_failed(operation):
        if make_room(send) == 0 and send.copy == NULL:
            operation.activity.obstacles |= FOR_SLOT
            return WAITING
    if send.needs_download and not has_failed(operation):
        send.needs_download = False
        if start_copy(
            operation.context, DOWNLOAD_STREAM, NULL, send.copy, send.args.buffer.address,
            send.args.buffer.size, &send.event, &fault,
        ) < 0:
            fail_with(operation, &fault)
        return MOVED
    if not is_next:
        return WAITING
    if not has_failed(operation):
        post(send)
    elif announce_failure(operation, &send.args, &send.sequence):
        operation.advance = wind_down
        return wind_down(operation)
    advance_send_sequence(&send.args)
    return MOVED if send.is_posted else finish(send)


# Sends an RTS with the cause in place of a message that the driver has kept from going.
#
# Its receiver would otherwise wait for ever, or take the next message for it. A host buffer that is
# too small for an RTS gets MPI's truncation error. The exception is a call that raises for lack
# of memory: programs answer that by freeing some and calling again, and the receiver must get that.

cdef struct Notice:
    Operation operation
    Arguments args
    SendSequence sequence
    Handle request
    RtsBytes rts


cdef Progress await_earlier_sends(Operation *operation) noexcept nogil:
    cdef Notice *notice = <Notice *>operation
    cdef Arguments *args = &notice.args
    if not is_next_send(args, &notice.sequence):
        anchor_comm(args)
        return WAITING
    cdef int code = post_send(
        STANDARD, &notice.rts, RTS_SIZE, mpi.byte, args.peer, args.tag, args.mpi_comm,
        &notice.request,
    )
    advance_send_sequence(args)
    if code != 0:
        fail_mpi(operation, code)
        return FINISHED
    operation.advance = await_notice
    return MOVED


cdef Progress await_notice(Operation *operation) noexcept nogil:
    cdef Notice *notice = <Notice *>operation
    return FINISHED if request_is_over(operation, &notice.request, &operation.status) else WAITING


cdef bint send_notice(
    const Arguments *args, SendSequence sequence, const char *cause,
) noexcept nogil:
    cdef Operation *operation = new_operation(sizeof(Notice), await_earlier_sends, args.comm)
    cdef Notice *notice = <Notice *>operation
    if operation == NULL:
        log(LOG_ERROR, "out of host memory: rank %d will not hear of a failed send", args.peer)
        return False
    notice.args, notice.sequence = args[0], sequence
    memcpy(notice.rts.fields.secret, args.comm.secret, sizeof(args.comm.secret))
    notice.rts.fields.size = args.buffer.size
    snprintf(notice.rts.fields.failure, TEXT_SIZE, "%s", cause)
    # At once, since the caller's next step may be to end the process.
    if await_earlier_sends(operation) != FINISHED:
        submit_later(operation)
    release_operation(operation)
    return True


cdef bint announce_failure(
    Operation *send, const Arguments *args, SendSequence *sequence,
) noexcept nogil:
    assert_held(&progress_lock)
    # On the private communicator, whoever started the send tells the peer in a way of its own.
    if send.failure.fault.call == NULL or args.mpi_comm != args.comm.mpi_comm:
        return False
    if send.is_repeatable and lacks_memory(send):
        return False
    send.was_sent = send_notice(args, sequence[0], send.failure.text)
    return send.was_sent


cdef bint announce_error(const Arguments *args, object error) except -1:
    cdef bytes text = str(error).encode()
    cdef const char *cause = text
    cdef bint is_announced = False
    cdef bint driver_is_why = isinstance(error.__cause__, DriverError)
    if isinstance(error, DriverError):
        driver_is_why = error.code != GC_OUT_OF_MEMORY
    if driver_is_why and args.mpi_comm == args.comm.mpi_comm:
        with nogil:
            acquire(&progress_lock)
            is_announced = send_notice(args, SendSequence(False, 0), cause)
            release(&progress_lock)
            wake_progress_thread()
    return is_announced
