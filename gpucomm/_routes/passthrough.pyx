"""The passthrough route, the only one on which a device address reaches MPI."""

from libc.stdint cimport int64_t

from gpucomm._base.counters cimport NOT_FOR_THIS_MPI
from gpucomm._driver.context cimport UPLOAD_STREAM, enter, expect_foreign_code, leave
from gpucomm._driver.pointer cimport MEMORY_DEVICE
from gpucomm._driver.table cimport Fault
from gpucomm._progress.api cimport FINISHED, Progress, RemoteKey, count_passed_requests
from gpucomm._routes.pipeline cimport (
    LARGEST_CHUNK, Chunk, Pipeline, Stages, bytes_left, clear_to_send, has_crossed, is_empty,
    probe_chunk, pull, push, receive_chunk, send_chunk, start_chunk, usual_depth,
)
from gpucomm._routes.route cimport Refusal, Route, Transfer
from gpucomm._routes.table cimport refuse, route_named

from gpucomm._base import log
from gpucomm._mpi.table import supports_cuda

cdef bint is_supported = supports_cuda()
expect_foreign_code()
if not is_supported:
    log.warning("the passthrough route is refused: this MPI does not report CUDA support")


cdef int accept(Transfer *transfer, Refusal *refusal) noexcept nogil:
    if not is_supported:
        return refuse(refusal, NOT_FOR_THIS_MPI, "this MPI does not report CUDA support")
    if transfer.memory.kind != MEMORY_DEVICE:
        # An MPI that does not know the newer kinds would read them with the CPU.
        return refuse(refusal, NOT_FOR_THIS_MPI, "MPI is given only memory from cudaMalloc")
    return FINISHED


cdef int offer(Transfer *transfer, RemoteKey *_key, Refusal *refusal) noexcept nogil:
    return accept(transfer, refusal)


cdef int enter_for_mpi(Transfer *transfer) noexcept nogil:
    """A CUDA-aware MPI expects the buffer's context. If that is lost, MPI reports it.

    The pass has entered one only if MPI had a chunk already, and that may be another transfer's.
    """
    cdef Fault fault
    count_passed_requests(transfer.operation.context, 0)
    return enter(transfer.operation.context, &fault)


cdef bint start_sending(Transfer *transfer, Pipeline *pipeline) noexcept nogil:
    cdef int64_t size = min(transfer.largest_chunk, bytes_left(transfer, pipeline))
    cdef Chunk *chunk = start_chunk(pipeline, transfer.address + pipeline.bytes_started, size)
    send_chunk(transfer, chunk)
    count_passed_requests(transfer.operation.context, chunk.has_request)
    return True


cdef bint start_receiving(Transfer *transfer, Pipeline *pipeline) noexcept nogil:
    cdef int64_t size = probe_chunk(transfer, pipeline)
    if size == 0:
        return False
    cdef Chunk *chunk = start_chunk(pipeline, NULL, size)
    receive_chunk(transfer, chunk, transfer.address + chunk.offset)
    count_passed_requests(transfer.operation.context, chunk.has_request)
    return True


cdef bint await_mpi(Transfer *transfer, Chunk *chunk) noexcept nogil:
    if chunk.has_request and has_crossed(transfer, chunk):
        count_passed_requests(transfer.operation.context, -1)
    return not chunk.has_request


cdef Stages sending = Stages(usual_depth, start_sending, await_mpi, await_mpi)
cdef Stages receiving = Stages(usual_depth, start_receiving, await_mpi, await_mpi)


cdef bint send(Transfer *transfer) noexcept nogil:
    if not (transfer.is_ready and transfer.is_cleared):
        return False
    cdef int entered = enter_for_mpi(transfer)
    cdef bint moved = push(transfer, <Pipeline *>transfer.state, &sending)
    leave(entered)
    return moved


cdef int receive(Transfer *transfer, Refusal *_refusal) noexcept nogil:
    if not transfer.is_cleared:
        return clear_to_send(transfer, LARGEST_CHUNK)
    cdef int entered = enter_for_mpi(transfer)
    cdef Progress progress = pull(transfer, <Pipeline *>transfer.state, &receiving, UPLOAD_STREAM)
    leave(entered)
    return progress


cdef bint release(Transfer *transfer) noexcept nogil:
    return is_empty(<Pipeline *>transfer.state)


cdef Route *route = route_named("passthrough")
route.state_size = sizeof(Pipeline)
route.offer, route.send, route.accept, route.receive = offer, send, accept, receive
route.release = release
