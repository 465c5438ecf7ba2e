"""Direct neighbour collectives: a rank fetches its blocks from those on its node with one kernel.

Each pair opens and closes by itself, so that no rank waits for one that is not its neighbour.
Whatever a kernel does not fetch is left to the schedule's messages.
"""

from libc.stdint cimport uintptr_t

from gpucomm._base.threads cimport monotonic_seconds
from gpucomm._collectives.direct.buffers cimport (
    check_ranges, map_buffers, mapped_range, next_block_from,
)
from gpucomm._collectives.direct.exchanges cimport has_heard, read_opening, send_outcome
from gpucomm._collectives.direct.meeting cimport (
    CLOSED, CLOSING, DECLINED, DONE, FAILED, FETCHING, MAPPING, OPEN, OPENING, OUT_OF_REACH,
    REACHED, TO_CHECK, Member, Phase, Result,
)
from gpucomm._collectives.direct.queueing cimport (
    is_after_opening, is_after_outcome, is_drained, mark_for_peers,
)
from gpucomm._collectives.plan cimport ABLE, BY_KERNEL, BY_MESSAGE, Range, Ways, stream_of_steps
from gpucomm._driver.context cimport Context, enter, leave
from gpucomm._driver.table cimport Fault, gc_stream
from gpucomm._kernels.reduce cimport GC_MAX_LISTED, Copy, queue_copies
from gpucomm._message.blocks cimport Block
from gpucomm._progress.api cimport (
    FINISHED, MOVED, WAITING, check_result, has_failed, is_complete, record_done_event,
)

# For neighbours that are yet to come. After it, those that have come get a launch without them.
cdef double SECONDS_OF_PATIENCE = 0.001


cdef struct Batch:
    Copy copies[<int>GC_MAX_LISTED]
    int count
    gc_stream stream  # NULL until something has been launched


cdef void begin_pairs(Meeting *meeting) noexcept nogil:
    cdef int index
    if meeting.own.readiness != ABLE:
        return  # its messages need not wait to hear anything
    for index in range(meeting.count):
        meeting.ways[index].rank = meeting.members[index].rank
    meeting.plan.ways, meeting.plan.way_count = meeting.ways, meeting.count


cdef void close_pair(Operation *operation, Meeting *meeting, int index) noexcept nogil:
    cdef Member *member = &meeting.members[index]
    cdef Result result = DONE if member.stage == REACHED else DECLINED
    result = FAILED if has_failed(operation) else result
    meeting.ways[index].incoming = BY_MESSAGE if result == DECLINED else BY_KERNEL
    member.phase = CLOSING
    send_outcome(operation, meeting, member, result)


cdef void advance_pair(Operation *operation, Meeting *meeting, int index) noexcept nogil:
    cdef Member *member = &meeting.members[index]
    cdef Ways *ways = &meeting.ways[index]
    if member.phase == OPENING and has_heard(operation, member):
        read_opening(operation, meeting, member)
        if member.heard.readiness == meeting.own.readiness == ABLE:
            member.phase, member.is_direct, member.may_have_mapped = MAPPING, True, True
            check_ranges(operation, meeting, member)
            member.stage = REACHED if has_failed(operation) else TO_CHECK
        else:
            member.phase, ways.incoming, ways.outgoing = CLOSED, BY_MESSAGE, BY_MESSAGE
    if member.phase == MAPPING and map_buffers(meeting, member):
        if member.stage == OUT_OF_REACH or is_after_opening(operation, meeting, member):
            member.phase = OPEN
    if member.phase == OPEN and (member.stage == OUT_OF_REACH or has_failed(operation)):
        close_pair(operation, meeting, index)
    if (
        member.phase == CLOSING and has_heard(operation, member)
        and is_after_outcome(operation, meeting, member)
    ):
        member.phase = CLOSED
        ways.outgoing = BY_MESSAGE if member.heard_outcome.result == DECLINED else BY_KERNEL


cdef int launch_batch(const Meeting *meeting, Batch *batch, Fault *fault) noexcept nogil:
    cdef Context *context = <Context *>meeting.context
    cdef gc_stream stream = stream_of_steps(meeting.plan, context, fault)
    if stream == NULL or queue_copies(context, stream, batch.copies, batch.count, fault) < 0:
        return -1
    batch.stream, batch.count = stream, 0
    return 0


cdef int add_to_batch(Meeting *meeting, Member *member, Batch *batch, Fault *fault) noexcept nogil:
    cdef int read = 0, index = -1
    cdef Block *block
    cdef Range source
    while (index := next_block_from(meeting.plan, member.rank, index)) >= 0:
        block, source = &meeting.plan.receive.blocks[index], mapped_range(member, read)
        block.size = source.size  # no more leaves a stand-in
        read += 1
        if batch.count == GC_MAX_LISTED and launch_batch(meeting, batch, fault) < 0:
            return -1
        batch.copies[batch.count] = Copy(<uintptr_t>block.address, source.start, source.size)
        batch.count += source.size > 0
    return 0


cdef void fetch_from_open_pairs(Operation *operation, Meeting *meeting) noexcept nogil:
    cdef Batch batch
    cdef Fault fault
    cdef int index, entered = 0 if meeting.context == NULL else enter(meeting.context, &fault)
    cdef int result = min(entered, 0)
    batch.count, batch.stream = 0, NULL
    for index in range(meeting.count):
        if meeting.members[index].phase == OPEN:
            meeting.members[index].phase = FETCHING
            result = result or add_to_batch(meeting, &meeting.members[index], &batch, &fault)
    if result == 0 and batch.count:
        result = launch_batch(meeting, &batch, &fault)
    check_result(operation, result, &fault)
    if batch.stream != NULL and meeting.plan.wait_stream == NULL:
        result = record_done_event(meeting.context, batch.stream, &meeting.fetched, &fault)
        check_result(operation, result, &fault)
    if meeting.context != NULL:
        leave(entered)


cdef bint is_time_to_fetch(Meeting *meeting, bint all_have_come) noexcept nogil:
    if all_have_come:
        return True
    if meeting.launch_time == 0:
        meeting.launch_time = monotonic_seconds() + SECONDS_OF_PATIENCE
    return monotonic_seconds() >= meeting.launch_time


cdef bint mark_fetch(Operation *operation, Meeting *meeting, Member *member) noexcept nogil:
    return member.rank == operation.comm.rank or mark_for_peers(
        operation, meeting.plan, 1, &member.told_outcome.done_event, &member.before_closing
    )


cdef bint may_send_messages(Operation *operation, Meeting *meeting) noexcept nogil:
    cdef const Ways *ways
    cdef int index
    for index in range(meeting.count if meeting.plan.wait_stream != NULL else 0):
        ways = &meeting.ways[index]
        if BY_MESSAGE in (ways.incoming, ways.outgoing):
            return is_drained(operation, meeting.plan, &meeting.before_messages)
    return True


cdef Progress advance_pairs(Operation *operation, Meeting *meeting) noexcept nogil:
    cdef bint has_fetched = is_complete(operation, &meeting.fetched), moved = False
    cdef int[<int>CLOSED + 1] pairs_in = [0, 0, 0, 0, 0, 0, 0, 0]
    cdef Member *member
    cdef Phase before
    cdef int index
    for index in range(meeting.count):
        member, before = &meeting.members[index], meeting.members[index].phase
        if member.phase == FETCHING and has_fetched and mark_fetch(operation, meeting, member):
            close_pair(operation, meeting, index)
        advance_pair(operation, meeting, index)
        moved |= member.phase != before
        pairs_in[<int>member.phase] += 1
    if pairs_in[<int>OPEN] and has_fetched and not has_failed(operation) and is_time_to_fetch(
        meeting, pairs_in[<int>OPENING] + pairs_in[<int>MAPPING] == 0
    ):
        meeting.launch_time, moved = 0, True
        fetch_from_open_pairs(operation, meeting)
    return FINISHED if pairs_in[<int>CLOSED] == meeting.count else MOVED if moved else WAITING
