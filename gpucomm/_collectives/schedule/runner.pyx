"""Runs a collective's segments, a few at a time, round by round."""

from libc.stdlib cimport calloc, free, malloc
from libc.string cimport memset

from gpucomm._base.counters cimport ROUTE_HOST
from gpucomm._base.threads cimport assert_held, atomic_add, atomic_load, atomic_store
from gpucomm._collectives.plan cimport (
    BY_MESSAGE, HOST, UNDECIDED, Place, Reduction, stream_of_steps,
)
from gpucomm._collectives.schedule.host_steps cimport copy_on_host, reduce_by_mpi
from gpucomm._collectives.schedule.segment cimport (
    COPY, DUE, FETCH, OVER, RECEIVE, REDUCTION, ROUND_COUNT, RUNNING, SEND, Piece, Step,
    begin_segment,
)
from gpucomm._driver.context cimport DOWNLOAD_STREAM, UPLOAD_STREAM, Context, enter, leave
from gpucomm._driver.table cimport Fault, cu, failed, gc_stream
from gpucomm._kernels.pack cimport queue_pack_range, queue_unpack_range
from gpucomm._kernels.reduce cimport (
    GC_BOR, GC_MAX_LISTED, GC_UINT8, Copy, queue_copies, queue_reduce, reduce_on_host,
)
from gpucomm._message.buffer cimport Buffer
from gpucomm._mpi.collectives cimport kind_name
from gpucomm._mpi.table cimport STANDARD, Status, bytes_in, mpi, post_receive, post_send
from gpucomm._p2p.api cimport Arguments, start_in_pass
from gpucomm._progress.api cimport (
    FINISHED, MOVED, RTS_SIZE, TRANSFER_FAILURE, WAITING, check_mpi, fail, fail_mpi, fail_with,
    has_failed, is_complete, progress_lock, record_done_event, record_transfer, release_operation,
    request_is_over, start_copy,
)

from gpucomm._base import resources

cdef extern from "<stdlib.h>" nogil:
    void *aligned_alloc(size_t alignment, size_t size)

cdef int64_t direct_calls = 0, segments_run = 0, rounds_run = 0


cdef WorkspaceSize measure_workspace(
    const Plan *plan, Writer write, int64_t segment_count,
) noexcept nogil:
    cdef Segment segment
    cdef WorkspaceSize needs
    cdef int64_t index
    cdef int place
    memset(&needs, 0, sizeof(WorkspaceSize))
    memset(&segment, 0, sizeof(Segment))
    segment.plan, segment.is_measuring = plan, True
    needs.tracks = min(segment_count, <int64_t>TRACKS)
    for index in range(segment_count):
        begin_segment(&segment, index)
        write(&segment)
        for place in range(<int>PLACE_COUNT):
            needs.per_track[place] = max(needs.per_track[place], segment.scratch_used[place])
    return needs


cdef Schedule *new_schedule(
    const Plan *plan, Writer write, int64_t segment_count, bint is_serial,
) noexcept nogil:
    cdef WorkspaceSize needs = measure_workspace(plan, write, segment_count)
    cdef Schedule *schedule = <Schedule *>calloc(1, sizeof(Schedule))
    cdef Track *track
    cdef size_t base
    cdef int index, place
    if schedule == NULL:
        return NULL
    if needs.per_track[<int>HOST]:
        schedule.host_scratch = <char *>aligned_alloc(
            256, needs.tracks * needs.per_track[<int>HOST]
        )
        if schedule.host_scratch == NULL:
            free(schedule)
            return NULL
    schedule.write, schedule.segment_count, schedule.is_serial = write, segment_count, is_serial
    for index in range(<int>TRACKS):
        track = &schedule.tracks[index]
        track.segment.plan, track.next_index, track.round = plan, index, ROUND_COUNT
        for place in range(<int>PLACE_COUNT):
            base = <size_t>schedule.host_scratch
            if place != HOST:
                base = plan.workspaces[place].address
            track.segment.scratch[place] = <char *>(base + index * needs.per_track[place])
    return schedule


cdef bint take_segment(Operation *operation, Schedule *schedule, Track *track) noexcept nogil:
    if track.next_index >= schedule.segment_count:
        return False
    if schedule.is_serial and track.next_index != schedule.segments_over:
        return False
    begin_segment(&track.segment, track.next_index)
    schedule.write(&track.segment)
    if track.segment.is_out_of_memory:
        fail_mpi(operation, mpi.err_no_memory)
    track.next_index += TRACKS
    track.round, track.first_open = -1, track.segment.step_count
    atomic_add(&segments_run, 1)
    return True


cdef void begin_next_round(Track *track) noexcept nogil:
    cdef Segment *segment = &track.segment
    cdef int upcoming = ROUND_COUNT, index
    for index in range(segment.step_count):
        if track.round < segment.steps[index].round < upcoming:
            upcoming, track.first_open = segment.steps[index].round, index
    track.round = upcoming
    atomic_add(&rounds_run, upcoming != ROUND_COUNT)


cdef bint advance_track(
    Operation *operation, Schedule *schedule, Track *track, int tag,
) noexcept nogil:
    cdef Segment *segment = &track.segment
    cdef Step *step
    cdef bint moved = False
    cdef int index
    if track.round == ROUND_COUNT:
        if not take_segment(operation, schedule, track):
            return False
        moved = True
    while True:
        for index in range(track.first_open, segment.step_count):
            step = &segment.steps[index]
            if step.round == track.round and step.state != OVER:
                moved |= advance_step(operation, segment, step, tag)
            if index == track.first_open and (step.round != track.round or step.state == OVER):
                track.first_open += 1
        if track.first_open < segment.step_count:
            return moved
        begin_next_round(track)
        if track.round == ROUND_COUNT:
            schedule.segments_over += 1
            return True


cdef Progress advance_schedule(Operation *operation, Schedule *schedule) noexcept nogil:
    assert_held(&progress_lock)
    cdef bint moved = False
    cdef Track *track
    cdef int index
    for index in range(<int>TRACKS):
        track = &schedule.tracks[index]
        moved |= advance_track(operation, schedule, track, track.segment.plan.tag + 2 * index)
    if schedule.segments_over < schedule.segment_count:
        return MOVED if moved else WAITING
    for index in range(<int>TRACKS):
        free(schedule.tracks[index].segment.steps)
    free(schedule.host_scratch)
    free(schedule)
    return FINISHED


cdef void count_direct_call() noexcept nogil:
    atomic_add(&direct_calls, 1)


def _report() -> dict[str, int]:
    return {
        "direct": atomic_load(&direct_calls),
        "segments": atomic_load(&segments_run),
        "rounds": atomic_load(&rounds_run),
    }


def _reset() -> None:
    atomic_store(&direct_calls, 0)
    atomic_store(&segments_run, 0)
    atomic_store(&rounds_run, 0)


resources.register("collectives", report=_report, reset=_reset, trim=lambda: None)


# Carries out one step: a point-to-point message, or work on the GPU or the host.
#
# A rank that has failed goes through the rest of its steps all the same, so that nobody waits for
# it. It discards what it receives, and sends empty messages, which fail their receivers in turn.

cdef int post_plain(Step *step, const Arguments *args) noexcept nogil:
    """For a host message that cannot meet an RTS. Returns MPI's code."""
    cdef const Buffer *buffer = &args.buffer
    if step.kind == RECEIVE:
        return post_receive(
            buffer.address, buffer.count, buffer.datatype, args.peer, args.tag, args.mpi_comm,
            &step.request,
        )
    record_transfer(NULL, "sent", "to", args.peer, ROUTE_HOST, buffer.size)
    return post_send(
        STANDARD, buffer.address, buffer.count, buffer.datatype, args.peer, args.tag, args.mpi_comm,
        &step.request,
    )


cdef void start_message(Operation *operation, Step *step, int tag) noexcept nogil:
    cdef Piece piece = step.source if step.kind == SEND else step.target
    cdef Arguments args
    step.is_void = has_failed(operation)
    if step.is_void:
        if step.kind == RECEIVE:
            step.discarded = <char *>malloc(piece.size)
        piece = Piece(HOST, step.discarded, piece.size if step.discarded else 0, NULL, NULL, 0)
    memset(&args, 0, sizeof(Arguments))
    args.comm, args.mpi_comm = operation.comm, operation.comm.private_comm
    args.peer, args.tag = step.peer, tag
    args.buffer.address, args.buffer.datatype = piece.address, mpi.byte
    args.buffer.count = args.buffer.size = piece.size
    if piece.place != HOST:
        args.buffer.memory = piece.memory[0]
    elif step.whole_block != NULL and step.whole_block.count and not step.is_void:
        args.buffer.count, args.buffer.datatype = step.whole_block.count, step.whole_block.datatype
        args.buffer.layout = step.whole_block.packing

    if piece.place == HOST and (step.kind == SEND or piece.size < RTS_SIZE):
        step.is_plain = check_mpi(operation, post_plain(step, &args)) == 0
        return
    step.message = start_in_pass(&args, step.kind == SEND)
    if step.message == NULL:
        fail_mpi(operation, mpi.err_no_memory)


cdef void take_failure(Operation *operation, const Operation *message) noexcept nogil:
    if has_failed(message) and not has_failed(operation):
        operation.failure = message.failure


cdef bint has_reached_mpi(const Step *step) noexcept nogil:
    return step.state == OVER or step.is_plain or step.message != NULL and step.message.was_sent


cdef void replace_if_unposted(Operation *operation, Step *step, int tag) noexcept nogil:
    """The peer still expects a message, or has one on its way."""
    cdef Operation *message = step.message
    if step.is_void or message == NULL:
        return
    if message.is_abandoned or (
        step.kind == SEND and atomic_load(&message.finished) and not message.was_sent
    ):
        take_failure(operation, message)
        release_operation(message)
        start_message(operation, step, tag)


cdef inline bint is_short(const Step *step, int64_t size) noexcept nogil:
    return size == 0 or size < step.target.size and step.whole_block == NULL


cdef void check_received(
    Operation *operation, const Plan *plan, Step *step, int64_t size,
) noexcept nogil:
    if is_short(step, size):
        fail(
            operation, TRANSFER_FAILURE,
            "%s did not get its %lld bytes from rank %d: that rank has failed, or its count "
            "differs", kind_name(plan.kind), <long long>step.target.size, step.peer,
        )
    elif step.whole_block != NULL:
        step.whole_block.size = size  # no more leaves a stand-in


cdef bint message_is_over(Operation *operation, const Plan *plan, Step *step) noexcept nogil:
    cdef Operation *message = step.message
    cdef Status status = mpi.empty_status
    if step.is_plain:
        if not request_is_over(operation, &step.request, &status):
            return False
        if step.kind == RECEIVE:
            record_transfer(NULL, "received", "from", step.peer, ROUTE_HOST, bytes_in(&status))
    elif message != NULL:
        if not atomic_load(&message.finished):
            operation.activity.obstacles |= message.activity.obstacles
            return False
        take_failure(operation, message)
        status = message.status
        release_operation(message)
    if step.kind == RECEIVE:
        check_received(operation, plan, step, bytes_in(&status))
    step.message = NULL
    free(step.discarded)
    return True


cdef int queue_fetches(
    Context *context, gc_stream stream, Segment *segment, Step *first, Fault *fault,
) noexcept nogil:
    """The first step stands for as many later ones as a launch takes."""
    cdef Copy copies[<int>GC_MAX_LISTED]
    cdef Step *step = first
    cdef int count = 0
    while step < segment.steps + segment.step_count and count < GC_MAX_LISTED:
        if step == first or step.kind == FETCH and step.round == first.round and step.state == DUE:
            copies[count] = Copy(
                <size_t>step.target.address, <size_t>step.source.address, step.source.size
            )
            step.state = RUNNING
            count += 1
        step += 1
    return queue_copies(context, stream, copies, count, fault)


cdef int queue_step(
    Context *context, gc_stream stream, Segment *segment, Step *step, Fault *fault,
) noexcept nogil:
    cdef const Reduction *reduction = &segment.plan.reduction
    cdef const Piece *source = &step.source
    cdef const Piece *target = &step.target
    if step.kind == FETCH:
        return queue_fetches(context, stream, segment, step, fault)
    if step.kind != COPY:
        return queue_reduce(
            context, stream, reduction.operator if step.kind == REDUCTION else GC_BOR,
            reduction.element if step.kind == REDUCTION else GC_UINT8,
            <size_t>target.address if target.size else 0, &step.others, &step.operands, step.items,
            fault,
        )
    if source.layout != NULL:
        return queue_pack_range(
            context, stream, source.layout, <size_t>source.address, <size_t>target.address,
            source.offset, source.size, fault,
        )
    if target.layout != NULL:
        return queue_unpack_range(
            context, stream, target.layout, <size_t>target.address, <size_t>source.address,
            target.offset, target.size, fault,
        )
    return -failed(
        cu.copy_on_device(<size_t>target.address, <size_t>source.address, source.size, stream),
        "cuMemcpyDtoDAsync", fault,
    )


cdef int start_on_device(
    Context *context, Segment *segment, Step *step, Fault *fault,
) noexcept nogil:
    cdef int result = -1, entered = enter(context, fault)
    if entered < 0:
        return -1
    cdef gc_stream stream = stream_of_steps(segment.plan, context, fault)
    if stream != NULL and queue_step(context, stream, segment, step, fault) == 0:
        result = 0
        if segment.plan.wait_stream == NULL:
            result = record_done_event(context, stream, &step.event, fault)
    leave(entered)
    return result


cdef void work_on_host(Operation *operation, const Plan *plan, Step *step) noexcept nogil:
    cdef Fault fault
    if step.kind == COPY:
        copy_on_host(&step.target, &step.source)
    elif plan.reduction.is_ours:
        reduce_on_host(
            plan.reduction.operator, plan.reduction.element, <size_t>step.target.address,
            &step.operands, step.items,
        )
    elif reduce_by_mpi(
        &plan.reduction, step.target.address, &step.operands, step.items, &fault
    ) < 0:
        fail_with(operation, &fault)


cdef void start_work(Operation *operation, Segment *segment, Step *step) noexcept nogil:
    cdef const Plan *plan = segment.plan
    cdef Place target = step.target.place if plan.mapped == NULL else plan.mapped.place
    cdef Place source = step.source.place if step.kind == COPY else target
    cdef Fault fault
    cdef int result
    if step.kind == COPY and step.source.size != step.target.size:
        fail_mpi(operation, mpi.err_truncate)
    if has_failed(operation):
        return
    if target == HOST and source == HOST:
        work_on_host(operation, plan, step)
        return
    cdef Context *context = plan.workspaces[<int>(source if target == HOST else target)].context
    if target != HOST and source != HOST or step.source.layout or step.target.layout:
        result = start_on_device(context, segment, step, &fault)
    else:
        result = start_copy(
            context, DOWNLOAD_STREAM if target == HOST else UPLOAD_STREAM, NULL,
            step.target.address, step.source.address, step.source.size, &step.event, &fault,
        )
    if result < 0:
        fail_with(operation, &fault)


cdef bint advance_step(Operation *operation, Segment *segment, Step *step, int tag) noexcept nogil:
    """Starts the step or looks after it, under the progress lock. True if its state has changed."""
    cdef bint is_message = step.kind in (SEND, RECEIVE), is_over, was_due = step.state == DUE
    if was_due and step.way != NULL and step.way[0] != BY_MESSAGE:
        step.state = DUE if step.way[0] == UNDECIDED else OVER
        return step.state == OVER
    if was_due:
        if step.earlier_send >= 0 and not has_reached_mpi(&segment.steps[step.earlier_send]):
            return False
        step.state = RUNNING
        if is_message:
            start_message(operation, step, tag)
        else:
            start_work(operation, segment, step)
    if is_message:
        replace_if_unposted(operation, step, tag)
        is_over = message_is_over(operation, segment.plan, step)
    else:
        is_over = is_complete(operation, &step.event)
    if is_over:
        step.state = OVER
    return was_due or is_over
