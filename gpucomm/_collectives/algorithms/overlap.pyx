"""A send buffer that shares memory with the receive buffer. It gives what a separate one would.

Where each shared element is its own result, as NCCL's calls have it in place, that costs nothing.
Otherwise the schedule sends from a snapshot.
"""

from libc.stdint cimport uintptr_t
from libc.stdlib cimport malloc

from gpucomm._collectives.plan cimport HOST, SEND_DEVICE, is_reduction
from gpucomm._collectives.schedule.segment cimport (
    PACK, Piece, block_of, copy, is_same_piece, padded, part_of, piece_of, whole_of,
)
from gpucomm._message.blocks cimport Block, Side, stored_blocks
from gpucomm._mpi.collectives cimport (
    ALLGATHER, ALLGATHERV, GATHER, GATHERV, REDUCE_SCATTER, REDUCE_SCATTER_BLOCK, SCATTER, SCATTERV,
)
from gpucomm._mpi.table cimport mpi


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
    cdef int rank = plan.channel.rank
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


cdef int open_snapshot(Plan *plan) noexcept nogil:
    plan.staging[0].allocation = malloc(snapshot_size(plan, HOST) + 1)
    return mpi.err_no_memory if plan.staging[0].allocation == NULL else 0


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
            copy(segment, PACK, take_room(plan, &room, block), piece_of(plan, plan.send, block))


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
