"""The collectives that only move bytes. Segment i carries slice i of every block."""

from gpucomm._collectives.algorithms.patterns cimport send_on_node, spread_from
from gpucomm._collectives.ordering cimport member_of
from gpucomm._collectives.plan cimport NEEDS_SLICES, Neighbours
from gpucomm._collectives.schedule.segment cimport (
    DELIVER, FORWARD, Piece, add_copy, add_receive, add_send, block_of, part_of, parts_in, readable,
    snapshot, writable,
)
from gpucomm._message.blocks cimport FORM_EQUAL, Side
from gpucomm._mpi.collectives cimport (
    ALLGATHER, ALLGATHERV, ALLTOALL, ALLTOALLV, ALLTOALLW, BCAST, GATHER, GATHERV,
    NEIGHBOR_ALLGATHER, NEIGHBOR_ALLGATHERV, SCATTER, SCATTERV,
)
from gpucomm._mpi.table cimport mpi
from gpucomm._progress.api cimport Nodes

from gpucomm._base import settings

cdef enum:
    LARGEST_SLICE = 1 << 30  # an MPI before version 4 counts in ints
    SMALLEST_SHARE = 32  # of the segment size, so that many ranks do not make slices tiny
    PIPELINED_SHARE = 8

cdef int64_t segment_size = settings.SEGMENT_SIZE


cdef int64_t slice_size(const Plan *plan) noexcept nogil:
    cdef int64_t share = 1
    cdef bint is_relayed = plan.kind in (BCAST, ALLGATHER, ALLGATHERV) and plan.nodes.count > 1
    if not is_relayed and not plan.flags & NEEDS_SLICES:
        return LARGEST_SLICE
    if plan.kind != BCAST and plan.kind < NEIGHBOR_ALLGATHER:
        share = min(plan.comm.size, <int>SMALLEST_SHARE)
    if is_relayed:
        share = max(share, <int64_t>PIPELINED_SHARE)
    return segment_size // share // 16 * 16


cdef bint travels_whole(const Plan *plan, const Block *block) noexcept nogil:
    return plan.kind >= NEIGHBOR_ALLGATHER and block.size <= slice_size(plan) and not block.layout


cdef int64_t largest_block(const Side *side) noexcept nogil:
    cdef int64_t size = 0
    cdef int index
    if side == NULL:
        return 0
    if side.form == FORM_EQUAL:
        return side.block_size
    for index in range(side.block_count):
        size = max(size, side.blocks[index].size)
    return size


cdef int64_t count_movement_segments(const Plan *plan) noexcept nogil:
    return parts_in(max(largest_block(plan.send), largest_block(plan.receive)), slice_size(plan))


cdef Piece slice_of(Segment *segment, const Side *side, int block) noexcept nogil:
    cdef int64_t size = slice_size(segment.plan)
    return part_of(block_of(segment.plan, side, block), segment.index * size, size)


cdef inline Piece outgoing(Segment *segment, int block) noexcept nogil:
    return readable(segment, slice_of(segment, segment.plan.send, block))


cdef inline Piece incoming(Segment *segment, int block) noexcept nogil:
    return writable(segment, slice_of(segment, segment.plan.receive, block))


cdef int head_of(const Plan *plan, int position) noexcept nogil:
    """The rank that takes a broadcast for a node. Positions count from the root's node."""
    cdef int node = (plan.nodes.node_of[plan.root] + position) % plan.nodes.count
    return plan.root if position == 0 else member_of(plan.nodes, node, 0)


cdef void broadcast(Segment *segment) noexcept nogil:
    """Down a binary tree of the nodes, and directly on each."""
    cdef const Plan *plan = segment.plan
    cdef const Nodes *nodes = plan.nodes
    cdef int rank = plan.comm.rank, child
    cdef int position = (nodes.node_of[rank] - nodes.node_of[plan.root] + nodes.count) % nodes.count
    cdef Piece piece = outgoing(segment, 0) if rank == plan.root else incoming(segment, 0)
    if rank != head_of(plan, position):
        add_receive(segment, DELIVER, head_of(plan, position), piece)
        return
    if rank != plan.root:
        add_receive(segment, DELIVER, head_of(plan, (position - 1) // 2), piece)
    for child in range(2 * position + 1, min(2 * position + 3, nodes.count)):
        add_send(segment, FORWARD, head_of(plan, child), piece)
    send_on_node(segment, FORWARD, piece)


cdef void gather(Segment *segment) noexcept nogil:
    cdef const Plan *plan = segment.plan
    cdef int rank = plan.comm.rank, peer
    if rank != plan.root:
        add_send(segment, DELIVER, plan.root, outgoing(segment, 0))
        return
    for peer in range(plan.comm.size):
        if peer != rank:
            add_receive(segment, DELIVER, peer, incoming(segment, peer))
        elif not plan.is_in_place:
            add_copy(segment, DELIVER, incoming(segment, rank), outgoing(segment, 0))


cdef void scatter(Segment *segment) noexcept nogil:
    cdef const Plan *plan = segment.plan
    cdef int rank = plan.comm.rank, peer
    if rank != plan.root:
        add_receive(segment, DELIVER, plan.root, incoming(segment, 0))
        return
    for peer in range(plan.comm.size):
        if peer != rank:
            add_send(segment, DELIVER, peer, outgoing(segment, peer))
        elif plan.receive != NULL:
            add_copy(segment, DELIVER, incoming(segment, 0), outgoing(segment, rank))


cdef void allgather(Segment *segment) noexcept nogil:
    cdef const Plan *plan = segment.plan
    cdef int rank = plan.comm.rank, rotation, owner
    cdef Piece mine = outgoing(segment, rank if plan.is_in_place else 0)
    if not plan.is_in_place:
        add_copy(segment, DELIVER, incoming(segment, rank), mine)
    for rotation in range(plan.comm.size):
        owner = plan.nodes.members[rotation]
        spread_from(
            segment, owner, rotation, mine, mine if owner == rank else incoming(segment, owner)
        )


cdef void alltoall(Segment *segment) noexcept nogil:
    cdef const Plan *plan = segment.plan
    cdef int rank = plan.comm.rank, size = plan.comm.size, distance, peer
    # Each rank starts with another peer, so that none is everybody's first.
    for distance in range(1, size):
        peer = (rank - distance + size) % size
        add_receive(segment, DELIVER, peer, incoming(segment, peer))
        peer = (rank + distance) % size
        if plan.is_in_place:
            add_send(segment, DELIVER, peer, snapshot(segment, slice_of(segment, plan.send, peer)))
        else:
            add_send(segment, DELIVER, peer, outgoing(segment, peer))
    if not plan.is_in_place:
        add_copy(segment, DELIVER, incoming(segment, rank), outgoing(segment, rank))


cdef void mark_if_whole(Segment *segment, const Side *side, int index) noexcept nogil:
    """For the step that has just been added, if one was."""
    cdef const Block *block = &side.blocks[index]
    if segment.is_measuring or segment.is_out_of_memory or segment.index > 0:
        return
    if block.size and travels_whole(segment.plan, block):
        segment.steps[segment.step_count - 1].whole_block = block


cdef void exchange_with_neighbours(Segment *segment) noexcept nogil:
    cdef const Neighbours *neighbours = &segment.plan.neighbours
    cdef bint sends_one_block = segment.plan.kind in (NEIGHBOR_ALLGATHER, NEIGHBOR_ALLGATHERV)
    cdef Piece piece
    cdef int index, block
    for block in range(neighbours.source_count):
        if neighbours.sources[block] != mpi.proc_null:
            add_receive(segment, DELIVER, neighbours.sources[block], incoming(segment, block))
            mark_if_whole(segment, segment.plan.receive, block)
    if sends_one_block:
        piece = outgoing(segment, 0)
    for index in range(neighbours.destination_count):
        # On a grid what goes up arrives from below, though both neighbours are the same rank.
        block = index ^ 1 if neighbours.is_grid else index
        if neighbours.destinations[block] != mpi.proc_null:
            if not sends_one_block:
                piece = outgoing(segment, block)
            add_send(segment, DELIVER, neighbours.destinations[block], piece)
            mark_if_whole(segment, segment.plan.send, 0 if sends_one_block else block)


cdef void write_movement(Segment *segment) noexcept nogil:
    if segment.plan.kind == BCAST:
        broadcast(segment)
    elif segment.plan.kind in (GATHER, GATHERV):
        gather(segment)
    elif segment.plan.kind in (SCATTER, SCATTERV):
        scatter(segment)
    elif segment.plan.kind in (ALLGATHER, ALLGATHERV):
        allgather(segment)
    elif segment.plan.kind in (ALLTOALL, ALLTOALLV, ALLTOALLW):
        alltoall(segment)
    else:
        exchange_with_neighbours(segment)
