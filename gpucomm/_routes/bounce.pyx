"""The bounce route, for memory that cannot be exported. The sender copies chunks into a ring
that it can export, one for each context, and the receiver copies them out.
"""

from libc.stdint cimport int64_t

from gpucomm._base.threads cimport atomic_load, atomic_store, pthread_atfork
from gpucomm._driver.context cimport BOUNCE_RING, DEVICE_STREAM, Context
from gpucomm._driver.pointer cimport Memory, query_memory
from gpucomm._driver.table cimport GC_OUT_OF_MEMORY, Fault
from gpucomm._memory.api cimport (
    ContextBuffer, ContextBuffers, IpcHandle, MappingRequest, acquire_context_buffer, add_importer,
    export_memory, forget_context_buffers, release_context_buffer, release_requested_mapping,
    trim_context_buffers,
)
from gpucomm._progress.api cimport (
    CONTROL_CHUNK, CONTROL_CREDIT, FINISHED, FOR_SLOT, WAITING, Control, RemoteKey, has_failed,
    is_complete, send_control,
)
from gpucomm._routes.pipeline cimport (
    LARGEST_CHUNK, MAX_DEPTH, Chunk, Pipeline, Stages, bytes_left, clear_to_send, copy_chunk,
    is_empty, pull, push, start_chunk,
)
from gpucomm._routes.route cimport Refusal, Route, Transfer, peer_process
from gpucomm._routes.table cimport map_remote_key, refuse_after, route_named

from gpucomm._base import resources, settings

cdef enum:
    RING_SLOTS = 4  # no more than MAX_DEPTH, so a receiver has room for every chunk announced


cdef struct Ring:
    ContextBuffer buffer
    IpcHandle ipc_handle
    unsigned slots_out  # one bit each; under the progress lock


cdef struct State:
    Pipeline pipeline
    Ring *ring  # the sender's
    int64_t credits
    MappingRequest mapped  # the receiver's


cdef ContextBuffers rings
cdef int64_t ring_slot_size = settings.BOUNCE_SIZE // RING_SLOTS // 256 * 256
cdef int64_t lacked_memory = 0  # atomic


cdef inline State *state_of(Transfer *transfer) noexcept nogil:
    return <State *>transfer.state


cdef int export_ring(ContextBuffer *buffer, Fault *fault) noexcept nogil:
    cdef Memory memory
    if (
        query_memory(buffer.address, &memory, fault) == 0
        and export_memory(&memory, &(<Ring *>buffer).ipc_handle, fault) == 0
    ):
        return 0
    if fault.code != GC_OUT_OF_MEMORY:
        buffer.refusal = fault[0]
    return -1


cdef int offer(Transfer *transfer, RemoteKey *key, Refusal *refusal) noexcept nogil:
    cdef ContextBuffer *buffer = NULL
    cdef Fault fault
    cdef int result = acquire_context_buffer(&rings, transfer.operation.context, &buffer, &fault)
    if result <= 0:
        return WAITING if result == 0 else refuse_after(transfer, refusal, &fault)
    state_of(transfer).ring = <Ring *>buffer
    key.ipc_handle = (<Ring *>buffer).ipc_handle
    return FINISHED


cdef bint stand_by(Context *context) noexcept nogil:
    """A stale mapping turns a later message to this route, which must not then wait for the
    device. So the ring is allocated ahead of need, if there is room."""
    cdef ContextBuffer *buffer = NULL
    cdef Fault fault
    if atomic_load(&lacked_memory):
        return True
    cdef int result = acquire_context_buffer(&rings, context, &buffer, &fault)
    if result == 1:
        release_context_buffer(buffer)
    elif result < 0 and fault.code == GC_OUT_OF_MEMORY:
        atomic_store(&lacked_memory, 1)
    return result != 0


cdef inline int64_t offset_in_ring(const Ring *ring, const Chunk *chunk) noexcept nogil:
    return <size_t>chunk.address - ring.buffer.address


cdef bint copy_into_ring(Transfer *transfer, Pipeline *pipeline) noexcept nogil:
    cdef Ring *ring = state_of(transfer).ring
    cdef int index = 0
    while index < RING_SLOTS and ring.slots_out & (1u << index):
        index += 1
    if index == RING_SLOTS:
        transfer.operation.activity.obstacles |= FOR_SLOT
        return False
    ring.slots_out |= 1u << index
    cdef Chunk *chunk = start_chunk(
        pipeline, <char *><size_t>ring.buffer.address + index * ring_slot_size,
        min(ring_slot_size, bytes_left(transfer, pipeline)),
    )
    copy_chunk(transfer, chunk, DEVICE_STREAM, chunk.address, transfer.address + chunk.offset)
    return True


cdef bint announce_chunk(Transfer *transfer, Chunk *chunk) noexcept nogil:
    if not is_complete(transfer.operation, &chunk.copied):
        return False
    if not has_failed(transfer.operation):
        send_control(
            transfer.operation, &transfer.peer, CONTROL_CHUNK, chunk.size,
            offset_in_ring(state_of(transfer).ring, chunk),
        )
        chunk.was_sent = True
        transfer.bytes_sent += chunk.size
    return True


cdef bint await_credit(Transfer *transfer, Chunk *chunk) noexcept nogil:
    cdef State *state = state_of(transfer)
    if chunk.was_sent and state.credits <= state.pipeline.retired:
        return False
    state.ring.slots_out &= ~(1u << offset_in_ring(state.ring, chunk) // ring_slot_size)
    return True


cdef bint copy_out_of_ring(Transfer *transfer, Chunk *chunk) noexcept nogil:
    copy_chunk(transfer, chunk, DEVICE_STREAM, transfer.address + chunk.offset, chunk.address)
    return True


cdef bint give_credit(Transfer *transfer, Chunk *chunk) noexcept nogil:
    if not is_complete(transfer.operation, &chunk.copied):
        return False
    send_control(transfer.operation, &transfer.peer, CONTROL_CREDIT)
    return True


cdef Stages sending = Stages(MAX_DEPTH, copy_into_ring, announce_chunk, await_credit)
cdef Stages receiving = Stages(MAX_DEPTH, NULL, copy_out_of_ring, give_credit)


cdef bint send(Transfer *transfer) noexcept nogil:
    return push(transfer, &state_of(transfer).pipeline, &sending)


cdef int accept(Transfer *transfer, Refusal *refusal) noexcept nogil:
    return map_remote_key(transfer, &state_of(transfer).mapped, refusal)


cdef int receive(Transfer *transfer, Refusal *_refusal) noexcept nogil:
    if transfer.is_cleared:
        return pull(transfer, &state_of(transfer).pipeline, &receiving, DEVICE_STREAM)
    return clear_to_send(transfer, LARGEST_CHUNK)


cdef bint on_control(Transfer *transfer, const Control *control) noexcept nogil:
    cdef State *state = state_of(transfer)
    cdef Pipeline *pipeline = &state.pipeline
    if transfer.is_sending:
        state.credits += control.kind == CONTROL_CREDIT
    elif control.kind == CONTROL_CHUNK:
        if (
            not transfer.is_cleared or transfer.is_queued or control.extra < 0
            or pipeline.started - pipeline.retired == MAX_DEPTH
            or not 0 < control.number <= bytes_left(transfer, pipeline)
        ):
            return False
        start_chunk(
            pipeline, <char *><size_t>(state.mapped.mapping.base + control.extra), control.number
        )
    return True


cdef bint release(Transfer *transfer) noexcept nogil:
    cdef State *state = state_of(transfer)
    if not is_empty(&state.pipeline):
        return False
    if state.ring != NULL:
        if transfer.is_acknowledged:
            add_importer(peer_process(transfer), &state.ring.ipc_handle, state.ring.buffer.context)
        release_context_buffer(&state.ring.buffer)
    release_requested_mapping(&state.mapped)
    return True


def _trim() -> None:
    atomic_store(&lacked_memory, 0)
    with nogil:
        trim_context_buffers(&rings)


def _report() -> dict[str, int]:
    return {"bytes": atomic_load(&rings.held_bytes), "growths": atomic_load(&rings.growths)}


def _reset() -> None:
    atomic_store(&rings.growths, 0)


cdef void after_fork_in_child() noexcept nogil:
    forget_context_buffers(&rings)


rings.slot, rings.record_size = BOUNCE_RING, sizeof(Ring)
rings.size, rings.prepare = settings.BOUNCE_SIZE, export_ring
pthread_atfork(NULL, NULL, after_fork_in_child)
resources.register("bounce", report=_report, reset=_reset, trim=_trim)

cdef Route *route = route_named("bounce")
route.state_size = sizeof(State)
route.offer, route.stand_by, route.send = offer, stand_by, send
route.accept, route.receive, route.on_control, route.release = accept, receive, on_control, release
