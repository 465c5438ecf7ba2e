"""The two patterns that keep to the nodes: many to one with a reduction, and one to many.

On a node, ranks exchange directly, so the rounds do not grow with their number. One rank of each
other node relays, so a piece crosses the network once per node.
"""

from libc.stdint cimport int64_t

from gpucomm._collectives.ordering cimport Nodes, member_of, size_of_node
from gpucomm._collectives.plan cimport Place, Plan
from gpucomm._collectives.schedule.segment cimport (
    COMBINE, CROSS, DELIVER, FINISH, FORWARD, GATHER, combine, copy, is_same_place, padded, part_of,
    receive, send, take_scratch,
)
from gpucomm._kernels.reduce cimport Sources, wide_size


cdef int relay_on(const Nodes *nodes, int node, int owner, int turn) noexcept nogil:
    if nodes.node_of[owner] == node:
        return owner
    return member_of(nodes, node, turn % size_of_node(nodes, node))


cdef Sources gather_on_node(Segment *segment, Piece mine) noexcept nogil:
    cdef const Plan *plan = segment.plan
    cdef int rank = plan.channel.rank, node = plan.nodes.node_of[rank], index
    cdef int count = size_of_node(plan.nodes, node)
    cdef int64_t stride = padded(mine.size)
    cdef Piece row = take_scratch(segment, plan.reducing_place, count * stride), operand
    cdef Sources operands = Sources(<size_t>row.address, stride, count, -1, 0, False, False)
    for index in range(count):
        operand = part_of(row, index * stride, mine.size)
        if member_of(plan.nodes, node, index) != rank:
            receive(segment, GATHER, member_of(plan.nodes, node, index), operand)
        elif is_same_place(plan, mine.place, operand.place):
            operands.own_index, operands.own = index, <size_t>mine.address
        else:
            copy(segment, GATHER, operand, mine)
    return operands


cdef Piece reduce_to(
    Segment *segment, int owner, int turn, Piece mine, Piece target, bint may_overlap,
) noexcept nogil:
    cdef const Plan *plan = segment.plan
    cdef const Nodes *nodes = plan.nodes
    cdef Place place = plan.reducing_place
    cdef int rank = plan.channel.rank, home = nodes.node_of[rank], node
    cdef int64_t items = mine.size // plan.reduction.item_size
    cdef Piece result = target, row, partial
    if rank != relay_on(nodes, home, owner, turn):
        send(segment, GATHER, relay_on(nodes, home, owner, turn), mine)
        return result

    cdef Sources operands = gather_on_node(segment, mine)
    # A node's share of a 16-bit sum travels as float32, so that the sum is rounded only once.
    cdef bint is_wide = plan.reduction.is_half and nodes.count > 1
    cdef int64_t size = wide_size(mine.size) if is_wide else mine.size, stride = padded(size)
    operands.target_is_wide = is_wide
    if rank != owner:
        partial = take_scratch(segment, place, size)
        combine(segment, COMBINE, partial, operands, items)
        send(segment, CROSS, owner, partial)
        return result

    if nodes.count > 1:
        row = take_scratch(segment, place, nodes.count * stride)
        for node in range(nodes.count):
            partial = part_of(row, node * stride, size)
            if node == home:
                combine(segment, COMBINE, partial, operands, items)
            else:
                receive(segment, CROSS, relay_on(nodes, node, owner, turn), partial)
        operands = Sources(<size_t>row.address, stride, nodes.count, -1, 0, is_wide, False)
    if target.size == 0 or may_overlap or not is_same_place(plan, target.place, place):
        result = take_scratch(segment, place, mine.size)
        if target.size:
            copy(segment, DELIVER, target, result)
    combine(segment, FINISH, result, operands, items)
    return result


cdef void send_on_node(Segment *segment, Round round, Piece piece) noexcept nogil:
    cdef const Nodes *nodes = segment.plan.nodes
    cdef int rank = segment.plan.channel.rank, node = nodes.node_of[rank], index
    for index in range(size_of_node(nodes, node)):
        if member_of(nodes, node, index) != rank:
            send(segment, round, member_of(nodes, node, index), piece)


cdef void spread_from(
    Segment *segment, int owner, int turn, Piece source, Piece target,
) noexcept nogil:
    cdef const Nodes *nodes = segment.plan.nodes
    cdef int rank = segment.plan.channel.rank, home = nodes.node_of[rank], distance
    cdef int relay = relay_on(nodes, home, owner, turn)
    if rank == owner:
        for distance in range(1, nodes.count):
            relay = relay_on(nodes, (home + distance) % nodes.count, owner, turn)
            send(segment, DELIVER, relay, source)
        send_on_node(segment, DELIVER, source)
    elif rank == relay:
        receive(segment, DELIVER, owner, target)
        send_on_node(segment, FORWARD, target)
    else:
        receive(segment, DELIVER if relay == owner else FORWARD, relay, target)
