"""A collective as an operation of the engine, from the ranks' agreement to its end.

Ranks cannot see each other's buffers. A small collective is MPI's own on every rank. Before a
larger one they agree: MPI's own if it can take all the buffers, and otherwise a schedule. Each
portion of that runs between the two rounds that let it use kernels on the node.
"""

from libc.stdint cimport uint64_t

from gpucomm._base.threads cimport assert_that, atomic_add, atomic_load, atomic_store
from gpucomm._collectives.agreeing cimport (
    begin_agreeing, end_agreeing, fail_for_sizes, fail_if_notified, follow_root, hear_root,
    is_heard, may_be_notified, notify_error,
)
from gpucomm._collectives.algorithms.movements cimport count_movement_segments, write_movement
from gpucomm._collectives.algorithms.reductions cimport count_reduction_segments, write_reduction
from gpucomm._collectives.algorithms.stand_ins cimport (
    close_staging, convert_input, convert_output, open_snapshot, send_from_snapshot, write_download,
    write_snapshot, write_upload,
)
from gpucomm._collectives.direct.exchanges cimport begin_meeting, end_meeting, send_openings
from gpucomm._collectives.direct.neighbours cimport advance_pairs, begin_pairs, may_send_messages
from gpucomm._collectives.direct.portions cimport (
    count_portions, drop_stand_ins, enter_portion, leave_portion, write_emptying, write_filling,
)
from gpucomm._collectives.direct.queueing cimport begin_queueing, end_queueing, stop_queueing
from gpucomm._collectives.direct.reach cimport is_among_neighbours
from gpucomm._collectives.direct.rounds cimport advance_closing, advance_opening
from gpucomm._collectives.ordering cimport (
    advance_sequence, collective_comm, is_current, take_sequence_number,
)
from gpucomm._collectives.plan cimport (
    HOST, NEEDS_SLICES, RECEIVE_DEVICE, SEND_DEVICE, Workspace, is_reduction, is_staged, op_handle,
    scatters_result, uses_mpis_own,
)
from gpucomm._collectives.schedule.host_steps cimport close_mirrors, open_mirrors
from gpucomm._collectives.schedule.runner cimport (
    WorkspaceSize, Writer, advance_schedule, measure_workspace, new_schedule,
)
from gpucomm._driver.context cimport let_go_of_context
from gpucomm._driver.table cimport Fault
from gpucomm._mpi.collectives cimport EXSCAN, call_collective
from gpucomm._mpi.table cimport Status, mpi
from gpucomm._p2p.api cimport BlockedCall, begin_blocked_call, end_blocked_call
from gpucomm._progress.api cimport (
    FINISHED, FOR_ORDER, FOR_PEER, FOR_SLOT, MOVED, WAITING, Progress, check_mpi, check_result,
    fail_mpi, has_delivered, has_failed, is_complete, new_operation, operations_needing_python,
    read_controls, request_is_over, spin, submit, wake_progress_thread,
)

cdef enum:
    POLLS_BETWEEN_READS = 64

ctypedef Progress (*State)(Operation *) noexcept nogil


cdef Progress go_to(Operation *operation, State state) noexcept nogil:
    operation.advance = state
    return FINISHED if state(operation) == FINISHED else MOVED


cdef inline bint is_next_to_post(Collective *collective) noexcept nogil:
    if (
        collective.is_blocking
        or is_current(&collective.plan.comm.collectives, collective.sequence_number)
    ):
        return True
    collective.operation.activity.obstacles |= FOR_ORDER
    return False


cdef inline Writer writer_of(const Plan *plan) noexcept nogil:
    return write_reduction if is_reduction(plan.kind) else write_movement


cdef inline int64_t count_segments(const Plan *plan) noexcept nogil:
    if is_reduction(plan.kind):
        return count_reduction_segments(plan)
    return count_movement_segments(plan)


cdef void make_room_for(
    const Plan *plan, Writer write, int64_t segment_count, int64_t *sizes,
) noexcept nogil:
    cdef WorkspaceSize needs = measure_workspace(plan, write, segment_count)
    cdef int place
    for place in range(<int>HOST):
        sizes[place] = max(sizes[place], needs.tracks * needs.per_track[place])


cdef void make_room_for_portion(Plan *plan, int64_t portion, int64_t *sizes) noexcept nogil:
    enter_portion(plan, portion)
    make_room_for(plan, writer_of(plan), count_segments(plan), sizes)
    leave_portion(plan)


cdef void measure_scratch(Plan *plan, int64_t *sizes) noexcept nogil:
    cdef int flags = plan.flags
    sizes[<int>SEND_DEVICE] = sizes[<int>RECEIVE_DEVICE] = 0
    if plan.is_small:
        make_room_for(plan, write_download, 1, sizes)
        make_room_for(plan, write_upload, 1, sizes)
        return
    make_room_for_portion(plan, 0, sizes)
    plan.flags |= NEEDS_SLICES  # as another rank may say
    if count_portions(plan) > 1:
        make_room_for_portion(plan, 0, sizes)
        make_room_for_portion(plan, count_portions(plan) - 1, sizes)
    plan.flags = flags


cdef bint has_scratch_for_schedule(const Plan *plan) noexcept nogil:
    cdef int64_t[<int>HOST] sizes = [0, 0]
    cdef const Workspace *workspace
    cdef int place
    make_room_for(plan, writer_of(plan), count_segments(plan), sizes)
    for place in range(<int>HOST):
        workspace = &plan.workspaces[place]
        if <uint64_t>sizes[place] > workspace.snapshot - workspace.address:
            return False
    return True


cdef void open_schedule(
    Collective *collective, Writer write, int64_t segment_count, bint is_serial,
) noexcept nogil:
    collective.schedule = new_schedule(collective.plan, write, segment_count, is_serial)
    if collective.schedule == NULL:
        fail_mpi(&collective.operation, mpi.err_no_memory)


cdef Progress advance_any_schedule(Collective *collective) noexcept nogil:
    cdef Progress progress = FINISHED
    if collective.schedule != NULL:
        progress = advance_schedule(&collective.operation, collective.schedule)
    if progress == FINISHED:
        collective.schedule = NULL
    return progress


cdef Progress begin_agreement(Operation *operation) noexcept nogil:
    cdef Collective *collective = <Collective *>operation
    if not is_next_to_post(collective):
        return WAITING
    if not collective.plan.follows_root:
        return go_to(operation, agree_if_large)
    cdef int code = hear_root(collective.plan, &collective.request)
    check_mpi(operation, code)
    return go_to(operation, await_root if code == 0 else end_agreement)


cdef Progress await_root(Operation *operation) noexcept nogil:
    cdef Fault fault
    cdef Collective *collective = <Collective *>operation
    cdef Status status
    if not request_is_over(operation, &collective.request, &status):
        return WAITING
    check_result(operation, follow_root(collective.plan, &fault), &fault)
    return go_to(operation, agree_if_large)


cdef Progress agree_if_large(Operation *operation) noexcept nogil:
    cdef Collective *collective = <Collective *>operation
    if not collective.plan.must_agree:
        return go_to(operation, end_agreement)
    cdef int code = begin_agreeing(collective.plan, &collective.request)
    check_mpi(operation, code)
    return go_to(operation, await_agreement if code == 0 else end_agreement)


cdef Progress await_agreement(Operation *operation) noexcept nogil:
    cdef Collective *collective = <Collective *>operation
    cdef Status status
    if not request_is_over(operation, &collective.request, &status):
        return WAITING
    end_agreeing(collective.plan)
    return go_to(operation, end_agreement)


cdef Progress end_agreement(Operation *operation) noexcept nogil:
    cdef Plan *plan = (<Collective *>operation).plan
    if not uses_mpis_own(plan):
        advance_sequence(&plan.comm.collectives)
    return go_to(operation, await_streams)


cdef Progress begin_on_stream(Operation *operation) noexcept nogil:
    cdef Collective *collective = <Collective *>operation
    begin_queueing(operation, collective.plan, collective.ready_events)
    return go_to(operation, await_streams)


cdef Progress await_streams(Operation *operation) noexcept nogil:
    cdef Fault fault
    cdef Collective *collective = <Collective *>operation
    cdef Plan *plan = collective.plan
    cdef Operation *predecessor
    cdef int index
    for index in range(2):
        predecessor = collective.predecessors[index]
        if predecessor != NULL and not atomic_load(&predecessor.finished):
            operation.activity.obstacles |= FOR_SLOT
            return WAITING
        if not is_complete(operation, &collective.ready_events[index]):
            return WAITING
    if operation.is_abandoned:
        return finish(operation)
    if plan.sizes_differ:
        fail_for_sizes(operation, plan)
        if not uses_mpis_own(plan):
            return finish(operation)  # as every other rank does
    if uses_mpis_own(plan):
        if is_staged(plan, plan.send):
            open_schedule(collective, write_download, 1, False)
        return go_to(operation, await_download)
    if plan.needs_snapshot:
        check_result(operation, open_snapshot(plan, &fault), &fault)
        open_schedule(collective, write_snapshot, 1, False)
    return go_to(operation, await_snapshot)


cdef Progress await_snapshot(Operation *operation) noexcept nogil:
    cdef Fault fault
    cdef Collective *collective = <Collective *>operation
    cdef Plan *plan = collective.plan
    cdef Progress progress = advance_any_schedule(collective)
    if progress != FINISHED:
        return progress
    if plan.needs_snapshot and not has_failed(operation):
        send_from_snapshot(plan)
    check_result(
        operation,
        open_mirrors(plan, plan.send, &fault) or open_mirrors(plan, plan.receive, &fault), &fault,
    )
    return go_to(operation, begin_portion)


cdef Progress begin_portion(Operation *operation) noexcept nogil:
    cdef Collective *collective = <Collective *>operation
    cdef Plan *plan = collective.plan
    enter_portion(plan, collective.portions_over)
    if plan.stand_ins.are_needed[0] and not has_failed(operation):
        open_schedule(collective, write_filling, 1, False)
    return go_to(operation, await_filling)


cdef Progress await_filling(Operation *operation) noexcept nogil:
    cdef Collective *collective = <Collective *>operation
    cdef Progress progress = advance_any_schedule(collective)
    if progress != FINISHED:
        return progress
    collective.meeting = begin_meeting(collective.plan)
    return go_to(operation, begin_schedule if collective.meeting == NULL else begin_opening)


cdef Progress begin_opening(Operation *operation) noexcept nogil:
    cdef Collective *collective = <Collective *>operation
    if not send_openings(operation, collective.meeting):
        return WAITING
    if not is_among_neighbours(collective.plan):
        return go_to(operation, await_opening)
    begin_pairs(collective.meeting)
    return go_to(operation, begin_schedule)


cdef Progress await_opening(Operation *operation) noexcept nogil:
    cdef Collective *collective = <Collective *>operation
    cdef Progress progress = advance_opening(operation, collective.meeting)
    if progress != FINISHED:
        return progress
    if collective.meeting.has_declined or collective.plan.sizes_differ:
        return go_to(operation, await_closing)
    return go_to(operation, begin_schedule)


cdef Progress begin_schedule(Operation *operation) noexcept nogil:
    cdef Collective *collective = <Collective *>operation
    cdef Plan *plan = collective.plan
    if plan.mapped == NULL and plan.ways == NULL and not stop_queueing(operation, plan):
        return WAITING
    if plan.launched and not has_scratch_for_schedule(plan):
        plan.reducing_place = HOST  # a redo pads more pieces than were measured
    assert_that(
        has_failed(operation) or has_scratch_for_schedule(plan), "a schedule has its scratch"
    )
    open_schedule(
        collective, writer_of(plan), count_segments(plan),
        plan.is_in_place and scatters_result(plan.kind),
    )
    if collective.meeting != NULL and is_among_neighbours(plan):
        return go_to(operation, await_pairs)
    return go_to(operation, await_schedule)


cdef Progress await_pairs(Operation *operation) noexcept nogil:
    cdef Collective *collective = <Collective *>operation
    cdef Progress of_pairs = advance_pairs(operation, collective.meeting)
    cdef Progress of_schedule = WAITING
    if may_send_messages(operation, collective.meeting):
        of_schedule = advance_any_schedule(collective)
    if of_schedule == of_pairs == FINISHED and end_meeting(operation, collective.meeting):
        collective.meeting = NULL
        return go_to(operation, begin_emptying)
    return MOVED if MOVED in (of_schedule, of_pairs) else WAITING


cdef Progress await_schedule(Operation *operation) noexcept nogil:
    cdef Collective *collective = <Collective *>operation
    cdef Progress progress = advance_any_schedule(collective)
    if progress != FINISHED:
        return progress
    return go_to(operation, begin_emptying if collective.meeting == NULL else await_closing)


cdef Progress await_closing(Operation *operation) noexcept nogil:
    cdef Collective *collective = <Collective *>operation
    cdef bint must_redo = False
    cdef Progress progress = advance_closing(operation, collective.meeting, &must_redo)
    if progress != FINISHED:
        return progress
    if not end_meeting(operation, collective.meeting):
        return WAITING
    collective.meeting = NULL
    return go_to(operation, begin_schedule if must_redo else begin_emptying)


cdef Progress begin_emptying(Operation *operation) noexcept nogil:
    cdef Collective *collective = <Collective *>operation
    if collective.plan.stand_ins.are_needed[1] and not has_failed(operation):
        open_schedule(collective, write_emptying, 1, False)
    return go_to(operation, await_emptying)


cdef Progress await_emptying(Operation *operation) noexcept nogil:
    cdef Collective *collective = <Collective *>operation
    cdef Plan *plan = collective.plan
    cdef Progress progress = advance_any_schedule(collective)
    if progress != FINISHED:
        return progress
    leave_portion(plan)
    plan.launched = 0
    collective.portions_over += 1
    if collective.portions_over < count_portions(plan) and not plan.sizes_differ:
        operation.advance = begin_portion  # at the next pass, so that the stack stays shallow
        return MOVED
    return go_to(operation, await_result)


cdef Progress await_result(Operation *operation) noexcept nogil:
    cdef Fault fault
    cdef Collective *collective = <Collective *>operation
    cdef Progress progress = advance_any_schedule(collective)
    if progress != FINISHED:
        return progress
    cdef Plan *plan = collective.plan
    cdef bint has_result = not (plan.kind == EXSCAN and plan.comm.rank == 0)
    check_result(
        operation, close_mirrors(plan.receive, has_result and not has_failed(operation), &fault),
        &fault,
    )
    close_mirrors(plan.send, False, &fault)
    return go_to(operation, await_handover) if plan.is_on_stream else finish(operation)


cdef Progress await_handover(Operation *operation) noexcept nogil:
    return finish(operation) if end_queueing(operation, (<Collective *>operation).plan) else WAITING


cdef Progress await_download(Operation *operation) noexcept nogil:
    cdef Fault fault
    cdef Collective *collective = <Collective *>operation
    cdef Plan *plan = collective.plan
    cdef Progress progress = advance_any_schedule(collective)
    if progress != FINISHED:
        return progress
    if not has_failed(operation):
        check_result(operation, convert_input(plan, &fault), &fault)
    if has_failed(operation) and plan.is_small:
        collective.notifications = notify_error(operation, plan)
    return go_to(operation, call_mpi)


cdef int make_call(Plan *plan, Handle *request) noexcept nogil:
    cdef bint needs_blocked_call = request == NULL and may_be_notified(plan)
    cdef BlockedCall blocked_call
    if is_reduction(plan.kind):
        plan.arguments.op = op_handle(&plan.reduction)
    if needs_blocked_call:
        begin_blocked_call(&blocked_call, plan.comm, NULL)
    let_go_of_context()
    cdef int code = call_collective(
        plan.kind, &plan.arguments, collective_comm(plan.comm), request
    )
    if needs_blocked_call:
        end_blocked_call(&blocked_call)
    return code


cdef Progress call_mpi(Operation *operation) noexcept nogil:
    cdef Collective *collective = <Collective *>operation
    if collective.notifications != NULL and not is_heard(operation, collective.notifications):
        return WAITING
    collective.notifications = NULL
    if not is_next_to_post(collective):
        return WAITING
    if collective.is_blocking:
        atomic_store(&collective.needs_caller, 1)
        return go_to(operation, await_caller)
    cdef int code = make_call(collective.plan, &collective.request)
    advance_sequence(&operation.comm.collectives)
    check_mpi(operation, code)
    return go_to(operation, await_mpi if code == 0 else end_mpis_call)


cdef Progress await_caller(Operation *operation) noexcept nogil:
    if atomic_load(&(<Collective *>operation).needs_caller):
        operation.activity.obstacles |= FOR_PEER
        return WAITING
    check_mpi(operation, (<Collective *>operation).callers_code)
    return go_to(operation, end_mpis_call)


cdef Progress await_mpi(Operation *operation) noexcept nogil:
    cdef Collective *collective = <Collective *>operation
    cdef Status status
    if request_is_over(operation, &collective.request, &status):
        return go_to(operation, end_mpis_call)
    collective.polls += 1
    if collective.polls % POLLS_BETWEEN_READS == 0 and may_be_notified(collective.plan):
        read_controls(operation.comm)
    return WAITING


cdef Progress end_mpis_call(Operation *operation) noexcept nogil:
    (<Collective *>operation).controls_posted = operation.comm.controls_posted
    return go_to(operation, begin_upload)


cdef Progress begin_upload(Operation *operation) noexcept nogil:
    cdef Fault fault
    cdef Collective *collective = <Collective *>operation
    cdef Plan *plan = collective.plan
    if may_be_notified(plan) and not has_delivered(plan.comm, collective.controls_posted):
        return WAITING
    fail_if_notified(operation, plan)
    if is_staged(plan, plan.receive) and not has_failed(operation):
        check_result(operation, convert_output(plan, &fault), &fault)
        open_schedule(collective, write_upload, 1, False)
    return go_to(operation, await_result)


cdef Progress finish(Operation *operation) noexcept nogil:
    cdef Collective *collective = <Collective *>operation
    close_staging(collective.plan)
    drop_stand_ins(collective.plan)
    atomic_add(&operations_needing_python, -collective.needs_python)
    return FINISHED


cdef Collective *new_collective(Plan *plan) noexcept nogil:
    cdef Operation *operation = new_operation(sizeof(Collective), await_streams, plan.comm)
    if operation != NULL:
        (<Collective *>operation).plan = plan
    return <Collective *>operation


cdef void start_collective(Collective *collective) noexcept nogil:
    cdef Plan *plan = collective.plan
    if plan.is_small or plan.must_agree:
        collective.sequence_number = take_sequence_number(&plan.comm.collectives)
    if plan.must_agree or plan.follows_root:
        collective.operation.advance = begin_agreement
    elif plan.is_on_stream:
        collective.operation.advance = begin_on_stream
    collective.needs_python = plan.reduction.is_user_defined
    atomic_add(&operations_needing_python, collective.needs_python)
    submit(&collective.operation)


cdef void run_collective(Collective *collective, Caller caller) noexcept nogil:
    cdef int idle_passes = 0
    cdef Operation *operation = &collective.operation
    collective.is_blocking = True
    if collective.plan.is_on_stream:
        operation.advance = begin_on_stream
    submit(operation)
    while not (atomic_load(&operation.finished) or atomic_load(&operation.has_done_event)):
        if atomic_load(&collective.needs_caller):
            wake_progress_thread()
            collective.callers_code = make_call(collective.plan, NULL)
            atomic_store(&collective.needs_caller, 0)
        spin(caller, &idle_passes)
