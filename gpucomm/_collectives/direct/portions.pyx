"""Stand-ins for the buffers that a direct collective cannot take as they are.

So that these are bounded, a long vector goes through them a portion at a time, and each portion is
a collective of its own. Only Bcast, Reduce and Allreduce are divided so.
"""

from libc.stdint cimport UINTPTR_MAX, uintptr_t
from libc.stdio cimport snprintf
from libc.stdlib cimport free
from libc.string cimport memset

from gpucomm._base.counters cimport NO_ROUTE, NOT_EXPORTABLE, VMM_FAILED, Reason, count_fallback
from gpucomm._collectives.direct.reach cimport exposes_input, written_blocks
from gpucomm._collectives.plan cimport (
    NEEDS_SLICES, ON_HOST, RECEIVE_DEVICE, SEND_DEVICE, Range, StandIns, allocate_or_abort,
    is_reduction, scatters_result,
)
from gpucomm._collectives.schedule.segment cimport (
    PACK, Piece, add_copy, block_of, padded, part_of, parts_in, piece_of,
)
from gpucomm._driver.pointer cimport MEMORY_DEVICE, MEMORY_VMM
from gpucomm._driver.table cimport result_name
from gpucomm._memory.api cimport (
    Shortage, Slot, export_range, pool_for_whole, return_slot, take_slot, why_not_exportable,
)
from gpucomm._message.blocks cimport FORM_EQUAL, Block, stored_blocks
from gpucomm._mpi.collectives cimport (
    ALLGATHER, ALLGATHERV, ALLREDUCE, ALLTOALL, ALLTOALLV, ALLTOALLW, BCAST, GATHER, GATHERV,
    REDUCE, REDUCE_SCATTER, SCATTER,
)
from gpucomm._progress.api cimport TEXT_SIZE

from gpucomm._base import settings

cdef enum:
    INPUT
    OUTPUT

cdef int64_t largest_stand_in = 4 * settings.SEGMENT_SIZE


cdef inline bint is_divisible(const Plan *plan) noexcept nogil:
    return plan.may_be_direct and plan.kind in (BCAST, REDUCE, ALLREDUCE)


cdef int64_t portion_size(const Plan *plan) noexcept nogil:
    """They are nearly equal, and whole items."""
    if not (is_divisible(plan) and plan.flags & NEEDS_SLICES and plan.size > largest_stand_in):
        return plan.size
    cdef int64_t item_size = plan.reduction.item_size if is_reduction(plan.kind) else 1
    cdef int64_t unit = 512 if 512 % item_size == 0 else item_size
    return unit * parts_in(parts_in(plan.size, parts_in(plan.size, largest_stand_in)), unit)


cdef int64_t count_portions(const Plan *plan) noexcept nogil:
    return parts_in(plan.size, portion_size(plan)) if plan.size > 0 else 1


cdef inline const Side *given_side(const Plan *plan, int end) noexcept nogil:
    if is_in_portion(plan):
        return plan.stand_ins.given[end]
    return plan.receive if end == OUTPUT else plan.send


cdef inline bint is_in_portion(const Plan *plan) noexcept nogil:
    return plan.stand_ins.given[<int>INPUT] != NULL or plan.stand_ins.given[<int>OUTPUT] != NULL


cdef inline bint is_given_in_place(const Plan *plan) noexcept nogil:
    return plan.stand_ins.is_given_in_place if is_in_portion(plan) else plan.is_in_place


cdef inline bint is_own_block(const Plan *plan, int end) noexcept nogil:
    return (
        end == INPUT and is_given_in_place(plan)
        and plan.kind in (GATHER, GATHERV, ALLGATHER, ALLGATHERV)
    )


cdef inline int count_blocks(const Plan *plan, int end) noexcept nogil:
    return 1 if is_own_block(plan, end) else stored_blocks(given_side(plan, end))


cdef Piece given_piece(const Plan *plan, int end, int index) noexcept nogil:
    """What the current portion reads or writes of one of the program's stored blocks."""
    cdef const Side *side = given_side(plan, end)
    cdef const int64_t *starts = plan.reduction.starts
    cdef int rank = plan.comm.rank
    if is_own_block(plan, end):
        return block_of(plan, side, rank)
    cdef Piece piece = piece_of(plan, side, &side.blocks[index])
    cdef Range part = Range(0, piece.size)
    if is_divisible(plan):
        part = Range(plan.portion * portion_size(plan), portion_size(plan))
    elif end == OUTPUT and plan.kind == REDUCE_SCATTER:
        part.size = (starts[rank + 1] - starts[rank]) * plan.reduction.item_size
    elif end == OUTPUT and scatters_result(plan.kind):
        part.size = side.block_size
    return part_of(piece, part.start, part.size)


cdef int64_t bytes_of(const Plan *plan, int end) noexcept nogil:
    cdef int64_t size = 0
    cdef int index
    for index in range(count_blocks(plan, end)):
        size += given_piece(plan, end, index).size
    return size


cdef inline bint has_one_side(const Plan *plan) noexcept nogil:
    """A reduction with two stand-ins runs in place in one."""
    return is_divisible(plan) and (
        is_given_in_place(plan)
        or plan.stand_ins.are_needed[<int>INPUT] and plan.stand_ins.are_needed[<int>OUTPUT]
    )


cdef int64_t room_for(const Plan *plan, int end) noexcept nogil:
    if not plan.stand_ins.are_needed[end] or end == INPUT and has_one_side(plan):
        return 0
    return bytes_of(plan, end)


cdef int64_t stand_in_size(const Plan *plan, Place place) noexcept nogil:
    return 0 if plan.readiness == ON_HOST else padded(room_for(plan, place))


cdef void drop_stand_ins(Plan *plan) noexcept nogil:
    cdef int end
    for end in range(2):
        if plan.stand_ins.slots[end] != NULL:
            return_slot(plan.stand_ins.slots[end])
    free(plan.stand_ins.substitutes)
    memset(&plan.stand_ins, 0, sizeof(StandIns))


cdef void share_context_in_place(Plan *plan) noexcept nogil:
    """With stand-ins, input and output part ways."""
    if plan.is_in_place:
        plan.workspaces[<int>SEND_DEVICE].context = plan.workspaces[<int>RECEIVE_DEVICE].context


cdef bint stand_in_on_host(Plan *plan, int64_t limit) noexcept nogil:
    cdef StandIns *stand_ins = &plan.stand_ins
    cdef const Side *side
    cdef Shortage why
    cdef int64_t size
    cdef int end
    limit = min(limit, largest_stand_in)
    # The root has the most, and the others do as it does.
    if plan.size * (plan.comm.size if plan.kind in (GATHER, SCATTER) else 1) > limit:
        return False
    for end in range(2):
        side = given_side(plan, end)
        if side != NULL and side.is_scattered or bytes_of(plan, end) > limit:
            return False
    share_context_in_place(plan)
    for end in range(2):
        stand_ins.are_needed[end] = bytes_of(plan, end) > 0
    for end in range(2):
        if (size := room_for(plan, end)) > 0:
            stand_ins.slots[end] = take_slot(
                pool_for_whole(size), plan.workspaces[end].context, &why
            )
            if stand_ins.slots[end] == NULL:
                drop_stand_ins(plan)
                return False
    plan.needs_snapshot = False
    return True


cdef const Block *first_filled(const Side *side) noexcept nogil:
    cdef int index
    for index in range(stored_blocks(side)):
        if side.blocks[index].size:
            return &side.blocks[index]
    return NULL


cdef bint is_vmm(const Side *side) noexcept nogil:
    cdef const Block *first = first_filled(side)
    return first != NULL and first.memory.kind == MEMORY_VMM


cdef int export_side(const Side *side, IpcHandle *ipc_handle, Fault *fault) noexcept nogil:
    cdef const Block *first = first_filled(side)
    cdef const Block *block
    cdef uintptr_t start = UINTPTR_MAX, end = 0
    cdef int index
    if first == NULL:
        return 1
    for index in range(stored_blocks(side)):
        if (block := &side.blocks[index]).size:
            start = min(start, <uintptr_t>block.address)
            end = max(end, <uintptr_t>block.address + block.size)
    return export_range(&first.memory, start, end - start, False, ipc_handle, fault)


cdef bint can_export_vmm(const Side *side, bint peers_map_vmm) noexcept nogil:
    cdef const Block *first = first_filled(side)
    cdef char text[TEXT_SIZE]
    cdef const char *why = "these ranks could not map VMM memory before"
    cdef Reason reason = VMM_FAILED
    cdef Fault fault = Fault(NULL, 0)
    cdef IpcHandle ipc_handle
    if peers_map_vmm:
        if export_side(side, &ipc_handle, &fault) >= 0:
            return True
        why = why_not_exportable(&first.memory, <uintptr_t>first.address)
        reason = VMM_FAILED if why == NULL else NOT_EXPORTABLE
    if why == NULL:
        snprintf(
            text, TEXT_SIZE, "direct collective, by a stand-in: %s failed with %s", fault.call,
            result_name(fault.code),
        )
    else:
        snprintf(text, TEXT_SIZE, "direct collective, by a stand-in: %s", why)
    count_fallback(reason, text, NO_ROUTE, fault.code if why == NULL else 0)
    return False


cdef bint is_reachable(const Side *side, bint by_peers, bint peers_map_vmm) noexcept nogil:
    """Peers map one allocation or span for each buffer."""
    cdef const Block *first = first_filled(side)
    cdef const Block *block
    cdef int index
    for index in range(stored_blocks(side)):
        block = &side.blocks[index]
        if block.size and (
            block.layout != NULL or by_peers and block.memory.base != first.memory.base
        ):
            return False
    if first == NULL or not by_peers or first.memory.kind == MEMORY_DEVICE:
        return True
    return first.memory.kind == MEMORY_VMM and can_export_vmm(side, peers_map_vmm)


cdef bint stand_in_on_device(Plan *plan, bint peers_map_vmm) noexcept nogil:
    cdef bint *are_needed = plan.stand_ins.are_needed
    are_needed[<int>INPUT] = not (
        plan.needs_snapshot or is_reachable(plan.send, exposes_input(plan), peers_map_vmm)
    )
    are_needed[<int>OUTPUT] = not is_reachable(
        plan.receive, written_blocks(plan, plan.comm.rank), peers_map_vmm
    )
    # In these, one rank's result would overwrite what another has yet to read.
    if plan.is_in_place:
        are_needed[<int>INPUT] |= plan.kind in (ALLTOALL, ALLTOALLV, ALLTOALLW)
        are_needed[<int>OUTPUT] |= scatters_result(plan.kind)
    if not (are_needed[<int>INPUT] or are_needed[<int>OUTPUT]):
        return True
    if plan.is_in_place and is_divisible(plan):  # one buffer, though an export may fail just once
        are_needed[<int>INPUT] = are_needed[<int>OUTPUT] = True
    if is_divisible(plan):
        plan.flags |= NEEDS_SLICES
    elif room_for(plan, INPUT) + room_for(plan, OUTPUT) > largest_stand_in:
        drop_stand_ins(plan)
        return False
    share_context_in_place(plan)
    return True


cdef void substitute(Plan *plan, int end, Side *side, Block *blocks) noexcept nogil:
    cdef const Slot *slot = plan.stand_ins.slots[end]
    cdef uintptr_t free_from = (
        plan.workspaces[end].stand_in if slot == NULL else <uintptr_t>slot.address
    )
    cdef Block *block
    cdef Piece piece
    cdef int index
    side[0] = given_side(plan, end)[0]
    side.blocks = blocks
    for index in range(count_blocks(plan, end)):
        piece, block = given_piece(plan, end, index), &blocks[index]
        memset(block, 0, sizeof(Block))
        block.size = piece.size
        if plan.stand_ins.are_needed[end]:
            block.address = <char *>free_from
            free_from += piece.size
            if slot == NULL:
                block.memory = plan.workspaces[end].memory
                block.memory.kind = MEMORY_DEVICE  # also before there is any, for measuring
        else:
            block.address, block.layout, block.offset = piece.address, piece.layout, piece.offset
            if piece.memory != NULL:
                block.memory = piece.memory[0]
    if is_own_block(plan, end) or is_divisible(plan):
        side.form, side.block_count, side.block_size = FORM_EQUAL, 1, blocks[0].size


cdef void enter_portion(Plan *plan, int64_t portion) noexcept nogil:
    cdef StandIns *stand_ins = &plan.stand_ins
    cdef int inputs = count_blocks(plan, INPUT), outputs = count_blocks(plan, OUTPUT)
    plan.portion = portion
    if not (stand_ins.are_needed[0] or stand_ins.are_needed[1] or count_portions(plan) > 1):
        return
    if stand_ins.substitutes == NULL:
        stand_ins.substitutes = <Side *>allocate_or_abort(
            plan, 2 * sizeof(Side) + (inputs + outputs) * sizeof(Block)
        )
    cdef Side *sides = stand_ins.substitutes
    stand_ins.given[<int>INPUT], stand_ins.given[<int>OUTPUT] = plan.send, plan.receive
    stand_ins.is_given_in_place = plan.is_in_place
    plan.is_in_place = has_one_side(plan)
    if plan.receive != NULL:
        substitute(plan, OUTPUT, &sides[<int>OUTPUT], <Block *>(sides + 2))
        plan.receive = &sides[<int>OUTPUT]
    if plan.is_in_place:
        plan.send = plan.receive
    elif plan.send != NULL:
        substitute(plan, INPUT, &sides[<int>INPUT], <Block *>(sides + 2) + outputs)
        plan.send = &sides[<int>INPUT]


cdef void leave_portion(Plan *plan) noexcept nogil:
    cdef StandIns *stand_ins = &plan.stand_ins
    plan.portion = 0
    if is_in_portion(plan):
        plan.send, plan.receive = stand_ins.given[<int>INPUT], stand_ins.given[<int>OUTPUT]
        plan.is_in_place = stand_ins.is_given_in_place
        stand_ins.given[<int>INPUT] = stand_ins.given[<int>OUTPUT] = NULL


cdef bint continues(Piece first, Piece second) noexcept nogil:
    if first.layout != second.layout or first.place != second.place:
        return False
    if first.layout != NULL:
        return first.address == second.address and first.offset + first.size == second.offset
    return first.address + first.size == second.address and (
        first.memory == NULL or first.memory.buffer_id == second.memory.buffer_id
    )


cdef void write_copies(Segment *segment, int end) noexcept nogil:
    """Blocks that lie end to end take one copy."""
    cdef const Plan *plan = segment.plan
    cdef const Side *side = plan.receive if end == OUTPUT else plan.send
    cdef Piece runs[2]  # the stand-in's, and the program's
    cdef Piece stand_in, given
    cdef int index
    memset(runs, 0, sizeof(runs))
    for index in range(count_blocks(plan, end)):
        stand_in = piece_of(plan, side, &side.blocks[index])
        given = part_of(given_piece(plan, end, index), 0, stand_in.size)  # a message may be short
        if given.size == 0:
            continue
        if runs[0].size and continues(runs[0], stand_in) and continues(runs[1], given):
            runs[0].size = runs[1].size = runs[0].size + given.size
            continue
        add_copy(segment, PACK, runs[end], runs[1 - end])
        runs[0], runs[1] = stand_in, given
    add_copy(segment, PACK, runs[end], runs[1 - end])


cdef void write_filling(Segment *segment) noexcept nogil:
    write_copies(segment, INPUT)


cdef void write_emptying(Segment *segment) noexcept nogil:
    write_copies(segment, OUTPUT)
