"""Receives that MPI cannot complete alone: into device memory, or large enough for an RTS."""

from libc.limits cimport INT_MAX
from libc.stdint cimport int64_t
from libc.stdlib cimport free
from libc.string cimport memcpy

from gpucomm._base.counters cimport ROUTE_HOST, ROUTE_INLINE
from gpucomm._driver.context cimport UPLOAD_STREAM
from gpucomm._driver.pointer cimport is_on_device
from gpucomm._driver.table cimport Fault
from gpucomm._memory.api cimport (
    ALL_OUT, GROWING, POOL_MEDIUM, POOL_SMALL, POOL_UPLOAD, HostRecvBuffer, Shortage, has_free_slot,
    slot_size, take_recv_buffer,
)
from gpucomm._message.buffer cimport LAYOUT_MIXED, Buffer
from gpucomm._mpi.table cimport (
    bytes_in, mend_null_status, mpi, post_matched_receive, post_receive, source_of,
)
from gpucomm._p2p.arguments cimport involves_gpu, needs_room_for_rts
from gpucomm._p2p.native_receives cimport is_short_receive, record_truncation
from gpucomm._p2p.packing cimport (
    has_moved, mebibyte_type, peek_on_host, prepare_unpack, unpack_on_host,
)
from gpucomm._p2p.receive_state cimport Receive, end_receive, expect_message, unpack_once_queued
from gpucomm._p2p.rendezvous_recv cimport accept_rts
from gpucomm._progress.api cimport (
    FINISHED, MOVED, RTS_SIZE, TRANSFER_FAILURE, WAITING, Progress, Rts, bind_to_stream,
    cancellable_is_over, check_mpi, fail, fail_with, has_failed, is_complete, is_rts, new_operation,
    place_in_stream, record_ready_event, record_transfer, release_operation, shares_gpu,
    was_cancelled,
)
from gpucomm._routes.api cimport (
    Chunk, Pipeline, Stages, Transfer, bytes_left, end_upload, pull, start_in_slot, upload_chunk,
    usual_depth,
)

from gpucomm._base import route_table, settings
from gpucomm._mpi import workarounds

cdef enum:
    MEBIBYTE = 1 << 20

cdef bint overruns_short_receives = workarounds.OVERRUNS_SHORT_RECEIVES
cdef int64_t inline_limit = settings.INLINE_LIMIT, shared_gpu_limit = settings.SHARED_GPU_LIMIT
# A larger host message for a device buffer goes the way of that route's chunks, and counts as it.
cdef int staged_route = route_table.NAMES.index("staged")


cdef int64_t room_needed(const Receive *receive) noexcept nogil:
    """No more is posted, since some networks pin a receive buffer as it is posted."""
    cdef int64_t size = inline_limit if receive.is_discarding else receive.args.buffer.size
    if size > INT_MAX:
        return (size + MEBIBYTE - 1) // MEBIBYTE * MEBIBYTE
    return max(size, <int64_t>RTS_SIZE)


cdef int reserve_recv_buffer(Receive *receive) noexcept nogil:
    if receive.recv_buffer == NULL:
        receive.recv_buffer = take_recv_buffer(room_needed(receive))
    if receive.recv_buffer == NULL:
        return fail(&receive.operation, TRANSFER_FAILURE, "out of host address space")
    return 0


cdef Operation *prepare_receive(const Arguments *args) noexcept nogil:
    cdef Operation *operation = new_operation(sizeof(Receive), await_message, args.comm)
    cdef Receive *receive = <Receive *>operation
    if operation == NULL:
        return NULL
    receive.args, receive.transfer.operation = args[0], operation
    cdef Buffer *buffer = &receive.args.buffer
    if involves_gpu(args):
        if (
            bind_to_stream(operation, buffer, args.view_stream) == 0
            and record_ready_event(operation, buffer.stream, &receive.transfer.ready_event) == 0
            and prepare_unpack(operation, &receive.packing, &receive.args) == 0
        ):
            receive.transfer.order = place_in_stream(buffer.stream, operation.context)
            reserve_recv_buffer(receive)
    elif needs_room_for_rts(args) or (
        buffer.layout == LAYOUT_MIXED and buffer.size >= RTS_SIZE and args.comm.has_devices
    ):
        reserve_recv_buffer(receive)
    return operation


cdef Operation *prepare_discarding_receive(const Arguments *args) noexcept nogil:
    cdef Operation *operation = prepare_receive(args)
    if operation != NULL:
        (<Receive *>operation).is_discarding = True
        reserve_recv_buffer(<Receive *>operation)
    return operation


cdef int post_into(
    Receive *receive, Probed *probed, char *address, int64_t count, Handle datatype,
) noexcept nogil:
    cdef Arguments *args = &receive.args
    cdef int code
    if probed != NULL:
        code = post_matched_receive(address, count, datatype, &probed.message, &receive.request)
    else:
        code = post_receive(
            address, count, datatype, args.peer, args.tag, args.mpi_comm, &receive.request
        )
    return check_mpi(&receive.operation, code)


cdef int post_with_gap(Receive *receive, Probed *probed, int size) noexcept nogil:
    """Open MPI overruns only a receive buffer that is contiguous."""
    cdef int[2] lengths = [size, 1]
    cdef int64_t[2] offsets = [0, size + 1]
    cdef Handle datatype = 0
    if check_mpi(
        &receive.operation, mpi.type_hindexed(2, lengths, offsets, mpi.byte, &datatype)
    ) < 0:
        return -1
    cdef int result = check_mpi(&receive.operation, mpi.type_commit(&datatype)) or post_into(
        receive, probed, receive.recv_buffer.address, 1, datatype
    )
    mpi.type_free(&datatype)
    return result


cdef int post(Receive *receive, Probed *probed) noexcept nogil:
    cdef Buffer *buffer = &receive.args.buffer
    cdef HostRecvBuffer *recv_buffer = receive.recv_buffer
    if recv_buffer == NULL:
        return post_into(receive, probed, buffer.address, buffer.count, buffer.datatype)
    cdef int64_t size = room_needed(receive)
    if size > INT_MAX:
        return post_into(receive, probed, recv_buffer.address, size // MEBIBYTE, mebibyte_type)
    if overruns_short_receives and not recv_buffer.is_guarded:
        return post_with_gap(receive, probed, size)
    return post_into(receive, probed, recv_buffer.address, size, mpi.byte)


cdef void post_prepared_receive(Operation *operation, Probed *probed) noexcept nogil:
    cdef Receive *receive = <Receive *>operation
    if probed == NULL or probed.content == NULL:
        receive.is_posted = post(receive, probed) == 0
    elif reserve_recv_buffer(receive) == 0:
        memcpy(receive.recv_buffer.address, probed.content, RTS_SIZE)
        operation.status = probed.status
        mpi.set_elements(&operation.status, mpi.byte, RTS_SIZE)
    free(probed)


cdef void adopt_received(Operation *operation, const Status *status) noexcept nogil:
    operation.status = status[0]


cdef bint holds_rts(Receive *receive, Rts *rts) noexcept nogil:
    cdef Fault fault
    if receive.recv_buffer != NULL:
        memcpy(rts, receive.recv_buffer.address, sizeof(Rts))
    elif peek_on_host(&receive.args.buffer, <char *>rts, sizeof(Rts), &fault) < 0:
        fail_with(&receive.operation, &fault)
        return False
    return is_rts(receive.args.comm, rts.secret)


cdef bint may_be_inline(const Receive *receive, int64_t size) noexcept nogil:
    return size <= inline_limit or size <= shared_gpu_limit and shares_gpu(
        receive.args.comm, receive.transfer.peer.rank, receive.args.buffer.memory.device
    )


cdef Progress await_message(Operation *operation) noexcept nogil:
    cdef Receive *receive = <Receive *>operation
    cdef Rts rts
    if receive.is_posted and not cancellable_is_over(operation, &receive.request):
        return WAITING
    if has_failed(operation) and receive.recv_buffer == NULL and is_short_receive(&receive.args):
        record_truncation(operation.comm, receive.args.peer, receive.args.tag)
    if has_failed(operation) or operation.is_abandoned or was_cancelled(operation):
        return end_receive(receive)
    mend_null_status(receive.args.peer, &operation.status)
    cdef int64_t size = bytes_in(&operation.status)
    receive.transfer.peer.rank = source_of(&operation.status)[0]
    receive.route_id = ROUTE_HOST
    if size == RTS_SIZE and operation.comm.has_devices and holds_rts(receive, &rts):
        return accept_rts(receive, &rts)
    if receive.recv_buffer == NULL:
        receive.size = size
        return end_receive(receive)

    expect_message(receive, size)
    operation.advance = unload_to_host
    if is_on_device(&receive.args.buffer.memory):
        receive.route_id = ROUTE_INLINE if may_be_inline(receive, size) else staged_route
        operation.advance = unload_to_device
    return MOVED


cdef Progress unload_to_host(Operation *operation) noexcept nogil:
    cdef Receive *receive = <Receive *>operation
    cdef Fault fault
    if not is_complete(operation, &receive.transfer.ready_event):
        return WAITING
    if unpack_on_host(&receive.args.buffer, receive.recv_buffer.address, receive.size, &fault) < 0:
        fail_with(operation, &fault)
    return end_receive(receive)


cdef bint copy_into_slot(Transfer *transfer, Pipeline *pipeline) noexcept nogil:
    cdef int64_t size = bytes_left(transfer, pipeline)
    cdef Chunk *chunk = NULL
    cdef Shortage why = ALL_OUT
    if has_failed(transfer.operation):
        transfer.size = pipeline.bytes_started
        return False
    if size <= <int64_t>slot_size(POOL_SMALL):
        chunk = start_in_slot(transfer, pipeline, POOL_SMALL, size, &why)
    elif size <= <int64_t>slot_size(POOL_MEDIUM) and has_free_slot(POOL_MEDIUM):
        chunk = start_in_slot(transfer, pipeline, POOL_MEDIUM, size, &why)
    if chunk == NULL and why != GROWING:
        size = min(size, <int64_t>slot_size(POOL_UPLOAD))
        chunk = start_in_slot(transfer, pipeline, POOL_UPLOAD, size, &why)
    if chunk != NULL:
        memcpy(
            chunk.address, (<Receive *>transfer.operation).recv_buffer.address + chunk.offset, size
        )
    return chunk != NULL


cdef Stages uploading = Stages(usual_depth, copy_into_slot, upload_chunk, end_upload)


cdef Progress unload_to_device(Operation *operation) noexcept nogil:
    cdef Receive *receive = <Receive *>operation
    cdef Transfer *transfer = &receive.transfer
    if not is_complete(operation, &transfer.ready_event):
        return WAITING
    cdef Progress progress = pull(transfer, <Pipeline *>transfer.state, &uploading, UPLOAD_STREAM)
    unpack_once_queued(receive)
    if progress != FINISHED:
        return progress
    return end_receive(receive) if has_moved(operation, &receive.packing, receive.size) else WAITING


# A nonblocking host receive. It seldom gets an RTS, so it stays small until it does.

cdef struct HostReceive:
    Operation operation
    Arguments args
    Handle request
    Operation *inner  # never submitted: this operation advances it


cdef Operation *watch_host_receive(const Arguments *args, Handle request) noexcept nogil:
    cdef Operation *operation = new_operation(sizeof(HostReceive), await_host_message, args.comm)
    cdef Status status
    if operation == NULL:
        mpi.cancel(&request)
        mpi.wait(&request, &status)
    else:
        (<HostReceive *>operation).args = args[0]
        (<HostReceive *>operation).request = request
    return operation


cdef Progress await_host_message(Operation *operation) noexcept nogil:
    cdef HostReceive *watch = <HostReceive *>operation
    if not cancellable_is_over(operation, &watch.request):
        return WAITING
    if has_failed(operation) or was_cancelled(operation):
        return FINISHED
    cdef int64_t size = bytes_in(&operation.status)
    if size != RTS_SIZE:
        record_transfer(NULL, "received", "from", source_of(&operation.status)[0], ROUTE_HOST, size)
        return FINISHED
    watch.inner = prepare_receive(&watch.args)
    if watch.inner == NULL:
        fail(operation, TRANSFER_FAILURE, "out of host memory")
        return FINISHED
    watch.inner.carrier = operation
    adopt_received(watch.inner, &operation.status)
    operation.advance = await_inner
    return MOVED


cdef Progress await_inner(Operation *operation) noexcept nogil:
    cdef Operation *inner = (<HostReceive *>operation).inner
    cdef Progress progress = inner.advance(inner)
    if progress == FINISHED:
        operation.status, operation.failure = inner.status, inner.failure
        release_operation(inner)
    return progress
