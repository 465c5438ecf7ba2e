"""Moves a matched message in chunks, so that its copies and the network overlap."""

from libc.string cimport memcpy, memset

from gpucomm._driver.context cimport LANE_DEVICE, LANE_DOWNLOAD, LANE_UPLOAD, Lane, enter, leave
from gpucomm._driver.table cimport Fault
from gpucomm._memory.pinned cimport (
    POOL_DOWNLOAD, POOL_SMALL, POOL_UPLOAD, PoolName, return_slot, slot_size, slot_will_return,
    take_slot,
)
from gpucomm._mpi.table cimport SYNCHRONOUS, Status, bytes_in, mpi, post_receive, post_send
from gpucomm._progress.control cimport tell
from gpucomm._progress.engine cimport count_passed_requests
from gpucomm._progress.events cimport has_passed, start_copy
from gpucomm._progress.operation cimport (
    TRANSFER_FAILURE, fail, fail_driver, fail_mpi, has_failed, request_is_over,
)
from gpucomm._progress.trace cimport FOR_SLOT
from gpucomm._progress.wire cimport NOTE_CHUNK, NOTE_TAKEN, chunk_tag
from gpucomm._routes.bounce cimport return_ring_slot, take_ring_slot

from gpucomm._base import settings

cdef int64_t depth = settings.PIPELINE_DEPTH

cdef enum:
    # Below this, a chunk's fixed costs outweigh the overlap.
    SMALLEST_SPLIT = 256 * 1024


cdef inline Chunk *chunk_at(Pipeline *pipeline, int64_t position) noexcept nogil:
    return &pipeline.chunks[position % MAX_DEPTH]


cdef inline bint can_start(const Pipeline *pipeline) noexcept nogil:
    cdef int64_t most = depth if pipeline.ring == NULL else <int64_t>MAX_DEPTH
    return pipeline.bytes_started < pipeline.size and pipeline.started - pipeline.retired < most


cdef Chunk *start_chunk(Pipeline *pipeline, char *address, int64_t size) noexcept nogil:
    cdef Chunk *chunk = chunk_at(pipeline, pipeline.started)
    memset(chunk, 0, sizeof(Chunk))
    chunk.address = address
    chunk.offset = pipeline.bytes_started
    chunk.size = size
    pipeline.bytes_started += size
    pipeline.started += 1
    return chunk


cdef Chunk *start_in_slot(
    Operation *operation, Pipeline *pipeline, PoolName pool, int64_t size,
) noexcept nogil:
    """NULL if there is no slot yet. Slots are taken and returned under the engine's lock."""
    cdef Slot *slot = take_slot(pool, operation.context)
    if slot == NULL:
        operation.activity.obstacles |= FOR_SLOT
        if pool != POOL_SMALL and not slot_will_return(pool):
            fail(operation, TRANSFER_FAILURE, "out of host memory for staging")
        return NULL
    cdef Chunk *chunk = start_chunk(pipeline, slot.address, size)
    chunk.slot = slot
    return chunk


cdef void copy_chunk(
    Operation *operation, Chunk *chunk, Lane lane, void *target, const void *source,
) noexcept nogil:
    cdef Fault fault
    if start_copy(
        operation.context, lane, NULL, target, source, chunk.size, &chunk.copied, &fault
    ) < 0:
        fail_driver(operation, &fault)


cdef int enter_for_mpi(Operation *operation, const Pipeline *pipeline) noexcept nogil:
    """A CUDA-aware MPI expects the buffer's context. If that is lost, MPI reports it.

    The turn has entered one only if MPI had a chunk already, and that may be another pipeline's.
    """
    cdef Fault fault
    if not pipeline.is_passed:
        return -1
    count_passed_requests(operation.context, 0)
    return enter(operation.context, &fault)


cdef void note_posting(
    Operation *operation, const Pipeline *pipeline, Chunk *chunk, int code,
) noexcept nogil:
    chunk.has_request = code == 0
    if code != 0:
        fail_mpi(operation, code)
    elif pipeline.is_passed:
        count_passed_requests(operation.context, 1)


cdef bint has_crossed(Operation *operation, const Pipeline *pipeline, Chunk *chunk) noexcept nogil:
    cdef Status status
    if chunk.has_request and request_is_over(operation, &chunk.request, &status):
        chunk.has_request = False
        if pipeline.is_passed:
            count_passed_requests(operation.context, -1)
    return not chunk.has_request


cdef void plan_push(Pipeline *pipeline, int64_t size, int64_t largest_chunk) noexcept nogil:
    pipeline.size = size
    if pipeline.ring != NULL:
        pipeline.chunk_size = pipeline.ring.slot_size
    elif pipeline.is_passed:
        pipeline.chunk_size = largest_chunk
    else:
        pipeline.chunk_size = min(
            largest_chunk,
            <int64_t>slot_size(POOL_DOWNLOAD),
            max(<int64_t>SMALLEST_SPLIT, (size // depth + 4095) // 4096 * 4096),
        )


cdef bint start_pushing(Operation *operation, Pipeline *pipeline) noexcept nogil:
    cdef int64_t size = min(pipeline.chunk_size, pipeline.size - pipeline.bytes_started)
    cdef Ring *ring = pipeline.ring
    cdef Chunk *chunk = NULL
    cdef int index
    if pipeline.is_passed:
        start_chunk(pipeline, pipeline.buffer + pipeline.bytes_started, size)
        return True
    if ring == NULL:
        chunk = start_in_slot(operation, pipeline, POOL_DOWNLOAD, size)
    else:
        index = take_ring_slot(ring)
        if index >= 0:
            chunk = start_chunk(
                pipeline, <char *><size_t>ring.reserve.address + index * ring.slot_size, size
            )
            chunk.ring_slot = index
        else:
            operation.activity.obstacles |= FOR_SLOT
    if chunk != NULL:
        copy_chunk(
            operation, chunk, LANE_DOWNLOAD if ring == NULL else LANE_DEVICE, chunk.address,
            pipeline.buffer + chunk.offset,
        )
    return chunk != NULL


cdef void hand_to_receiver(
    Operation *operation, const Partner *receiver, Pipeline *pipeline, Chunk *chunk,
) noexcept nogil:
    if pipeline.ring != NULL:
        tell(operation, receiver, NOTE_CHUNK, chunk.size, chunk.ring_slot * pipeline.ring.slot_size)
    else:
        # Synchronous, so that small chunks cannot pile up in a slow receiver.
        note_posting(operation, pipeline, chunk, post_send(
            SYNCHRONOUS, chunk.address, chunk.size, mpi.byte, receiver.rank,
            chunk_tag(operation.id), operation.channel.private_comm, &chunk.request,
        ))
    if not has_failed(operation):
        chunk.was_handed = True
        pipeline.bytes_handed += chunk.size


cdef bint push(Operation *operation, const Partner *receiver, Pipeline *pipeline) noexcept nogil:
    cdef int64_t before = pipeline.started + pipeline.handed + pipeline.retired
    cdef Chunk *chunk
    cdef int entered = enter_for_mpi(operation, pipeline)
    while pipeline.handed < pipeline.started:
        chunk = chunk_at(pipeline, pipeline.handed)
        if not has_passed(operation, &chunk.copied):
            break
        if not has_failed(operation):
            hand_to_receiver(operation, receiver, pipeline, chunk)
        pipeline.handed += 1
    while pipeline.retired < pipeline.handed:
        chunk = chunk_at(pipeline, pipeline.retired)
        if pipeline.ring != NULL:
            if chunk.was_handed and pipeline.taken <= pipeline.retired:
                break
            return_ring_slot(pipeline.ring, chunk.ring_slot)
        elif not has_crossed(operation, pipeline, chunk):
            break
        elif chunk.slot != NULL:
            return_slot(chunk.slot)
        pipeline.retired += 1
    while can_start(pipeline) and not has_failed(operation):
        if not start_pushing(operation, pipeline):
            break
    leave(entered)
    return pipeline.started + pipeline.handed + pipeline.retired != before


cdef bint announce_chunk(Pipeline *pipeline, int64_t ring_offset, int64_t size) noexcept nogil:
    if (
        pipeline.peer_ring == NULL
        or pipeline.started - pipeline.retired == MAX_DEPTH
        or ring_offset < 0
        or not 0 < size <= pipeline.size - pipeline.bytes_started
    ):
        return False
    start_chunk(pipeline, <char *>(<size_t>pipeline.peer_ring + <size_t>ring_offset), size)
    return True


cdef void start_from_landing(Operation *operation, Pipeline *pipeline) noexcept nogil:
    cdef int64_t size = pipeline.size - pipeline.bytes_started
    cdef Chunk *chunk = NULL
    if has_failed(operation):
        pipeline.size = pipeline.bytes_started
        return
    if size <= <int64_t>slot_size(POOL_SMALL):
        chunk = start_in_slot(operation, pipeline, POOL_SMALL, size)
    if chunk == NULL:
        size = min(size, <int64_t>slot_size(POOL_UPLOAD))
        chunk = start_in_slot(operation, pipeline, POOL_UPLOAD, size)
    if chunk != NULL:
        memcpy(chunk.address, pipeline.landed + chunk.offset, size)


cdef void start_from_mpi(
    Operation *operation, const Partner *sender, Pipeline *pipeline,
) noexcept nogil:
    # A slot is taken only for a chunk that is here. Held for one that is still to come, it
    # could be what that chunk's sender is waiting for.
    cdef Handle comm = operation.channel.private_comm
    cdef Status status
    cdef int arrived = 0
    cdef Chunk *chunk
    cdef char *target
    cdef int code = mpi.iprobe(sender.rank, chunk_tag(sender.id), comm, &arrived, &status)
    if code != 0:
        fail_mpi(operation, code)
        pipeline.size = pipeline.bytes_started
    if not arrived:
        return
    if pipeline.to_device:
        chunk = start_in_slot(operation, pipeline, POOL_UPLOAD, bytes_in(&status))
        if chunk == NULL:
            return
        target = chunk.address
    else:
        chunk = start_chunk(pipeline, NULL, bytes_in(&status))
        target = pipeline.buffer + chunk.offset
    note_posting(operation, pipeline, chunk, post_receive(
        target, chunk.size, mpi.byte, sender.rank, chunk_tag(sender.id), comm, &chunk.request
    ))


cdef bint pull(Operation *operation, const Partner *sender, Pipeline *pipeline) noexcept nogil:
    cdef int64_t before = pipeline.started + pipeline.handed + pipeline.retired
    cdef Chunk *chunk
    cdef int entered = enter_for_mpi(operation, pipeline)
    # One at a time: filling a slot takes the CPU, and the upload before it should be running.
    if pipeline.peer_ring == NULL and can_start(pipeline):
        if pipeline.landed != NULL:
            start_from_landing(operation, pipeline)
        else:
            start_from_mpi(operation, sender, pipeline)
    while pipeline.handed < pipeline.started:
        chunk = chunk_at(pipeline, pipeline.handed)
        if not has_crossed(operation, pipeline, chunk):
            break
        if chunk.address != NULL and not has_failed(operation):
            copy_chunk(
                operation, chunk, LANE_UPLOAD if pipeline.peer_ring == NULL else LANE_DEVICE,
                pipeline.buffer + chunk.offset, chunk.address,
            )
        pipeline.handed += 1
    while pipeline.retired < pipeline.handed:
        chunk = chunk_at(pipeline, pipeline.retired)
        if not has_passed(operation, &chunk.copied):
            break
        if chunk.slot != NULL:
            return_slot(chunk.slot)
        if pipeline.peer_ring != NULL:
            tell(operation, sender, NOTE_TAKEN)
        pipeline.retired += 1
    leave(entered)
    return pipeline.started + pipeline.handed + pipeline.retired != before
