"""The words in which the algorithms are written: pieces, steps and rounds."""

from libc.stdint cimport uintptr_t
from libc.stdlib cimport realloc
from libc.string cimport memset

from gpucomm._collectives.plan cimport HOST, RECEIVE_DEVICE, SEND_DEVICE, Mapped, Range
from gpucomm._driver.context cimport Context
from gpucomm._driver.pointer cimport is_on_device
from gpucomm._message.blocks cimport FORM_EQUAL


cdef void begin_segment(Segment *segment, int64_t index) noexcept nogil:
    segment.index, segment.step_count = index, 0
    memset(segment.scratch_used, 0, sizeof(segment.scratch_used))
    memset(segment.last_sends, 0, sizeof(segment.last_sends))


cdef Step *add_step(Segment *segment, StepKind kind, Round round, int64_t size) noexcept nogil:
    """NULL if there is nothing to add."""
    cdef Step *step
    if size == 0 or segment.is_measuring or segment.is_out_of_memory:
        return NULL
    if segment.step_count == segment.capacity:
        step = <Step *>realloc(segment.steps, (2 * segment.capacity + 4) * sizeof(Step))
        if step == NULL:
            segment.is_out_of_memory = True
            return NULL
        segment.steps, segment.capacity = step, 2 * segment.capacity + 4
    step = &segment.steps[segment.step_count]
    segment.step_count += 1
    memset(step, 0, sizeof(Step))
    step.kind, step.round, step.earlier_send = kind, round, -1
    return step


cdef void add_send(Segment *segment, Round round, int peer, Piece source) noexcept nogil:
    cdef Step *step = add_step(segment, SEND, round, source.size)
    cdef int *last = &segment.last_sends[<int>round][peer % PEER_BUCKETS]
    if step == NULL:
        return
    step.peer, step.source = peer, source
    step.earlier_send = step.earlier_in_bucket = last[0] - 1
    while step.earlier_send >= 0 and segment.steps[step.earlier_send].peer != peer:
        step.earlier_send = segment.steps[step.earlier_send].earlier_in_bucket
    last[0] = segment.step_count


cdef void add_receive(Segment *segment, Round round, int peer, Piece target) noexcept nogil:
    cdef Step *step = add_step(segment, RECEIVE, round, target.size)
    if step != NULL:
        step.peer, step.target = peer, target


cdef bint crosses_gpus(const Plan *plan, Place first, Place second) noexcept nogil:
    if first == HOST or second == HOST:
        return False
    cdef const Context *one = plan.workspaces[<int>first].context
    cdef const Context *other = plan.workspaces[<int>second].context
    return one != NULL and other != NULL and one.gpu != other.gpu  # a failed rank may have none


cdef void add_copy(Segment *segment, Round round, Piece target, Piece source) noexcept nogil:
    cdef Step *step
    cdef bint is_fetch = segment.plan.mapped != NULL and source.size == target.size
    if is_same_piece(target, source):
        return
    if source.size == target.size and crosses_gpus(segment.plan, target.place, source.place):
        # As a message, so that the path is checked, and avoided if it is faulty.
        add_receive(segment, round, segment.plan.comm.rank, target)
        add_send(segment, round, segment.plan.comm.rank, source)
        return
    step = add_step(segment, FETCH if is_fetch else COPY, round, max(source.size, target.size))
    if step != NULL:
        step.target, step.source = target, source


cdef void add_combine(
    Segment *segment, Round round, Piece target, Sources operands, int64_t items,
    const Targets *others=NULL,
) noexcept nogil:
    cdef Step *step = add_step(segment, REDUCTION, round, items)
    if step != NULL:
        step.target, step.operands, step.items = target, operands, items
        if others != NULL:
            step.others = others[0]


cdef void add_fan_out(
    Segment *segment, Round round, Piece target, Targets others, Piece source,
) noexcept nogil:
    cdef Step *step = add_step(
        segment, FAN_OUT, round, source.size if target.size or others.count else 0
    )
    if step != NULL:
        step.target, step.others, step.items = target, others, source.size
        step.operands = Sources(<size_t>source.address, 0, 1, -1, 0, False, False, NULL)


cdef Piece take_scratch(Segment *segment, Place place, int64_t size) noexcept nogil:
    cdef uintptr_t address = <uintptr_t>segment.scratch[<int>place]
    address += segment.scratch_used[<int>place]
    segment.scratch_used[<int>place] += padded(size)
    cdef const Memory *memory = NULL
    if place != HOST:
        memory = &segment.plan.workspaces[<int>place].memory
    return Piece(place, <char *>address, size, memory, NULL, 0)


cdef Piece snapshot(Segment *segment, Piece piece) noexcept nogil:
    cdef Piece packed = take_scratch(segment, piece.place, piece.size)
    add_copy(segment, PACK, packed, piece)
    return packed


cdef Piece readable(Segment *segment, Piece piece) noexcept nogil:
    return piece if piece.layout == NULL else snapshot(segment, piece)


cdef Piece writable(Segment *segment, Piece piece) noexcept nogil:
    if piece.layout == NULL:
        return piece
    cdef Piece packed = take_scratch(segment, piece.place, piece.size)
    add_copy(segment, UNPACK, piece, packed)
    return packed


cdef Piece piece_of(const Plan *plan, const Side *side, const Block *block) noexcept nogil:
    cdef Piece piece = Piece(HOST, block.address, block.size, NULL, block.layout, block.offset)
    if is_on_device(&block.memory):
        piece.place = (
            RECEIVE_DEVICE if side in (plan.receive, plan.stand_ins.given[1]) else SEND_DEVICE
        )
        piece.memory = &block.memory
    return piece


cdef Piece whole_of(const Plan *plan, const Side *side) noexcept nogil:
    if side == NULL:
        return Piece(HOST, NULL, 0, NULL, NULL, 0)
    return piece_of(plan, side, side.blocks)


cdef Piece block_of(const Plan *plan, const Side *side, int index) noexcept nogil:
    if side == NULL:
        return whole_of(plan, side)
    if side.form == FORM_EQUAL:
        return part_of(whole_of(plan, side), index * side.block_size, side.block_size)
    return piece_of(plan, side, &side.blocks[index])


cdef Piece mapped_input(const Plan *plan, int block) noexcept nogil:
    cdef Range source = plan.mapped.incoming[block]
    return Piece(plan.mapped.place, <char *><uintptr_t>source.start, source.size, NULL, NULL, 0)


cdef Targets mapped_outputs(const Plan *plan, int block, int64_t offset) noexcept nogil:
    cdef const Mapped *mapped = plan.mapped
    if mapped == NULL:
        return Targets(NULL, 0, 0)
    return Targets(mapped.outputs + block * mapped.output_count, mapped.output_count, offset)


cdef Piece part_of(Piece piece, int64_t start, int64_t size) noexcept nogil:
    start = min(start, piece.size)
    piece.size = min(size, piece.size - start)
    if piece.layout != NULL:
        piece.offset += start
    else:
        piece.address = <char *>(<uintptr_t>piece.address + start)
    return piece


cdef bint is_same_place(const Plan *plan, Place first, Place second) noexcept nogil:
    if first == HOST or second == HOST:
        return first == second
    return plan.workspaces[<int>first].context == plan.workspaces[<int>second].context
