"""Runs a planned collective, without the engine where MPI can do it all."""

from cpython.object cimport PyObject
from cpython.ref cimport Py_INCREF
from libc.stdint cimport int64_t
from libc.stdlib cimport free
from libc.string cimport memcpy, memset

from gpucomm._base.threads cimport acquire, atomic_add, release
from gpucomm._collectives.agreeing cimport (
    begin_agreeing, end_agreeing, fail_for_sizes, follow_root, hear_root,
)
from gpucomm._collectives.collective cimport (
    Collective, make_call, new_collective, run_collective, start_collective,
)
from gpucomm._collectives.error_notification cimport heed_alarms, may_be_alarmed, may_have_alarms
from gpucomm._collectives.ordering cimport (
    await_tickets, collective_comm, has_tickets_out, tag_of_call, team_of,
)
from gpucomm._collectives.plan cimport (
    NEEDS_SCHEDULE, Neighbours, Plan, involves_gpu, is_staged, uses_mpis_own,
)
from gpucomm._collectives.set_up cimport equip, needs_equipment
from gpucomm._driver.context cimport relax_capture, restore_capture
from gpucomm._message.blocks cimport Argument, Side
from gpucomm._mpi.collectives cimport NEIGHBOR_ALLTOALL, find_maxima, kind_name
from gpucomm._mpi.table cimport Handle, mpi, request_slot
from gpucomm._p2p.blocked_calls cimport Vigil, begin_vigil, end_vigil
from gpucomm._p2p.legs cimport Pending
from gpucomm._p2p.sizes cimport record_small_call
from gpucomm._progress.control cimport has_delivered
from gpucomm._progress.engine cimport (
    FROM_CALL, FROM_RELAXED_CALL, engine_lock, spin, submit_later, wake_helper,
)
from gpucomm._progress.keep_alive cimport drop_finished_owners
from gpucomm._progress.operation cimport (
    UNSUPPORTED_FAILURE, Operation, fail_mpi, failure_error, has_failed,
)
from gpucomm._progress.request cimport attach_grequest
from gpucomm._progress.trace cimport (
    FOR_PEER, Activity, begin_activity, describe, end_activity, is_tracing, label_of,
)

from mpi4py import MPI

from gpucomm._mpi import workarounds


cdef inline void give_number(Plan *plan) noexcept nogil:
    if plan.tag == 0:  # a persistent request has its own
        plan.number = atomic_add(&team_of(plan.channel).calls, 1)
        plan.tag = tag_of_call(plan.number)
        if plan.is_small and not plan.follows_root:
            record_small_call(plan.channel, plan.number, plan.size)


cdef void describe_collective(Activity *activity, const Plan *plan) noexcept nogil:
    describe(activity, label_of(plan.channel), kind_name(plan.kind), NULL, 0, -1, plan.size)


cdef void lend(Operation *operation, Call call) noexcept:
    Py_INCREF(call)
    operation.owner = <PyObject *>call


cdef int abandon(Operation *operation, Call call) except -1:
    """Raises its failure. The other ranks have heard nothing, so the call may be made again."""
    error = failure_error(&operation.failure)
    operation.is_abandoned = True
    lend(operation, call)
    with nogil:
        submit_later(operation)
        wake_helper()
    raise error


cdef Pending prepare(Call call):
    cdef Pending pending = Pending.__new__(Pending)
    cdef Operation *operation = <Operation *>new_collective(&call.plan)
    if operation == NULL:
        raise MemoryError
    pending.operation = operation
    if is_tracing:
        describe_collective(&operation.activity, &call.plan)
    if needs_equipment(call):
        equip(pending, call)
        if operation.is_abandoned or operation.failure.kind == UNSUPPORTED_FAILURE:
            abandon(operation, call)
    return pending


cdef int agree(Plan *plan) noexcept nogil:
    cdef int code = 0
    if plan.is_small or plan.must_agree:
        await_tickets(team_of(plan.channel))
    if plan.follows_root:
        code = hear_root(plan, NULL) or follow_root(plan)
    if plan.must_agree and code == 0:
        code = begin_agreeing(plan, NULL)
        end_agreeing(plan)
    return code


cdef int run_mpis_part(Plan *plan, bint may_do_all) noexcept nogil:
    cdef int code = agree(plan)
    return make_call(plan, NULL) if code == 0 and may_do_all and uses_mpis_own(plan) else code


cdef int trace_mpis_part(Plan *plan, bint may_do_all) noexcept nogil:
    cdef Activity activity
    cdef Vigil vigil
    memset(&activity, 0, sizeof(Activity))
    describe_collective(&activity, plan)
    activity.obstacles = FOR_PEER
    begin_activity(&activity)
    begin_vigil(&vigil, NULL, &activity)
    cdef int code = run_mpis_part(plan, may_do_all)
    end_vigil(&vigil)
    end_activity(&activity)
    return code


cdef int check_alarms(Plan *plan) except -1:
    cdef Operation outcome
    cdef int idle_turns = 0
    memset(&outcome, 0, sizeof(Operation))
    with nogil:
        acquire(&engine_lock)
        notes_posted = plan.channel.notes_posted
        while not has_delivered(plan.channel, notes_posted):
            release(&engine_lock)
            spin(FROM_CALL, &idle_turns)
            acquire(&engine_lock)
        heed_alarms(&outcome, plan)
        release(&engine_lock)
    if has_failed(&outcome):
        raise failure_error(&outcome.failure)
    return 0


cdef object failure_of_plain(Plan *plan, int code):
    cdef Operation outcome
    free(plan.staging[1].allocation)  # `follow_root`'s, if any
    if code != 0:
        return MPI.Exception(code)
    memset(&outcome, 0, sizeof(Operation))
    fail_for_sizes(&outcome, plan)
    return failure_error(&outcome.failure)


cdef int run(Call call) except -1:
    cdef Plan *plan = &call.plan
    cdef Pending pending = prepare(call) if needs_equipment(call) else None
    cdef bint is_plain = pending is None, uses_gpu
    cdef int code, capture_mode = 0
    with nogil:
        give_number(plan)
        if is_tracing and (plan.must_agree or plan.follows_root or is_plain and plan.is_small):
            code = trace_mpis_part(plan, is_plain)
        else:
            code = run_mpis_part(plan, is_plain)
    if is_plain and (code != 0 or plan.sizes_differ and uses_mpis_own(plan)):
        raise failure_of_plain(plan, code)
    if is_plain and uses_mpis_own(plan):
        return check_alarms(plan) if may_be_alarmed(plan) and may_have_alarms(plan) else 0

    if pending is None:
        pending = prepare(call)
    cdef Operation *operation = pending.operation
    if code != 0:
        fail_mpi(operation, code)
        abandon(operation, call)
    with nogil:
        uses_gpu = operation.context != NULL
        if uses_gpu:
            capture_mode = relax_capture()
        run_collective(<Collective *>operation, FROM_RELAXED_CALL if uses_gpu else FROM_CALL)
        if uses_gpu:
            restore_capture(capture_mode)
        wake_helper()
    drop_finished_owners()
    if has_failed(operation):
        raise failure_error(&operation.failure)
    return 0


cdef object start_plain(Call call, void *slot):
    cdef Handle handle = 0
    cdef int code
    with nogil:
        code = make_call(&call.plan, &handle)
    if code != 0:
        raise MPI.Exception(code)
    memcpy(slot, &handle, mpi.request_size)
    return call


cdef object start(Call call, object request):
    cdef void *slot = request_slot(request)
    cdef int capture_mode = 0
    # With a device in the job, even a host rank must look for alarms before it completes.
    if not call.plan.channel.has_devices and not needs_equipment(call):
        if not has_tickets_out(team_of(call.plan.channel)):
            return start_plain(call, slot)
    if call.sent is not None:
        call.sent.hold_datatypes()
    if call.received is not None:
        call.received.hold_datatypes()
    drop_finished_owners()
    cdef Pending pending = prepare(call)
    cdef Operation *operation = pending.operation
    cdef int code = attach_grequest(operation)
    if code != 0:
        fail_mpi(operation, code)
        abandon(operation, call)
    memcpy(slot, &operation.grequest, mpi.request_size)
    lend(operation, call)
    cdef Plan *plan = &call.plan
    cdef bint uses_gpu = operation.context != NULL
    with nogil:
        give_number(plan)
        if uses_gpu:
            capture_mode = relax_capture()
        start_collective(<Collective *>operation)
        if uses_gpu:
            restore_capture(capture_mode)
        wake_helper()
    return pending


cdef bint suits_mpi4py(Call call, Argument argument) except -1:
    if argument is None:
        return True
    cdef Side *side = &argument.side
    return not (
        is_staged(&call.plan, side) or involves_gpu(side, call.endpoint.stream)
        or argument.has_stand_in_type()
    )


cdef bint has_repeats(const int *ranks, int count) except -1:
    peers = [ranks[index] for index in range(count) if ranks[index] != mpi.proc_null]
    return len(set(peers)) < len(peers)


cdef bint is_flawed_when_persistent(const Plan *plan) except -1:
    cdef const Neighbours *neighbours = &plan.neighbours
    if plan.reduction.needs_schedule and plan.channel.has_devices:
        return True
    if not workarounds.is_sound_when_persistent(kind_name(plan.kind).decode()):
        return True
    return (
        plan.kind >= NEIGHBOR_ALLTOALL and plan.channel.has_devices
        and workarounds.may_confuse_repeated_neighbors(neighbours.is_grid)
        and has_repeats(neighbours.sources, neighbours.source_count)
    )


cdef bint all_suit_mpi(Call call) except -1:
    cdef Plan *plan = &call.plan
    cdef int code
    cdef int64_t flags = plan.flags & NEEDS_SCHEDULE if plan.must_agree else 0
    flags |= not (suits_mpi4py(call, call.sent) and suits_mpi4py(call, call.received))
    flags |= is_flawed_when_persistent(plan)
    with nogil:
        await_tickets(team_of(plan.channel))
        code = find_maxima(&flags, 1, collective_comm(plan.channel), NULL)
    if code != 0:
        raise MPI.Exception(code)
    return flags == 0
