"""Runs a planned collective, without the engine where MPI can do it all."""

cimport cython
from cpython.object cimport PyObject
from cpython.ref cimport Py_INCREF
from libc.stdint cimport int64_t
from libc.stdlib cimport free
from libc.string cimport memcpy, memset

from gpucomm._base.counters cimport NO_KERNEL, NO_SCRATCH, count_fallback
from gpucomm._base.threads cimport acquire, atomic_add, release
from gpucomm._collectives.agreeing cimport (
    begin_agreeing, end_agreeing, fail_for_sizes, fail_if_notified, follow_root, hear_root,
    may_be_notified, may_have_notifications,
)
from gpucomm._collectives.algorithms.stand_ins cimport open_staging, snapshot_size
from gpucomm._collectives.collective cimport (
    Collective, make_call, measure_scratch, new_collective, run_collective, start_collective,
)
from gpucomm._collectives.direct.portions cimport drop_stand_ins, stand_in_size
from gpucomm._collectives.direct.reach cimport place_of_kernels
from gpucomm._collectives.direct.readiness cimport choose_readiness, decline
from gpucomm._collectives.ordering cimport (
    await_unposted, collective_comm, has_unposted_collectives, tag_of_call,
)
from gpucomm._collectives.plan cimport (
    ABLE, HOST, NEEDS_SCHEDULE, NEEDS_SLICES, ON_HOST, RECEIVE_DEVICE, SEND_DEVICE, Neighbours,
    Place, Plan, Workspace, is_reduction, is_staged, side_involves_gpu, uses_mpis_own,
)
from gpucomm._collectives.planning cimport plan_call
from gpucomm._driver.context cimport relax_capture, restore_capture
from gpucomm._driver.pointer cimport is_on_device
from gpucomm._driver.table cimport Fault, gc_stream
from gpucomm._kernels.module cimport why_no_kernels
from gpucomm._kernels.pack cimport prepare_layout
from gpucomm._memory.api cimport borrow, would_overdraw
from gpucomm._message.blocks cimport Argument, Side, stored_blocks
from gpucomm._message.buffer cimport Buffer
from gpucomm._mpi.collectives cimport BCAST, NEIGHBOR_ALLTOALL, find_maxima, kind_name
from gpucomm._mpi.table cimport Handle, mpi, mpi_result, request_slot
from gpucomm._p2p.api cimport (
    BlockedCall, CommView, begin_blocked_call, can_queue_in, end_blocked_call, finish_in_stream,
)
from gpucomm._progress.api cimport (
    FOR_PEER, FROM_CALL, FROM_RELAXED_CALL, UNSUPPORTED_FAILURE, Activity, Operation, StreamOrder,
    attach_grequest, begin_activity, bind_to_stream, describe, end_activity, fail_mpi, fail_with,
    failure_error, has_delivered, has_failed, is_tracing, label_of, new_request, place_in_stream,
    progress_lock, record_ready_event, record_small_call, run_deferred_releases, set_pending, spin,
    submit_later, wake_progress_thread,
)

import weakref

from mpi4py import MPI

from gpucomm._base.errors import DriverError
from gpucomm._mpi import workarounds


cdef inline void give_number(Plan *plan) noexcept nogil:
    if plan.tag == 0:  # a persistent request has its own
        plan.number = atomic_add(&plan.comm.collectives.calls, 1)
        plan.tag = tag_of_call(plan.number, False)
        if plan.is_small and not plan.follows_root:
            record_small_call(plan.comm, plan.number, plan.size)


cdef void describe_collective(Activity *activity, const Plan *plan) noexcept nogil:
    describe(activity, label_of(plan.comm), kind_name(plan.kind), NULL, 0, -1, plan.size)


cdef void lend(Operation *operation, CollectiveCall call) noexcept:
    Py_INCREF(call)
    operation.keep_alive = <PyObject *>call


cdef tuple loans_of(CollectiveCall call):
    scratch = [
        (<SharedScratch>each).scratch for each in call.scratch_in_use or ()
        if type(each) is SharedScratch
    ]
    return call.sent, call.received, scratch, call.comm_view.stream_owner


cdef int abandon(Operation *operation, CollectiveCall call) except -1:
    """Raises its failure. The other ranks have heard nothing, so the call may be made again."""
    error = failure_error(&operation.failure)
    operation.is_abandoned = True
    lend(operation, call)
    with nogil:
        submit_later(operation)
        wake_progress_thread()
    raise error


cdef Pending prepare(CollectiveCall call):
    cdef Pending pending = Pending.__new__(Pending)
    cdef Operation *operation = <Operation *>new_collective(&call.plan)
    if operation == NULL:
        raise MemoryError
    pending.operation = operation
    if is_tracing:
        describe_collective(&operation.activity, &call.plan)
    if needs_set_up(call):
        set_up(pending, call)
        if operation.is_abandoned or operation.failure.kind == UNSUPPORTED_FAILURE:
            abandon(operation, call)
    return pending


cdef int agree(Plan *plan, Fault *fault) noexcept nogil:
    cdef int result = 0
    if plan.is_small or plan.must_agree:
        await_unposted(&plan.comm.collectives)
    if plan.follows_root:
        result = mpi_result(hear_root(plan, NULL), fault) or follow_root(plan, fault)
    if plan.must_agree and result == 0:
        result = mpi_result(begin_agreeing(plan, NULL), fault)
        end_agreeing(plan)
    return result


cdef int run_mpis_part(Plan *plan, bint may_do_all, Fault *fault) noexcept nogil:
    cdef int result = agree(plan, fault)
    return (
        mpi_result(make_call(plan, NULL), fault) if result == 0 and may_do_all
        and uses_mpis_own(plan) else result
    )


cdef int trace_mpis_part(Plan *plan, bint may_do_all, Fault *fault) noexcept nogil:
    cdef Activity activity
    cdef BlockedCall blocked_call
    memset(&activity, 0, sizeof(Activity))
    describe_collective(&activity, plan)
    activity.obstacles = FOR_PEER
    begin_activity(&activity)
    begin_blocked_call(&blocked_call, NULL, &activity)
    cdef int result = run_mpis_part(plan, may_do_all, fault)
    end_blocked_call(&blocked_call)
    end_activity(&activity)
    return result


cdef int check_notifications(Plan *plan) except -1:
    cdef Operation outcome
    cdef int idle_passes = 0
    memset(&outcome, 0, sizeof(Operation))
    with nogil:
        acquire(&progress_lock)
        controls_posted = plan.comm.controls_posted
        while not has_delivered(plan.comm, controls_posted):
            release(&progress_lock)
            spin(FROM_CALL, &idle_passes)
            acquire(&progress_lock)
        fail_if_notified(&outcome, plan)
        release(&progress_lock)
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


cdef int run_planned(CollectiveCall call) except -1:
    cdef Plan *plan = &call.plan
    cdef Pending pending = prepare(call) if needs_set_up(call) else None
    cdef bint is_plain = pending is None, uses_gpu
    cdef Fault fault = Fault(NULL, 0)
    cdef int result, capture_mode = 0
    with nogil:
        give_number(plan)
        if is_tracing and (plan.must_agree or plan.follows_root or is_plain and plan.is_small):
            result = trace_mpis_part(plan, is_plain, &fault)
        else:
            result = run_mpis_part(plan, is_plain, &fault)
    if is_plain and (result < 0 or plan.sizes_differ and uses_mpis_own(plan)):
        raise failure_of_plain(plan, fault.code)
    if is_plain and uses_mpis_own(plan):
        return (
            check_notifications(plan) if may_be_notified(plan)
            and may_have_notifications(plan) else 0
        )

    if pending is None:
        pending = prepare(call)
    cdef Operation *operation = pending.operation
    if result < 0:
        fail_with(operation, &fault)
        abandon(operation, call)
    with nogil:
        uses_gpu = operation.context != NULL
        if uses_gpu:
            capture_mode = relax_capture()
        run_collective(<Collective *>operation, FROM_RELAXED_CALL if uses_gpu else FROM_CALL)
        if uses_gpu:
            restore_capture(capture_mode)
        wake_progress_thread()
    if plan.handover.stream != NULL:
        finish_in_stream(operation, loans_of(call))
    run_deferred_releases()
    if has_failed(operation):
        raise failure_error(&operation.failure)
    return 0


cdef object start_native(CollectiveCall call, void *slot):
    cdef Handle handle = 0
    cdef int code
    with nogil:
        code = make_call(&call.plan, &handle)
    if code != 0:
        raise MPI.Exception(code)
    memcpy(slot, &handle, mpi.request_size)
    return call


cdef object start_planned(CollectiveCall call, object request):
    cdef void *slot = request_slot(request)
    cdef int capture_mode = 0
    # With a device in the job, even a host rank must look for error notifications before it
    # completes.
    if not call.plan.comm.has_devices and not needs_set_up(call):
        if not has_unposted_collectives(&call.plan.comm.collectives):
            return start_native(call, slot)
    if call.sent is not None:
        call.sent.hold_datatypes()
    if call.received is not None:
        call.received.hold_datatypes()
    run_deferred_releases()
    cdef Pending pending = prepare(call)
    cdef Operation *operation = pending.operation
    cdef int code = attach_grequest(operation)
    if code != 0:
        fail_mpi(operation, code)
        abandon(operation, call)
    memcpy(slot, &operation.grequest, mpi.request_size)
    lend(operation, call)
    cdef Plan *plan = &call.plan
    if plan.handover.stream != NULL:
        pending.loans = loans_of(call)
    cdef bint uses_gpu = operation.context != NULL
    with nogil:
        give_number(plan)
        if uses_gpu:
            capture_mode = relax_capture()
        start_collective(<Collective *>operation)
        if uses_gpu:
            restore_capture(capture_mode)
        wake_progress_thread()
    return pending


cdef bint suits_mpi4py(CollectiveCall call, Argument argument) except -1:
    if argument is None:
        return True
    cdef Side *side = &argument.side
    return not (
        is_staged(&call.plan, side) or side_involves_gpu(side, call.comm_view.stream)
        or argument.has_stand_in_type() or argument.is_bundle()
    )


cdef bint has_repeats(const int *ranks, int count) except -1:
    peers = [ranks[index] for index in range(count) if ranks[index] != mpi.proc_null]
    return len(set(peers)) < len(peers)


cdef bint needs_workaround_when_persistent(const Plan *plan) except -1:
    cdef const Neighbours *neighbours = &plan.neighbours
    if plan.reduction.needs_schedule and plan.comm.has_devices:
        return True
    if not workarounds.is_sound_when_persistent(kind_name(plan.kind).decode()):
        return True
    return (
        plan.kind >= NEIGHBOR_ALLTOALL and plan.comm.has_devices
        and workarounds.may_confuse_repeated_neighbors(neighbours.is_grid)
        and has_repeats(neighbours.sources, neighbours.source_count)
    )


cdef bint all_suit_mpi(CollectiveCall call, bint *any_on_device) except -1:
    cdef Plan *plan = &call.plan
    cdef int code
    cdef int64_t flags[2]
    flags[0] = plan.flags & NEEDS_SCHEDULE if plan.must_agree else 0
    flags[0] |= not (suits_mpi4py(call, call.sent) and suits_mpi4py(call, call.received))
    flags[0] |= needs_workaround_when_persistent(plan)
    flags[1] = side_involves_gpu(plan.send, NULL) or side_involves_gpu(plan.receive, NULL)
    with nogil:
        await_unposted(&plan.comm.collectives)
        code = find_maxima(flags, 2, collective_comm(plan.comm), NULL)
    if code != 0:
        raise MPI.Exception(code)
    any_on_device[0] = flags[1]
    return flags[0] == 0


def start_broadcast(CommView comm_view not None, buf, int root) -> MPI.Request:
    """Ibcast, on a communicator that has devices."""
    request = new_request()
    call = plan_call(comm_view, BCAST, buf, buf, None, root, None, -1, False)
    set_pending(request, start_planned(call, request))
    return request


# Readies a collective: its place in the buffers' streams, its kernels and its scratch.

# The names of failed driver calls, since a failure points at its call's name.
cdef dict call_names = {}


cdef bint needs_set_up(CollectiveCall call) noexcept:
    """Whether the call has any dealings with a GPU, or copies to make for MPI's own collective."""
    cdef gc_stream stream = call.comm_view.stream
    if call.plan.is_small and call.plan.flags & NEEDS_SCHEDULE or call.error is not None:
        return True
    return side_involves_gpu(call.plan.send, stream) or side_involves_gpu(call.plan.receive, stream)


cdef void record_ready_events(Collective *collective, gc_stream view_stream) noexcept nogil:
    cdef Operation *operation = &collective.operation
    cdef Plan *plan = collective.plan
    cdef Context *marked_context = NULL
    cdef gc_stream marked_stream = NULL
    cdef Side *side
    cdef Buffer buffer
    cdef int place
    for place in range(<int>HOST):
        side = plan.receive if place == RECEIVE_DEVICE else plan.send
        if not side_involves_gpu(side, view_stream) or place == SEND_DEVICE and plan.is_in_place:
            continue
        memset(&buffer, 0, sizeof(Buffer))
        buffer.memory, buffer.stream = side.memory, side.stream
        if bind_to_stream(operation, &buffer, view_stream) < 0:
            return
        if is_on_device(&side.memory):
            plan.workspaces[place].context = operation.context
        # A view's stream has just been made to wait for this buffer's own, so it is marked anew.
        if (
            operation.context != marked_context or buffer.stream != marked_stream
            or side.stream != NULL and side.stream != buffer.stream
        ):
            if record_ready_event(operation, buffer.stream, &collective.ready_events[place]) < 0:
                return
            marked_context, marked_stream = operation.context, buffer.stream


cdef int upload_layouts(Operation *operation, const Plan *plan) noexcept nogil:
    cdef Context *context
    cdef Side *side
    cdef Fault fault
    cdef int place, index
    for place in range(<int>HOST):
        side = plan.receive if place == RECEIVE_DEVICE else plan.send
        context = plan.workspaces[place].context
        for index in range(stored_blocks(side) if context != NULL and side.is_scattered else 0):
            if side.blocks[index].layout != NULL:
                if prepare_layout(context, side.blocks[index].layout, &fault) < 0:
                    return fail_with(operation, &fault)
    return 0


cdef void load_kernels(Plan *plan) noexcept nogil:
    """Here, because loading may wait for the whole device, and the engine must not."""
    cdef const char *reason
    cdef Side *side
    cdef int place
    cdef bint reduces = is_reduction(plan.kind) and not plan.is_small
    for place in range(<int>HOST):
        side = plan.receive if place == RECEIVE_DEVICE else plan.send
        if plan.workspaces[place].context == NULL:
            continue
        if side.is_scattered or reduces and plan.reduction.is_ours:
            reason = why_no_kernels(plan.workspaces[place].context)
        else:
            reason = "no kernel has this operation and datatype, so the host reduced"
        if reduces and reason == NULL and plan.reduction.is_ours:
            plan.reducing_place = <Place>place
        elif reduces and reason != NULL:
            count_fallback(NO_KERNEL, reason)


cdef int fail_with_error(Operation *operation, error) except -1:
    cdef bytes name = call_names.setdefault(error.call, error.call.encode())
    cdef Fault fault
    fault.call, fault.code = name, error.code
    fail_with(operation, &fault)
    return 0


cdef int borrow_scratch(Pending pending, CollectiveCall call) except -1:
    cdef Collective *collective = <Collective *>pending.operation
    cdef int64_t sizes[<int>HOST]
    cdef Workspace *workspace
    cdef SharedScratch shared
    cdef int64_t size, extra, stand_in
    cdef int place
    measure_scratch(&call.plan, sizes)
    if call.comm_view.state.scratch_in_use is None:
        call.comm_view.state.scratch_in_use = weakref.WeakValueDictionary()
    # Waiting for an earlier collective is safe only if every rank has called that one first.
    earlier = call.comm_view.state.scratch_in_use if call.plan.must_agree else None
    scratch_in_use = {}
    for place in range(<int>HOST):
        workspace, size = &call.plan.workspaces[place], sizes[place]
        extra = snapshot_size(&call.plan, <Place>place)
        stand_in = stand_in_size(&call.plan, <Place>place)
        if size + extra + stand_in:
            shared = scratch_in_use[place] = take_shared_scratch(
                earlier, workspace.context, size + extra + stand_in, &call.plan.order
            )
            if earlier is not None:
                earlier.pop(id(shared), None)  # or the other place might get the same
            workspace.address = shared.scratch.address
            workspace.snapshot = shared.scratch.address + size
            workspace.stand_in = workspace.snapshot + extra
            workspace.memory = shared.scratch.memory()[0]
    call.scratch_in_use = []
    for place, shared in scratch_in_use.items():
        call.scratch_in_use += [shared, shared.last_user]
        if shared.last_user is not None:
            collective.predecessors[place] = shared.last_user.operation
        if earlier is not None:
            pass_on(earlier, shared, pending)
    return 0


cdef int take_device_memory(Pending pending, CollectiveCall call) except -1:
    cdef Plan *plan = &call.plan
    cdef bint has_stand_ins = stand_in_size(plan, SEND_DEVICE) + stand_in_size(plan, RECEIVE_DEVICE)
    try:
        return borrow_scratch(pending, call)
    except DriverError as error:
        if plan.reducing_place == HOST and not has_stand_ins:
            return fail_with_error(pending.operation, error)
    if plan.readiness == ABLE:
        decline(plan, NO_SCRATCH, "there was no scratch memory on the device")
    if has_stand_ins:
        drop_stand_ins(plan)
    else:
        count_fallback(NO_SCRATCH, "there was no scratch memory on the device, so the host reduced")
        plan.reducing_place = HOST
    return take_device_memory(pending, call)


cdef void prepare_handover(Plan *plan, gc_stream view_stream) noexcept nogil:
    cdef Context *context = plan.workspaces[<int>place_of_kernels(plan)].context
    if can_queue_in(plan.comm, context, view_stream):
        plan.handover.stream = view_stream
        plan.handover.stream_name = plan.order.stream = place_in_stream(view_stream, context).stream


cdef int set_up(Pending pending, CollectiveCall call) except -1:
    """Marks the streams and takes the memory, on the caller's thread. A driver's failure goes into
    the operation, which must still run, since the other ranks will."""
    cdef Operation *operation = pending.operation
    cdef Plan *plan = &call.plan
    cdef gc_stream view_stream = call.comm_view.stream
    cdef Fault fault
    cdef int result = 0, capture_mode
    if call.error is not None:
        fail_with_error(operation, call.error)
    with nogil:
        capture_mode = relax_capture()
        if plan.is_on_stream:
            plan.order.place = place_in_stream(view_stream, NULL).place
        if not has_failed(operation):
            record_ready_events(<Collective *>operation, view_stream)
        if not has_failed(operation) and not plan.is_small:
            choose_readiness(plan)
        if plan.is_on_stream and plan.readiness == ABLE:
            prepare_handover(plan, view_stream)
        if not has_failed(operation) and plan.readiness != ON_HOST:
            load_kernels(plan)
            upload_layouts(operation, plan)
        if plan.is_small:
            result = open_staging(plan, &fault)
        restore_capture(capture_mode)
    if result < 0:
        fail_with(operation, &fault)
        operation.is_abandoned = True
    elif not has_failed(operation) and (not plan.is_small or plan.flags & NEEDS_SLICES):
        take_device_memory(pending, call)
    return 0


# Keeps many collectives in flight within the scratch pool's limit, by running them in sequence.

@cython.final
cdef class SharedScratch:
    pass


cdef SharedScratch take_shared_scratch(
    object earlier, Context *context, size_t size, const StreamOrder *order,
):
    """`earlier` maps to the scratch of collectives that every rank has started before this one, and
    may be None. The result's `last_user`, if it has one, must finish before the memory is used."""
    cdef SharedScratch shared
    if earlier is not None and would_overdraw(size):
        for shared in list(earlier.values()):
            if shared.context == context and shared.scratch.size >= size:
                return shared
    shared = SharedScratch.__new__(SharedScratch)
    shared.scratch, shared.context = borrow(context, size, order.stream, order.place), context
    return shared


cdef int pass_on(object earlier, SharedScratch shared, Pending user) except -1:
    """Makes it available to later collectives."""
    shared.last_user = user
    # To the end, so that the first is the one that has waited longest.
    earlier.pop(id(shared), None)
    earlier[id(shared)] = shared
    return 0
