"""Sends that travel as themselves: the inline route, and host sends that must wait their turn."""

from libc.stdlib cimport free, malloc

from gpucomm._base.counters cimport ROUTE_HOST, ROUTE_INLINE, Route, count_fallback
from gpucomm._driver.context cimport LANE_DOWNLOAD
from gpucomm._driver.pointer cimport is_on_device
from gpucomm._driver.table cimport Fault
from gpucomm._memory.pinned cimport POOL_SMALL, Slot, return_slot, slot_size, take_slot
from gpucomm._message.message cimport Buffer
from gpucomm._mpi.table cimport Handle, post_send
from gpucomm._p2p.arguments cimport Ticket, anchor_comm, involves_gpu, is_my_turn, pass_turn
from gpucomm._p2p.failed_send cimport announce_failure
from gpucomm._p2p.packing cimport Packing, end_pack, has_moved, prepare_pack
from gpucomm._progress.events cimport (
    Marker, bind_to_stream, download_in_stream, has_passed, mark_stream, start_copy,
)
from gpucomm._progress.operation cimport (
    FINISHED, MOVED, TRANSFER_FAILURE, WAITING, Progress, fail, fail_driver, fail_mpi, has_failed,
    new_operation, record_transfer, request_is_over,
)
from gpucomm._progress.trace cimport FOR_TURN


cdef struct PlainSend:
    Operation operation
    Call call
    Ticket ticket
    Marker marker  # the user's stream, and then the download
    Packing packing
    bint needs_download
    Slot *slot
    char *copy  # in the slot, or else pageable; NULL for a host buffer
    Handle request
    bint is_posted


cdef int make_room(PlainSend *send) noexcept nogil:
    cdef size_t size = send.call.buffer.size
    if size <= slot_size(POOL_SMALL):
        send.slot = take_slot(POOL_SMALL, send.operation.context)
        if send.slot == NULL:
            count_fallback("no pinned slot was free, so an inline send used pageable memory")
    send.copy = <char *>malloc(size) if send.slot == NULL else send.slot.address
    if send.copy == NULL:
        return fail(&send.operation, TRANSFER_FAILURE, "out of host memory")
    return 0


cdef void come_after_stream(PlainSend *send) noexcept nogil:
    cdef Operation *operation = &send.operation
    cdef Buffer *buffer = &send.call.buffer
    if bind_to_stream(operation, buffer, send.call.view_stream) < 0:
        return
    if is_on_device(&buffer.memory):
        if make_room(send) < 0 or prepare_pack(operation, &send.packing, &send.call) < 0:
            return
        # Into pageable memory, the copy would make the host wait for the stream.
        if buffer.stream != NULL and send.slot != NULL and send.slot.pinned:
            if not send.packing.is_late and download_in_stream(
                operation, buffer.stream, send.copy, buffer.address, buffer.size, &send.marker
            ) != 0:
                return
        send.needs_download = True
    mark_stream(operation, buffer.stream, &send.marker)


cdef Operation *prepare_plain_send(const Call *call) noexcept nogil:
    cdef PlainSend *send = <PlainSend *>new_operation(sizeof(PlainSend), advance, call.channel)
    if send != NULL:
        send.call = call[0]
        if involves_gpu(call):
            come_after_stream(send)
    return <Operation *>send


cdef void post(PlainSend *send) noexcept nogil:
    cdef Call *call = &send.call
    cdef int code = post_send(
        call.mode, call.buffer.address if send.copy == NULL else send.copy, call.buffer.count,
        call.buffer.datatype, call.peer, call.tag, call.comm, &send.request,
    )
    send.operation.was_sent = send.is_posted = code == 0
    if code != 0:
        fail_mpi(&send.operation, code)


cdef Progress finish(PlainSend *send) noexcept nogil:
    cdef Route route = ROUTE_HOST if send.copy == NULL else ROUTE_INLINE
    if not end_pack(&send.operation, &send.packing):
        return WAITING  # only an abandoned send gets here before its pack is over
    record_transfer(&send.operation, "sent", "to", send.call.peer, route, send.call.buffer.size)
    if send.slot != NULL:
        return_slot(send.slot)
    else:
        free(send.copy)
    return FINISHED


cdef Progress wind_down(Operation *operation) noexcept nogil:
    cdef PlainSend *send = <PlainSend *>operation
    return finish(send) if has_passed(operation, &send.marker) else WAITING


cdef Progress advance(Operation *operation) noexcept nogil:
    cdef PlainSend *send = <PlainSend *>operation
    cdef Fault fault
    if send.is_posted:
        is_over = request_is_over(operation, &send.request, &operation.status)
        return finish(send) if is_over else WAITING
    if operation.is_abandoned:
        announce_failure(operation, &send.call, &send.ticket)
        operation.advance = wind_down
        return wind_down(operation)
    cdef bint my_turn = is_my_turn(&send.call, &send.ticket)
    if not my_turn:
        operation.activity.obstacles |= FOR_TURN
    if operation.owner != NULL:
        anchor_comm(&send.call)
    if not has_passed(operation, &send.marker):
        return WAITING
    if not has_moved(operation, &send.packing, send.call.buffer.size):
        return WAITING
    if send.needs_download and not has_failed(operation):
        send.needs_download = False
        if start_copy(
            operation.context, LANE_DOWNLOAD, NULL, send.copy, send.call.buffer.address,
            send.call.buffer.size, &send.marker, &fault,
        ) < 0:
            fail_driver(operation, &fault)
        return MOVED
    if not my_turn:
        return WAITING
    if not has_failed(operation):
        post(send)
    elif announce_failure(operation, &send.call, &send.ticket):
        operation.advance = wind_down
        return wind_down(operation)
    pass_turn(&send.call)
    return MOVED if send.is_posted else finish(send)
