"""The staged route, which reaches any rank: down to pinned memory, through MPI, and up again."""

from libc.stdint cimport int64_t

from gpucomm._driver.context cimport DOWNLOAD_STREAM, UPLOAD_STREAM
from gpucomm._driver.pointer cimport is_on_device
from gpucomm._memory.api cimport POOL_DOWNLOAD, POOL_UPLOAD, Shortage, return_slot, slot_size
from gpucomm._progress.api cimport FINISHED, RemoteKey, is_complete
from gpucomm._routes.pipeline cimport (
    LARGEST_CHUNK, Chunk, Pipeline, Stages, bytes_left, clear_to_send, copy_chunk, end_upload,
    has_crossed, is_empty, probe_chunk, pull, push, receive_chunk, send_chunk, start_chunk,
    start_in_slot, upload_chunk, usual_depth,
)
from gpucomm._routes.route cimport Refusal, Route, Transfer
from gpucomm._routes.table cimport route_named

cdef enum:
    # Below this, a chunk's fixed costs outweigh the overlap.
    SMALLEST_SPLIT = 256 * 1024


cdef int offer(Transfer *_transfer, RemoteKey *_key, Refusal *_refusal) noexcept nogil:
    return FINISHED


cdef bint start_download(Transfer *transfer, Pipeline *pipeline) noexcept nogil:
    cdef Shortage why
    cdef int64_t size = min(
        bytes_left(transfer, pipeline), transfer.largest_chunk, <int64_t>slot_size(POOL_DOWNLOAD),
        max(<int64_t>SMALLEST_SPLIT, (transfer.size // usual_depth + 4095) // 4096 * 4096),
    )
    cdef Chunk *chunk = start_in_slot(transfer, pipeline, POOL_DOWNLOAD, size, &why)
    if chunk != NULL:
        copy_chunk(transfer, chunk, DOWNLOAD_STREAM, chunk.address, transfer.address + chunk.offset)
    return chunk != NULL


cdef bint send_downloaded(Transfer *transfer, Chunk *chunk) noexcept nogil:
    if not is_complete(transfer.operation, &chunk.copied):
        return False
    send_chunk(transfer, chunk)
    return True


cdef bint end_send(Transfer *transfer, Chunk *chunk) noexcept nogil:
    if not has_crossed(transfer, chunk):
        return False
    return_slot(chunk.slot)
    return True


cdef bint start_receiving(Transfer *transfer, Pipeline *pipeline) noexcept nogil:
    # A slot is taken only for a chunk that is here. Held for one that is still to come, it
    # could be what that chunk's sender is waiting for.
    cdef int64_t size = probe_chunk(transfer, pipeline)
    cdef Chunk *chunk = NULL
    cdef Shortage why
    if size and not is_on_device(transfer.memory):
        chunk = start_chunk(pipeline, NULL, size)
        receive_chunk(transfer, chunk, transfer.address + chunk.offset)
    elif size and (chunk := start_in_slot(transfer, pipeline, POOL_UPLOAD, size, &why)) != NULL:
        receive_chunk(transfer, chunk, chunk.address)
    return chunk != NULL


cdef Stages sending = Stages(usual_depth, start_download, send_downloaded, end_send)
cdef Stages receiving = Stages(usual_depth, start_receiving, upload_chunk, end_upload)


cdef bint send(Transfer *transfer) noexcept nogil:
    return push(transfer, <Pipeline *>transfer.state, &sending)


cdef int receive(Transfer *transfer, Refusal *_refusal) noexcept nogil:
    if transfer.is_cleared:
        return pull(transfer, <Pipeline *>transfer.state, &receiving, UPLOAD_STREAM)
    return clear_to_send(
        transfer,
        <int64_t>slot_size(POOL_UPLOAD) if is_on_device(transfer.memory) else LARGEST_CHUNK,
    )


cdef bint release(Transfer *transfer) noexcept nogil:
    return is_empty(<Pipeline *>transfer.state)


cdef Route *route = route_named("staged")
route.state_size = sizeof(Pipeline)
route.offer, route.send, route.receive, route.release = offer, send, receive, release
