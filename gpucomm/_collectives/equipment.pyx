"""Readies a collective: its place in the buffers' streams, its kernels and its scratch."""

from libc.stdint cimport int64_t
from libc.string cimport memset

from gpucomm._base.counters cimport count_fallback
from gpucomm._collectives.collective cimport needs_of
from gpucomm._collectives.plan cimport (
    HOST, NEEDS_SCHEDULE, NEEDS_SLICES, RECEIVE_DEVICE, SEND_DEVICE, Place, Plan, Workspace,
    is_reduction,
)
from gpucomm._collectives.schedule cimport Needs
from gpucomm._collectives.staging cimport open_staging
from gpucomm._driver.context cimport Context, relax_capture, restore_capture
from gpucomm._driver.pointer cimport is_on_device, query_memory
from gpucomm._driver.table cimport Fault, driver_error
from gpucomm._kernels.module cimport why_no_kernels
from gpucomm._memory.scratch cimport Scratch, borrow
from gpucomm._message.message cimport Buffer
from gpucomm._transport.gpu cimport bind_to_stream, mark_stream
from gpucomm._transport.operation cimport (
    TRANSFER_FAILURE, Operation, fail, fail_mpi, has_failed,
)

from gpucomm._base.errors import DriverError


cdef bint needs_equipment(Call call) noexcept:
    cdef gc_stream stream = call.endpoint.stream
    if call.plan.is_small and call.plan.flags & NEEDS_SCHEDULE:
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


cdef int borrow_scratch(Call call) except -1:
    cdef Needs needs = needs_of(&call.plan)
    cdef Workspace *workspace
    cdef Scratch scratch
    cdef Fault fault
    cdef int64_t size
    cdef int place
    call.loans = []
    for place in range(<int>HOST):
        workspace, size = &call.plan.workspaces[place], needs.tracks * needs.per_track[place]
        if size:
            scratch = borrow(workspace.context, size)
            call.loans.append(scratch)
            workspace.address = scratch.address
            if query_memory(scratch.address, &workspace.memory, &fault) < 0:
                raise driver_error(fault)
    return 0


cdef int take_device_memory(Operation *operation, Call call) except -1:
    try:
        return borrow_scratch(call)
    except DriverError as error:
        if call.plan.reducing_place == HOST:
            text = str(error).encode()
            fail(operation, TRANSFER_FAILURE, "no scratch memory: %s", <const char *>text)
            return 0
    count_fallback("there was no scratch memory on the device, so the host reduced")
    call.plan.reducing_place = HOST
    return take_device_memory(operation, call)


cdef int equip(Collective *collective, Call call) except -1:
    cdef Operation *operation = &collective.operation
    cdef Plan *plan = &call.plan
    cdef gc_stream view_stream = call.endpoint.stream
    cdef int code = 0, capture_mode
    with nogil:
        capture_mode = relax_capture()
        mark_streams(collective, view_stream)
        if not has_failed(operation):
            load_kernels(plan)
        if plan.is_small:
            code = open_staging(plan)
        restore_capture(capture_mode)
    if code != 0:
        fail_mpi(operation, code)
        operation.is_abandoned = True
    elif not has_failed(operation) and takes_scratch(plan):
        take_device_memory(operation, call)
    return 0


cdef inline bint takes_scratch(const Plan *plan) noexcept:
    return not plan.is_small or plan.flags & NEEDS_SLICES
