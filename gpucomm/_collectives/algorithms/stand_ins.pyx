"""Copies that stand in for a collective's buffers."""

from libc.stdint cimport uintptr_t
from libc.stdlib cimport calloc, free, malloc

from gpucomm._base.counters cimport ROUTE_INLINE, count_message
from gpucomm._base.threads cimport assert_held
from gpucomm._collectives.plan cimport HOST, SEND_DEVICE, Staging, is_reduction, is_staged
from gpucomm._collectives.schedule.host_steps cimport Expanded, allocate_expanded, contract, expand
from gpucomm._collectives.schedule.segment cimport (
    COLLECT, DELIVER, PACK, Piece, add_copy, block_of, is_same_piece, padded, part_of, piece_of,
    readable, whole_of, writable,
)
from gpucomm._memory.api cimport POOL_SMALL, Shortage, return_slot, slot_size, take_slot
from gpucomm._message.blocks cimport Block, Side, stored_blocks
from gpucomm._mpi.collectives cimport (
    ALLGATHER, ALLGATHERV, BCAST, EXSCAN, GATHER, GATHERV, REDUCE_SCATTER, REDUCE_SCATTER_BLOCK,
    SCATTER, SCATTERV,
)
from gpucomm._mpi.table cimport mpi, mpi_result
from gpucomm._progress.api cimport progress_lock

# Small collectives: one copy down, MPI's own call, and one copy up.

cdef inline Staging *staging_of(const Plan *plan, const Side *side) noexcept nogil:
    return <Staging *>&plan.staging[side == plan.receive]


cdef int stage(Plan *plan, Side *side, Fault *fault) noexcept nogil:
    cdef Staging *staging = staging_of(plan, side)
    cdef Piece whole = whole_of(plan, side)
    cdef Shortage why
    cdef Expanded expanded = Expanded(NULL, NULL)
    cdef int result = 0
    if whole.place != HOST and whole.size <= <int64_t>slot_size(POOL_SMALL):
        if plan.workspaces[<int>whole.place].context != NULL:
            staging.slot = take_slot(POOL_SMALL, plan.workspaces[<int>whole.place].context, &why)
    if staging.slot != NULL:
        staging.packed = staging.slot.address
    else:
        staging.packed = <char *>calloc(1, whole.size + 1)
    if staging.packed == NULL:
        return mpi_result(mpi.err_no_memory, fault)
    cdef char *address = staging.packed
    if is_reduction(plan.kind) and whole.size:
        if plan.reduction.is_half or not plan.reduction.is_packed:
            result = allocate_expanded(
                &plan.reduction, &expanded, whole.size // plan.reduction.item_size, fault
            )
            staging.allocation = expanded.allocation
            address = staging.expanded = expanded.address
    if side == plan.receive or plan.kind == BCAST:
        plan.arguments.receive.address = <uintptr_t>address
    else:
        plan.arguments.send.address = <uintptr_t>address
    return result


cdef int open_staging(Plan *plan, Fault *fault) noexcept nogil:
    cdef int result = stage(plan, plan.receive, fault) if is_staged(plan, plan.receive) else 0
    if result == 0 and not plan.is_in_place and is_staged(plan, plan.send):
        result = stage(plan, plan.send, fault)
    return result


cdef void close_staging(Plan *plan) noexcept nogil:
    cdef int index
    for index in range(2):
        if plan.staging[index].slot != NULL:
            return_slot(plan.staging[index].slot)
        else:
            free(plan.staging[index].packed)
        free(plan.staging[index].allocation)


cdef Piece input_of(const Plan *plan) noexcept nogil:
    return whole_of(plan, plan.send if is_staged(plan, plan.send) else NULL)


cdef Piece output_of(const Plan *plan) noexcept nogil:
    cdef Piece whole = whole_of(plan, plan.receive if is_staged(plan, plan.receive) else NULL)
    cdef const int64_t *starts = plan.reduction.starts
    cdef int rank = plan.comm.rank
    if plan.kind == REDUCE_SCATTER:
        return part_of(whole, 0, (starts[rank + 1] - starts[rank]) * plan.reduction.item_size)
    if plan.kind == REDUCE_SCATTER_BLOCK:
        return part_of(whole, 0, plan.receive.block_size)
    return part_of(whole, 0, 0) if plan.kind == EXSCAN and rank == 0 else whole


cdef void write_download(Segment *segment) noexcept nogil:
    cdef Piece source = input_of(segment.plan)
    cdef char *packed = staging_of(segment.plan, segment.plan.send).packed
    cdef Piece target = Piece(HOST, packed, source.size, NULL, NULL, 0)
    add_copy(segment, COLLECT, target, readable(segment, source))


cdef void write_upload(Segment *segment) noexcept nogil:
    cdef Piece target = output_of(segment.plan)
    cdef char *packed = staging_of(segment.plan, segment.plan.receive).packed
    cdef Piece source = Piece(HOST, packed, target.size, NULL, NULL, 0)
    add_copy(segment, DELIVER, writable(segment, target), source)


cdef int convert_input(Plan *plan, Fault *fault) noexcept nogil:
    assert_held(&progress_lock)
    cdef Staging *staging = staging_of(plan, plan.send)
    cdef Piece source = input_of(plan)
    if source.place != HOST:
        count_message(ROUTE_INLINE, source.size)
    if source.size == 0 or staging.allocation == NULL:
        return 0
    return expand(
        &plan.reduction, staging.expanded, staging.packed, source.size // plan.reduction.item_size,
        fault
    )


cdef int convert_output(Plan *plan, Fault *fault) noexcept nogil:
    assert_held(&progress_lock)
    cdef Staging *staging = staging_of(plan, plan.receive)
    cdef Piece target = output_of(plan)
    if target.place != HOST and target.size:
        count_message(ROUTE_INLINE, target.size)
    if target.size == 0 or staging.allocation == NULL:
        return 0
    return contract(
        &plan.reduction, staging.packed, staging.expanded, target.size // plan.reduction.item_size,
        fault
    )


# A send buffer that shares memory with the receive buffer. It gives what a separate one would.
#
# Where each shared element is its own result, as NCCL's calls have it in place, that costs nothing.
# Otherwise the schedule sends from a snapshot.

cdef struct Span:
    uintptr_t low, high


cdef inline bint is_copied(const Block *block) noexcept nogil:
    """One that only MPI can pack is its own snapshot, or is MPI's to send."""
    return block.size and not block.count


cdef Span span_of(const Side *side) noexcept nogil:
    cdef Span span = Span(<uintptr_t>-1, 0)
    cdef const Block *block
    cdef uintptr_t address
    cdef int index
    for index in range(stored_blocks(side)):
        block = &side.blocks[index]
        address = <uintptr_t>block.address
        if is_copied(block):
            span.low = min(span.low, address + (block.layout.low if block.layout else 0))
            span.high = max(
                span.high, address + (block.layout.high if block.layout else block.size)
            )
    return span


cdef bint is_in_place_in_effect(const Plan *plan) noexcept nogil:
    cdef int rank = plan.comm.rank
    cdef int64_t start = 0
    if plan.kind in (GATHER, GATHERV, ALLGATHER, ALLGATHERV):
        return is_same_piece(whole_of(plan, plan.send), block_of(plan, plan.receive, rank))
    if plan.kind in (SCATTER, SCATTERV):
        return is_same_piece(whole_of(plan, plan.receive), block_of(plan, plan.send, rank))
    if not is_reduction(plan.kind):
        return False
    if plan.kind == REDUCE_SCATTER:
        start = plan.reduction.starts[rank] * plan.reduction.item_size
    elif plan.kind == REDUCE_SCATTER_BLOCK:
        start = rank * plan.send.block_size
    cdef Piece result = whole_of(plan, plan.receive)
    return is_same_piece(part_of(whole_of(plan, plan.send), start, result.size), result)


cdef bint may_overwrite_input(const Plan *plan) noexcept nogil:
    if plan.is_in_place:
        return False
    cdef Span read = span_of(plan.send), written = span_of(plan.receive)
    return read.low < written.high and written.low < read.high and not is_in_place_in_effect(plan)


cdef int64_t snapshot_size(const Plan *plan, Place place) noexcept nogil:
    cdef int64_t size = 0
    cdef const Block *block
    cdef int index
    for index in range(stored_blocks(plan.send) if plan.needs_snapshot else 0):
        block = &plan.send.blocks[index]
        if is_copied(block) and piece_of(plan, plan.send, block).place == place:
            size += padded(block.size)
    return size


cdef int open_snapshot(Plan *plan, Fault *fault) noexcept nogil:
    plan.staging[0].allocation = malloc(snapshot_size(plan, HOST) + 1)
    return mpi_result(mpi.err_no_memory, fault) if plan.staging[0].allocation == NULL else 0


# What is left of the snapshot's room.
cdef struct Room:
    uintptr_t on_host, on_device


cdef inline Room room_of(const Plan *plan) noexcept nogil:
    return Room(<uintptr_t>plan.staging[0].allocation, plan.workspaces[<int>SEND_DEVICE].snapshot)


cdef Piece take_room(const Plan *plan, Room *room, const Block *block) noexcept nogil:
    cdef Piece piece = Piece(
        piece_of(plan, plan.send, block).place, NULL, block.size, NULL, NULL, 0
    )
    cdef uintptr_t *free_from = &room.on_host if piece.place == HOST else &room.on_device
    piece.address = <char *>free_from[0]
    free_from[0] += padded(block.size)
    if piece.place != HOST:
        piece.memory = &plan.workspaces[<int>SEND_DEVICE].memory
    return piece


cdef void write_snapshot(Segment *segment) noexcept nogil:
    cdef const Plan *plan = segment.plan
    cdef Room room = room_of(plan)
    cdef const Block *block
    cdef int index
    for index in range(stored_blocks(plan.send)):
        block = &plan.send.blocks[index]
        if is_copied(block):
            add_copy(segment, PACK, take_room(plan, &room, block), piece_of(plan, plan.send, block))


cdef void send_from_snapshot(Plan *plan) noexcept nogil:
    cdef Room room = room_of(plan)
    cdef Block *block
    cdef Piece piece
    cdef int index
    for index in range(stored_blocks(plan.send)):
        block = &plan.send.blocks[index]
        if is_copied(block):
            piece = take_room(plan, &room, block)
            block.address, block.layout, block.offset = piece.address, NULL, 0
            if piece.memory != NULL:
                block.memory = piece.memory[0]
