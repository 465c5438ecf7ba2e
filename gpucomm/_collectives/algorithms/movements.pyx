"""The collectives that only move bytes. Segment i carries slice i of every block.

What a rank can fetch from a peer's mapped buffer, it fetches whole, in the first segment.
"""

from gpucomm._collectives.algorithms.patterns cimport direct_share, send_on_node, spread_from
from gpucomm._collectives.ordering cimport member_of, size_of_node
from gpucomm._collectives.plan cimport (
    NEEDS_SLICES, Neighbours, Range, block_sent, is_all_mapped, is_mapped,
)
from gpucomm._collectives.schedule.segment cimport (
    DELIVER, FORWARD, Piece, Step, add_copy, add_fan_out, add_receive, add_send, block_of,
    mapped_input, mapped_outputs, part_of, parts_in, readable, snapshot, whole_of, writable,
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
    if is_all_mapped(plan):
        return 1LL << 62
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


cdef void fetch(Segment *segment, int block) noexcept nogil:
    cdef const Plan *plan = segment.plan
    cdef Piece source = mapped_input(plan, block)
    if segment.index == 0:
        add_copy(
            segment, DELIVER, part_of(block_of(plan, plan.receive, block), 0, source.size), source
        )


cdef void get_block(Segment *segment, int peer, int block) noexcept nogil:
    if is_mapped(segment.plan, peer):
        fetch(segment, block)
    else:
        add_receive(segment, DELIVER, peer, incoming(segment, block))


cdef void give_block(Segment *segment, int peer, int block) noexcept nogil:
    if not is_mapped(segment.plan, peer):
        add_send(segment, DELIVER, peer, outgoing(segment, block))


cdef int head_of(const Segment *segment, int position) noexcept nogil:
    """The rank that takes a slice of a broadcast for a node, each in its turn. Positions count from
    the root's node."""
    cdef const Plan *plan = segment.plan
    cdef int node = (plan.nodes.node_of[plan.root] + position) % plan.nodes.count
    if position == 0:
        return plan.root
    return member_of(plan.nodes, node, segment.index % size_of_node(plan.nodes, node))


cdef void pass_on_share(Segment *segment) noexcept nogil:
    """On the root's node, so that a broadcast leaves the root's GPU only once."""
    cdef const Plan *plan = segment.plan
    cdef int node = plan.nodes.node_of[plan.root], place = 0, index
    for index in range(size_of_node(plan.nodes, node)):
        place += plan.root != member_of(plan.nodes, node, index) < plan.comm.rank
    cdef Piece target = whole_of(plan, plan.receive)
    cdef Range share = direct_share(target.size, place, size_of_node(plan.nodes, node) - 1)
    add_fan_out(
        segment, DELIVER, part_of(target, share.start, share.size),
        mapped_outputs(plan, 0, share.start),
        part_of(mapped_input(plan, 0), share.start, share.size),
    )


cdef void broadcast(Segment *segment) noexcept nogil:
    """Down a binary tree of the nodes, and directly on each."""
    cdef const Plan *plan = segment.plan
    cdef const Nodes *nodes = plan.nodes
    cdef int rank = plan.comm.rank, child
    cdef int position = (nodes.node_of[rank] - nodes.node_of[plan.root] + nodes.count) % nodes.count
    cdef Piece piece = outgoing(segment, 0) if rank == plan.root else incoming(segment, 0)
    if rank != head_of(segment, position):
        if plan.mapped == NULL:
            add_receive(segment, DELIVER, head_of(segment, position), piece)
        elif position == 0 and segment.index == 0:
            pass_on_share(segment)
        return
    if rank != plan.root:
        add_receive(segment, DELIVER, head_of(segment, (position - 1) // 2), piece)
    for child in range(2 * position + 1, min(2 * position + 3, nodes.count)):
        add_send(segment, FORWARD, head_of(segment, child), piece)
    if rank != plan.root or plan.mapped == NULL:
        send_on_node(
            segment, FORWARD, piece, mapped_outputs(plan, 0, segment.index * slice_size(plan))
        )


cdef void gather(Segment *segment) noexcept nogil:
    cdef const Plan *plan = segment.plan
    cdef int rank = plan.comm.rank, peer
    if rank != plan.root:
        give_block(segment, plan.root, 0)
        return
    for peer in range(plan.comm.size):
        if peer != rank:
            get_block(segment, peer, peer)
        elif not plan.is_in_place:
            add_copy(segment, DELIVER, incoming(segment, rank), outgoing(segment, 0))


cdef void scatter(Segment *segment) noexcept nogil:
    cdef const Plan *plan = segment.plan
    cdef int rank = plan.comm.rank, peer
    if rank != plan.root:
        get_block(segment, plan.root, 0)
        return
    for peer in range(plan.comm.size):
        if peer != rank:
            give_block(segment, peer, peer)
        elif plan.receive != NULL:
            add_copy(segment, DELIVER, incoming(segment, 0), outgoing(segment, rank))


cdef void allgather(Segment *segment) noexcept nogil:
    cdef const Plan *plan = segment.plan
    cdef int rank = plan.comm.rank, rotation, owner
    cdef Piece mine = outgoing(segment, rank if plan.is_in_place else 0)
    if is_all_mapped(plan):
        for rotation in range(1, plan.comm.size):
            fetch(segment, (rank + rotation) % plan.comm.size)
    else:
        for rotation in range(plan.comm.size):
            owner = plan.nodes.members[rotation]
            spread_from(
                segment, owner, rotation, mine, mine if owner == rank else incoming(segment, owner),
                mapped_outputs(plan, owner, segment.index * slice_size(plan)),
            )
    if not plan.is_in_place:
        add_copy(segment, DELIVER, incoming(segment, rank), mine)


cdef void alltoall(Segment *segment) noexcept nogil:
    cdef const Plan *plan = segment.plan
    cdef int rank = plan.comm.rank, size = plan.comm.size, distance, peer
    # Each rank starts with another peer, so that none is everybody's first.
    for distance in range(1, size):
        peer = (rank - distance + size) % size
        get_block(segment, peer, peer)
        peer = (rank + distance) % size
        if plan.is_in_place:
            add_send(segment, DELIVER, peer, snapshot(segment, slice_of(segment, plan.send, peer)))
        else:
            give_block(segment, peer, peer)
    if not plan.is_in_place:
        add_copy(segment, DELIVER, incoming(segment, rank), outgoing(segment, rank))


cdef void add_edge(
    Segment *segment, bint is_sending, int peer, int index, Piece piece,
) noexcept nogil:
    cdef const Plan *plan = segment.plan
    cdef Block *block = &(plan.send if is_sending else plan.receive).blocks[index]
    cdef int earlier_steps = segment.step_count, member
    if is_sending:
        add_send(segment, DELIVER, peer, piece)
    else:
        add_receive(segment, DELIVER, peer, piece)
    if segment.step_count == earlier_steps:
        return
    cdef Step *step = &segment.steps[earlier_steps]
    if segment.index == 0 and travels_whole(plan, block):
        step.whole_block = block
    for member in range(plan.way_count):
        if plan.ways[member].rank == peer:
            step.way = &plan.ways[member].outgoing if is_sending else &plan.ways[member].incoming


cdef void exchange_with_neighbours(Segment *segment) noexcept nogil:
    cdef const Neighbours *neighbours = &segment.plan.neighbours
    cdef bint sends_one_block = segment.plan.kind in (NEIGHBOR_ALLGATHER, NEIGHBOR_ALLGATHERV)
    cdef Piece piece
    cdef int turn, block, stored
    for block in range(neighbours.source_count):
        if neighbours.sources[block] != mpi.proc_null:
            add_edge(segment, False, neighbours.sources[block], block, incoming(segment, block))
    if sends_one_block:
        piece = outgoing(segment, 0)
    for turn in range(neighbours.destination_count):
        block = block_sent(neighbours, turn)
        if neighbours.destinations[block] != mpi.proc_null:
            if not sends_one_block:
                piece = outgoing(segment, block)
            stored = 0 if sends_one_block else block
            add_edge(segment, True, neighbours.destinations[block], stored, piece)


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
