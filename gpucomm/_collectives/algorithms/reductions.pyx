"""The reductions. A segment is cut into slices, and each slice has one owner, which combines it.

So every item is computed once, in an order that depends only on the ranks and their nodes, and
all ranks get the same bits.
"""

from gpucomm._collectives.algorithms.patterns cimport (
    direct_share, mapped_operands, reduce_to, send_on_node, spread_from,
)
from gpucomm._collectives.plan cimport Range, is_all_mapped, is_mapped, scatters_result
from gpucomm._collectives.schedule.segment cimport (
    COLLECT, DELIVER, FINISH, Piece, add_combine, add_copy, add_receive, add_send, mapped_outputs,
    padded, part_of, parts_in, readable, take_scratch, whole_of, writable,
)
from gpucomm._kernels.reduce cimport Sources, Targets
from gpucomm._mpi.collectives cimport ALLREDUCE, EXSCAN, REDUCE, REDUCE_SCATTER_BLOCK

from gpucomm._base import settings

cdef int64_t LARGEST_MESSAGE = 1 << 30  # an MPI before version 4 counts in ints
cdef int64_t segment_size = settings.SEGMENT_SIZE
# Below this a message costs more than its bytes, so fewer ranks own more.
cdef int64_t smallest_slice = min(256 << 10, segment_size // 16)
cdef int SLICES_MORE_ON_HOST = 16


cdef Range share_of(const Plan *plan, Range whole, int64_t index, int64_t shares) noexcept nogil:
    """One of nearly equal shares. Their edges are aligned for the kernels, if items are small."""
    cdef int64_t item_size = plan.reduction.item_size
    cdef int64_t unit = 16 if 16 % item_size == 0 else item_size
    cdef int64_t units = parts_in(whole.size, unit), each = units // shares, rest = units % shares
    cdef int64_t start = min(unit * (index * each + min(index, rest)), whole.size)
    return Range(whole.start + start, min(unit * (each + (index < rest)), whole.size - start))


cdef Range block_range(const Plan *plan, int rank) noexcept nogil:
    cdef const int64_t *starts = plan.reduction.starts
    cdef int64_t item_size = plan.reduction.item_size
    if plan.kind == REDUCE_SCATTER_BLOCK:
        return Range(rank * plan.send.block_size, plan.send.block_size)
    return Range(starts[rank] * item_size, (starts[rank + 1] - starts[rank]) * item_size)


cdef int64_t largest_part(const Plan *plan) noexcept nogil:
    """A user's operation may depend on seeing all items at once, so only MPI's counts limit it."""
    cdef int64_t item_size = plan.reduction.item_size
    if plan.reduction.is_user_defined:
        return max(<int64_t>1, LARGEST_MESSAGE // item_size) * item_size
    return segment_size


cdef int64_t scattered_slice_size(const Plan *plan) noexcept nogil:
    cdef int64_t unit = 16 if 16 % plan.reduction.item_size == 0 else plan.reduction.item_size
    if plan.reduction.is_user_defined:
        return largest_part(plan)
    return unit * parts_in(max(segment_size // plan.comm.size, smallest_slice), unit)


cdef int64_t count_reduction_segments(const Plan *plan) noexcept nogil:
    cdef int64_t size = whole_of(plan, plan.send).size, largest = 0
    cdef int rank
    if size == 0 or is_all_mapped(plan):
        return size > 0
    if not scatters_result(plan.kind):
        return parts_in(size, largest_part(plan))
    for rank in range(plan.comm.size):
        largest = max(largest, block_range(plan, rank).size)
    return parts_in(largest, scattered_slice_size(plan))


cdef void reduce_scatter(Segment *segment) noexcept nogil:
    """Segment i has slice i of every rank's block, so in place it overwrites no later one's."""
    cdef const Plan *plan = segment.plan
    cdef int64_t size = scattered_slice_size(plan), start = segment.index * size
    cdef Piece mine, target
    cdef Range block
    cdef int rotation, owner
    for rotation in range(plan.comm.size):
        owner = plan.nodes.members[rotation]
        if plan.launched and plan.launched >> owner & 1:
            continue
        block = block_range(plan, owner)
        mine = part_of(part_of(whole_of(plan, plan.send), block.start, block.size), start, size)
        target = part_of(
            whole_of(plan, plan.receive), start, mine.size if owner == plan.comm.rank else 0
        )
        mine, target = readable(segment, mine), writable(segment, target)
        reduce_to(segment, owner, rotation, mine, target, plan.is_in_place)


cdef void scan_slice(Segment *segment, int owner, Piece mine, Piece target) noexcept nogil:
    cdef const Plan *plan = segment.plan
    cdef int rank = plan.comm.rank, lag = plan.kind == EXSCAN, peer
    cdef int count = plan.comm.size - lag
    if rank != owner:
        if rank < count:
            add_send(segment, COLLECT, owner, mine)
        add_receive(segment, DELIVER, owner, target)
        return

    cdef int64_t stride = padded(mine.size), items = mine.size // plan.reduction.item_size
    cdef Piece row = take_scratch(segment, plan.reducing_place, count * stride), prefix
    cdef Sources operands = Sources(<size_t>row.address, stride, 2, -1, 0, False, False, NULL)
    for peer in range(count):
        prefix = part_of(row, peer * stride, mine.size)
        if peer == rank:
            add_copy(segment, COLLECT, prefix, mine)
        else:
            add_receive(segment, COLLECT, peer, prefix)
        if peer + lag == rank:
            add_copy(segment, DELIVER, target, prefix)
        else:
            add_send(segment, DELIVER, peer + lag, prefix)
    # Each operand becomes its prefix. A 16-bit one starts afresh, so that it is rounded only once.
    for peer in range(1, count):
        if plan.reduction.is_half:
            operands.count = count - peer + 1
        else:
            operands.first = <size_t>row.address + (peer - 1) * stride
        prefix = row
        prefix.address = <char *>(operands.first + (operands.count - 1) * stride)
        prefix.size = mine.size
        add_combine(segment, FINISH, prefix, operands, items)


cdef void reduce_slice(
    Segment *segment, int owner, int rotation, Piece mine, Piece target, int64_t start,
) noexcept nogil:
    """`start` is its place in the vector."""
    cdef const Plan *plan = segment.plan
    cdef Piece result = reduce_to(segment, owner, rotation, mine, target, False)
    cdef Targets others = mapped_outputs(plan, 0, start)
    if plan.kind == ALLREDUCE:
        spread_from(segment, owner, rotation, result, target, others)
    elif owner != plan.root and plan.comm.rank == owner:
        if is_mapped(plan, plan.root):
            send_on_node(segment, DELIVER, result, others)
        else:
            add_send(segment, DELIVER, plan.root, result)
    elif owner != plan.root and plan.comm.rank == plan.root and not is_mapped(plan, owner):
        add_receive(segment, DELIVER, owner, target)


cdef void redo_slice(
    Segment *segment, int owner, int rotation, Piece mine, Piece target, int64_t start,
) noexcept nogil:
    """Only the shares that no kernel has done. In place, the others' operands are gone."""
    cdef const Plan *plan = segment.plan
    cdef int64_t low, high
    cdef Range share
    cdef int rank
    for rank in range(plan.comm.size):
        share = direct_share(whole_of(plan, plan.send).size, rank, plan.comm.size)
        low, high = max(share.start - start, 0), min(share.start + share.size - start, mine.size)
        if low < high and not plan.launched >> rank & 1:
            reduce_slice(
                segment, owner, rotation, part_of(mine, low, high - low),
                part_of(target, low, high - low), start + low,
            )


cdef void reduce_share(Segment *segment) noexcept nogil:
    """All that this rank does where it reaches every buffer."""
    cdef const Plan *plan = segment.plan
    cdef int rank = plan.comm.rank
    cdef Range share = block_range(plan, rank) if scatters_result(plan.kind) else direct_share(
        whole_of(plan, plan.send).size, rank, plan.comm.size
    )
    cdef Targets others = mapped_outputs(plan, 0, share.start)
    cdef int64_t start = 0 if scatters_result(plan.kind) else share.start
    add_combine(
        segment, FINISH, part_of(whole_of(plan, plan.receive), start, share.size),
        mapped_operands(plan, share.start), share.size // plan.reduction.item_size, &others,
    )


cdef void write_reduction(Segment *segment) noexcept nogil:
    cdef const Plan *plan = segment.plan
    if is_all_mapped(plan):
        reduce_share(segment)
        return
    if scatters_result(plan.kind):
        reduce_scatter(segment)
        return
    cdef Piece source = whole_of(plan, plan.send), target = whole_of(plan, plan.receive)
    cdef Range part = share_of(
        plan, Range(0, source.size), segment.index, count_reduction_segments(plan)
    )
    cdef int64_t start = part.start
    source = readable(segment, part_of(source, part.start, part.size))
    if plan.kind == EXSCAN and plan.comm.rank == 0:
        target.size = 0
    target = writable(segment, part_of(target, part.start, part.size))

    cdef int64_t ranks = plan.comm.size
    cdef int64_t smallest = smallest_slice // (SLICES_MORE_ON_HOST if plan.is_all_on_host else 1)
    cdef int slices = max(1, min(part.size // smallest, ranks)), rotation, owner
    cdef Piece mine, result
    if plan.reduction.is_user_defined:
        slices = 1
    for rotation in range(slices):
        owner = plan.nodes.members[rotation * ranks // slices]
        part = share_of(plan, Range(0, source.size), rotation, slices)
        mine = part_of(source, part.start, part.size)
        result = part_of(target, part.start, part.size)
        if plan.launched:
            redo_slice(segment, owner, rotation, mine, result, start + part.start)
        elif plan.kind in (REDUCE, ALLREDUCE):
            reduce_slice(segment, owner, rotation, mine, result, start + part.start)
        else:
            scan_slice(segment, owner, mine, result)
