"""Readies a collective: its place in the buffers' streams, its kernels and its scratch."""

from libc.stdint cimport int64_t
from libc.string cimport memset

from gpucomm._base.counters cimport count_fallback
from gpucomm._collectives.algorithms.overlap cimport snapshot_size
from gpucomm._collectives.algorithms.staging cimport open_staging
from gpucomm._collectives.collective cimport Collective, needs_of
from gpucomm._collectives.loans cimport Loan, pass_on, take_loan
from gpucomm._collectives.plan cimport (
    HOST, NEEDS_SCHEDULE, NEEDS_SLICES, RECEIVE_DEVICE, SEND_DEVICE, Place, Plan, Workspace,
    involves_gpu, is_reduction,
)
from gpucomm._collectives.schedule.runner cimport Needs
from gpucomm._driver.context cimport Context, relax_capture, restore_capture
from gpucomm._driver.pointer cimport is_on_device, query_memory
from gpucomm._driver.table cimport Fault, driver_error, gc_stream
from gpucomm._kernels.module cimport why_no_kernels
from gpucomm._message.blocks cimport Side
from gpucomm._message.message cimport Buffer
from gpucomm._progress.events cimport bind_to_stream, mark_stream
from gpucomm._progress.operation cimport Operation, fail_driver, fail_mpi, has_failed

from gpucomm._base.errors import DriverError

# The names of failed driver calls, since a failure points at its call's name.
cdef dict call_names = {}


cdef bint needs_equipment(Call call) noexcept:
    cdef gc_stream stream = call.endpoint.stream
    if call.plan.is_small and call.plan.flags & NEEDS_SCHEDULE or call.error is not None:
        return True
    return involves_gpu(call.plan.send, stream) or involves_gpu(call.plan.receive, stream)


cdef void mark_streams(Collective *collective, gc_stream view_stream) noexcept nogil:
    cdef Operation *operation = &collective.operation
    cdef Plan *plan = collective.plan
    cdef Context *marked_context = NULL
    cdef gc_stream marked_stream = NULL
    cdef Side *side
    cdef Buffer buffer
    cdef int place
    for place in range(<int>HOST):
        side = plan.receive if place == RECEIVE_DEVICE else plan.send
        if not involves_gpu(side, view_stream) or place == SEND_DEVICE and plan.is_in_place:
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
            if mark_stream(operation, buffer.stream, &collective.gates[place]) < 0:
                return
            marked_context, marked_stream = operation.context, buffer.stream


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
            count_fallback(reason)


cdef int fail_with(Operation *operation, error) except -1:
    cdef bytes name = call_names.setdefault(error.call, error.call.encode())
    cdef Fault fault
    fault.call, fault.code = name, error.code
    fail_driver(operation, &fault)
    return 0


cdef int borrow_scratch(Pending pending, Call call) except -1:
    cdef Collective *collective = <Collective *>pending.operation
    cdef Needs needs = needs_of(&call.plan)
    cdef Workspace *workspace
    cdef Loan loan
    cdef Fault fault
    cdef int64_t size, extra
    cdef int place
    # Waiting for an earlier collective is safe only if every rank has called that one first.
    earlier = call.endpoint.family.loans if call.plan.must_agree else None
    loans = {}
    for place in range(<int>HOST):
        workspace, size = &call.plan.workspaces[place], needs.tracks * needs.per_track[place]
        extra = snapshot_size(&call.plan, <Place>place)
        if size + extra:
            loan = loans[place] = take_loan(earlier, workspace.context, size + extra)
            if earlier is not None:
                earlier.pop(id(loan), None)  # or the other place might get the same
            workspace.address = loan.scratch.address
            workspace.snapshot = loan.scratch.address + size
            if query_memory(workspace.address, &workspace.memory, &fault) < 0:
                raise driver_error(fault)
    call.loans = []
    for place, loan in loans.items():
        call.loans += [loan, loan.last_user]
        if loan.last_user is not None:
            collective.predecessors[place] = loan.last_user.operation
        if earlier is not None:
            pass_on(earlier, loan, pending)
    return 0


cdef int take_device_memory(Pending pending, Call call) except -1:
    try:
        return borrow_scratch(pending, call)
    except DriverError as error:
        if call.plan.reducing_place == HOST:
            return fail_with(pending.operation, error)
    count_fallback("there was no scratch memory on the device, so the host reduced")
    call.plan.reducing_place = HOST
    return take_device_memory(pending, call)


cdef int equip(Pending pending, Call call) except -1:
    cdef Operation *operation = pending.operation
    cdef Plan *plan = &call.plan
    cdef gc_stream view_stream = call.endpoint.stream
    cdef int code = 0, capture_mode
    if call.error is not None:
        fail_with(operation, call.error)
    with nogil:
        capture_mode = relax_capture()
        if not has_failed(operation):
            mark_streams(<Collective *>operation, view_stream)
        if not has_failed(operation):
            load_kernels(plan)
        if plan.is_small:
            code = open_staging(plan)
        restore_capture(capture_mode)
    if code != 0:
        fail_mpi(operation, code)
        operation.is_abandoned = True
    elif not has_failed(operation) and (not plan.is_small or plan.flags & NEEDS_SLICES):
        take_device_memory(pending, call)
    return 0
