"""Moves a matched message in chunks, so that its copies and the network overlap."""

from libc.string cimport memset

from gpucomm._base.threads cimport assert_held, assert_that
from gpucomm._driver.context cimport UPLOAD_STREAM
from gpucomm._driver.table cimport Fault
from gpucomm._memory.api cimport CANNOT_GROW, POOL_SMALL, return_slot, take_slot
from gpucomm._mpi.table cimport SYNCHRONOUS, Status, bytes_in, mpi, post_receive, post_send
from gpucomm._progress.api cimport (
    CONTROL_CTS, FINISHED, FOR_SLOT, MOVED, TRANSFER_FAILURE, WAITING, Operation, check_mpi,
    chunk_tag, fail, fail_with, has_failed, is_complete, progress_lock, request_is_over,
    send_control, start_copy,
)
from gpucomm._routes.route cimport is_buffer_free

from gpucomm._base import settings

usual_depth = settings.PIPELINE_DEPTH


cdef inline bint can_start(
    const Transfer *transfer, const Pipeline *pipeline, const Stages *stages,
) noexcept nogil:
    return bytes_left(transfer, pipeline) > 0 and pipeline.started - pipeline.retired < stages.depth


cdef inline int64_t steps_made(const Pipeline *pipeline) noexcept nogil:
    return pipeline.started + pipeline.handed + pipeline.retired


cdef void advance_chunks(
    Transfer *transfer, Pipeline *pipeline, const Stages *stages,
) noexcept nogil:
    while pipeline.handed < pipeline.started:
        if not stages.hand_on(transfer, &pipeline.chunks[pipeline.handed % MAX_DEPTH]):
            break
        pipeline.handed += 1
    while pipeline.retired < pipeline.handed:
        if not stages.retire(transfer, &pipeline.chunks[pipeline.retired % MAX_DEPTH]):
            break
        pipeline.retired += 1


cdef bint push(Transfer *transfer, Pipeline *pipeline, const Stages *stages) noexcept nogil:
    assert_held(&progress_lock)
    cdef int64_t before = steps_made(pipeline)
    if not (transfer.is_ready and transfer.is_cleared):
        return False
    advance_chunks(transfer, pipeline, stages)
    while can_start(transfer, pipeline, stages) and not has_failed(transfer.operation):
        if not stages.start(transfer, pipeline):
            break
    return steps_made(pipeline) != before


cdef Progress pull(
    Transfer *transfer, Pipeline *pipeline, const Stages *stages, StreamRole role,
) noexcept nogil:
    assert_held(&progress_lock)
    cdef int64_t before = steps_made(pipeline)
    # One at a time: filling a slot takes the CPU, and the upload before it should be running.
    if stages.start != NULL and can_start(transfer, pipeline, stages):
        stages.start(transfer, pipeline)
    advance_chunks(transfer, pipeline, stages)
    if bytes_left(transfer, pipeline) <= 0 and pipeline.handed == pipeline.started:
        transfer.is_queued, transfer.role = True, role
        if is_empty(pipeline):
            return FINISHED
    return WAITING if steps_made(pipeline) == before else MOVED


cdef Progress clear_to_send(Transfer *transfer, int64_t largest_chunk) noexcept nogil:
    if not is_buffer_free(transfer):
        return WAITING
    transfer.is_cleared = True
    send_control(transfer.operation, &transfer.peer, CONTROL_CTS, transfer.size, largest_chunk)
    return MOVED


cdef Chunk *start_chunk(Pipeline *pipeline, char *address, int64_t size) noexcept nogil:
    cdef Chunk *chunk = &pipeline.chunks[pipeline.started % MAX_DEPTH]
    assert_that(pipeline.started - pipeline.retired < MAX_DEPTH, "a pipeline has room for a chunk")
    memset(chunk, 0, sizeof(Chunk))
    chunk.address, chunk.offset, chunk.size = address, pipeline.bytes_started, size
    pipeline.bytes_started += size
    pipeline.started += 1
    return chunk


cdef Chunk *start_in_slot(
    Transfer *transfer, Pipeline *pipeline, PoolName pool, int64_t size, Shortage *why,
) noexcept nogil:
    cdef Operation *operation = transfer.operation
    cdef Slot *slot = take_slot(pool, operation.context, why)
    if slot == NULL:
        operation.activity.obstacles |= FOR_SLOT
        if pool != POOL_SMALL and why[0] == CANNOT_GROW:
            fail(operation, TRANSFER_FAILURE, "out of host memory for staging")
        return NULL
    cdef Chunk *chunk = start_chunk(pipeline, slot.address, size)
    chunk.slot = slot
    return chunk


cdef void copy_chunk(
    Transfer *transfer, Chunk *chunk, StreamRole role, void *target, const void *source,
) noexcept nogil:
    cdef Operation *operation = transfer.operation
    cdef Fault fault
    if has_failed(operation):
        return
    if start_copy(
        operation.context, role, NULL, target, source, chunk.size, &chunk.copied, &fault
    ) < 0:
        fail_with(operation, &fault)


cdef void send_chunk(Transfer *transfer, Chunk *chunk) noexcept nogil:
    cdef Operation *operation = transfer.operation
    if has_failed(operation):
        return
    # Synchronous, so that small chunks cannot pile up in a slow receiver.
    chunk.has_request = chunk.was_sent = 0 == check_mpi(operation, post_send(
        SYNCHRONOUS, chunk.address, chunk.size, mpi.byte, transfer.peer.rank,
        chunk_tag(operation.id), operation.comm.private_comm, &chunk.request,
    ))
    transfer.bytes_sent += chunk.size if chunk.was_sent else 0


cdef int64_t probe_chunk(Transfer *transfer, const Pipeline *pipeline) noexcept nogil:
    cdef Status status
    cdef int arrived = 0
    if check_mpi(transfer.operation, mpi.iprobe(
        transfer.peer.rank, chunk_tag(transfer.peer.id), transfer.operation.comm.private_comm,
        &arrived, &status,
    )) < 0:
        transfer.size = pipeline.bytes_started
    return bytes_in(&status) if arrived else 0


cdef void receive_chunk(Transfer *transfer, Chunk *chunk, char *target) noexcept nogil:
    chunk.has_request = 0 == check_mpi(transfer.operation, post_receive(
        target, chunk.size, mpi.byte, transfer.peer.rank, chunk_tag(transfer.peer.id),
        transfer.operation.comm.private_comm, &chunk.request,
    ))


cdef bint has_crossed(Transfer *transfer, Chunk *chunk) noexcept nogil:
    cdef Status status
    if chunk.has_request and request_is_over(transfer.operation, &chunk.request, &status):
        chunk.has_request = False
    return not chunk.has_request


cdef bint upload_chunk(Transfer *transfer, Chunk *chunk) noexcept nogil:
    if not has_crossed(transfer, chunk):
        return False
    if chunk.address != NULL:
        copy_chunk(transfer, chunk, UPLOAD_STREAM, transfer.address + chunk.offset, chunk.address)
    return True


cdef bint end_upload(Transfer *transfer, Chunk *chunk) noexcept nogil:
    if not is_complete(transfer.operation, &chunk.copied):
        return False
    if chunk.slot != NULL:
        return_slot(chunk.slot)
    return True
