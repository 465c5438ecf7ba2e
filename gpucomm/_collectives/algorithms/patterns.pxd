# The two patterns that keep to the nodes: many to one with a reduction, and one to many.
#
# On a node, one kernel reaches every rank's buffer if the plan is mapped, and else each pair has a
# message. One rank of each other node relays, so a piece crosses the network once per node.
#
# Every rank calls these in the same order. `rotation` spreads the relaying over a node's ranks.
# There is no module behind this file.
from libc.stdint cimport int64_t

from gpucomm._collectives.ordering cimport member_of, size_of_node
from gpucomm._collectives.plan cimport Place, Plan, Range
from gpucomm._collectives.schedule.segment cimport (
    COLLECT, COMBINE, CROSS, DELIVER, FINISH, FORWARD, Piece, Round, Segment, add_combine, add_copy,
    add_fan_out, add_receive, add_send, is_same_place, padded, part_of, parts_in, take_scratch,
    whole_of,
)
from gpucomm._kernels.reduce cimport Sources, Targets, wide_size
from gpucomm._progress.api cimport Nodes


cdef enum:
    SMALLEST_DIRECT_SHARE = 2048  # so that a tiny call is one rank's launch


cdef inline int relay_on(const Nodes *nodes, int node, int owner, int rotation) noexcept nogil:
    if nodes.node_of[owner] == node:
        return owner
    return member_of(nodes, node, rotation % size_of_node(nodes, node))


cdef inline Range direct_share(int64_t size, int index, int count) noexcept nogil:
    """What one of `count` ranks' kernels does. Shares are whole rows of a warp's loads."""
    cdef int64_t each = max(parts_in(size, count * 512) * 512, <int64_t>SMALLEST_DIRECT_SHARE)
    cdef int64_t start = min(index * each, size)
    return Range(start, min(each, size - start))


cdef inline Sources mapped_operands(const Plan *plan, int64_t offset) noexcept nogil:
    cdef int count = size_of_node(plan.nodes, plan.nodes.node_of[plan.comm.rank])
    return Sources(offset, 0, count, -1, 0, False, False, &plan.mapped.inputs[0])


cdef inline Sources gather_on_node(Segment *segment, Piece mine) noexcept nogil:
    cdef const Plan *plan = segment.plan
    cdef int rank = plan.comm.rank, node = plan.nodes.node_of[rank], index
    cdef int count = size_of_node(plan.nodes, node)
    if plan.mapped != NULL:
        return mapped_operands(plan, mine.address - whole_of(plan, plan.send).address)
    cdef int64_t stride = padded(mine.size)
    cdef Piece row = take_scratch(segment, plan.reducing_place, count * stride), operand
    cdef Sources operands = Sources(<size_t>row.address, stride, count, -1, 0, False, False, NULL)
    for index in range(count):
        operand = part_of(row, index * stride, mine.size)
        if member_of(plan.nodes, node, index) != rank:
            add_receive(segment, COLLECT, member_of(plan.nodes, node, index), operand)
        elif is_same_place(plan, mine.place, operand.place):
            operands.own_index, operands.own = index, <size_t>mine.address
        else:
            add_copy(segment, COLLECT, operand, mine)
    return operands


# Combines every rank's `mine`. On the owner it returns the result, which is ready from the round
# DELIVER on: `target` itself if that can take it, or else scratch, which is copied there. An
# empty target is ignored.
cdef inline Piece reduce_to(
    Segment *segment, int owner, int rotation, Piece mine, Piece target, bint may_overlap,
) noexcept nogil:
    cdef const Plan *plan = segment.plan
    cdef const Nodes *nodes = plan.nodes
    cdef Place place = plan.reducing_place
    cdef int rank = plan.comm.rank, home = nodes.node_of[rank], node
    cdef int64_t items = mine.size // plan.reduction.item_size
    cdef Piece result = target, row, partial
    if rank != relay_on(nodes, home, owner, rotation):
        if plan.mapped == NULL:
            add_send(segment, COLLECT, relay_on(nodes, home, owner, rotation), mine)
        return result

    cdef Sources operands = gather_on_node(segment, mine)
    # A node's share of a 16-bit sum travels as float32, so that the sum is rounded only once.
    cdef bint is_wide = plan.reduction.is_half and nodes.count > 1
    cdef int64_t size = wide_size(mine.size) if is_wide else mine.size, stride = padded(size)
    operands.target_is_wide = is_wide
    if rank != owner:
        partial = take_scratch(segment, place, size)
        add_combine(segment, COMBINE, partial, operands, items)
        add_send(segment, CROSS, owner, partial)
        return result

    if nodes.count > 1:
        row = take_scratch(segment, place, nodes.count * stride)
        for node in range(nodes.count):
            partial = part_of(row, node * stride, size)
            if node == home:
                add_combine(segment, COMBINE, partial, operands, items)
            else:
                add_receive(segment, CROSS, relay_on(nodes, node, owner, rotation), partial)
        operands = Sources(<size_t>row.address, stride, nodes.count, -1, 0, is_wide, False, NULL)
    if target.size == 0 or may_overlap or not is_same_place(plan, target.place, place):
        result = take_scratch(segment, place, mine.size)
        if target.size:
            add_copy(segment, DELIVER, target, result)
    add_combine(segment, FINISH, result, operands, items)
    return result


# Sends the piece to every other rank on this rank's node: if the plan is mapped, to `others`.
cdef inline void send_on_node(
    Segment *segment, Round round, Piece piece, Targets others,
) noexcept nogil:
    cdef const Nodes *nodes = segment.plan.nodes
    cdef int rank = segment.plan.comm.rank, node = nodes.node_of[rank], index
    if segment.plan.mapped != NULL:
        add_fan_out(segment, round, part_of(piece, 0, 0), others, piece)
        return
    for index in range(size_of_node(nodes, node)):
        if member_of(nodes, node, index) != rank:
            add_send(segment, round, member_of(nodes, node, index), piece)


# Brings the owner's `source` to every other rank's `target`, in DELIVER and FORWARD.
cdef inline void spread_from(
    Segment *segment, int owner, int rotation, Piece source, Piece target, Targets others,
) noexcept nogil:
    cdef const Nodes *nodes = segment.plan.nodes
    cdef int rank = segment.plan.comm.rank, home = nodes.node_of[rank], distance
    cdef int relay = relay_on(nodes, home, owner, rotation)
    if rank == owner:
        for distance in range(1, nodes.count):
            relay = relay_on(nodes, (home + distance) % nodes.count, owner, rotation)
            add_send(segment, DELIVER, relay, source)
        send_on_node(segment, DELIVER, source, others)
    elif rank == relay:
        add_receive(segment, DELIVER, owner, target)
        send_on_node(segment, FORWARD, target, others)
    elif segment.plan.mapped == NULL:
        add_receive(segment, DELIVER if relay == owner else FORWARD, relay, target)
