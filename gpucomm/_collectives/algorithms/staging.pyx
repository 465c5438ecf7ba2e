"""Small collectives: one copy down, MPI's own call, and one copy up."""

from libc.stdint cimport int64_t, uintptr_t
from libc.stdlib cimport calloc, free

from gpucomm._base.counters cimport ROUTE_INLINE, count_message
from gpucomm._collectives.plan cimport HOST, Staging, is_reduction, is_staged
from gpucomm._collectives.schedule.host_steps cimport Expanded, allocate_expanded, contract, expand
from gpucomm._collectives.schedule.segment cimport (
    DELIVER, GATHER, Piece, copy, part_of, readable, whole_of, writable,
)
from gpucomm._memory.pinned cimport POOL_SMALL, return_slot, slot_size, take_slot
from gpucomm._message.blocks cimport Side
from gpucomm._mpi.collectives cimport BCAST, EXSCAN, REDUCE_SCATTER, REDUCE_SCATTER_BLOCK
from gpucomm._mpi.table cimport mpi


cdef inline Staging *staging_of(const Plan *plan, const Side *side) noexcept nogil:
    return <Staging *>&plan.staging[side == plan.receive]


cdef int stage(Plan *plan, Side *side) noexcept nogil:
    cdef Staging *staging = staging_of(plan, side)
    cdef Piece whole = whole_of(plan, side)
    cdef Expanded expanded = Expanded(NULL, NULL)
    cdef int code = 0
    if whole.place != HOST and whole.size <= <int64_t>slot_size(POOL_SMALL):
        if plan.workspaces[<int>whole.place].context != NULL:
            staging.slot = take_slot(POOL_SMALL, plan.workspaces[<int>whole.place].context)
    if staging.slot != NULL:
        staging.packed = staging.slot.address
    else:
        staging.packed = <char *>calloc(1, whole.size + 1)
    if staging.packed == NULL:
        return mpi.err_no_memory
    cdef char *address = staging.packed
    if is_reduction(plan.kind) and whole.size:
        if plan.reduction.is_half or not plan.reduction.is_packed:
            code = allocate_expanded(
                &plan.reduction, &expanded, whole.size // plan.reduction.item_size
            )
            staging.allocation = expanded.allocation
            address = staging.expanded = expanded.address
    if side == plan.receive or plan.kind == BCAST:
        plan.arguments.receive.address = <uintptr_t>address
    else:
        plan.arguments.send.address = <uintptr_t>address
    return code


cdef int open_staging(Plan *plan) noexcept nogil:
    cdef int code = stage(plan, plan.receive) if is_staged(plan, plan.receive) else 0
    if code == 0 and not plan.is_in_place and is_staged(plan, plan.send):
        code = stage(plan, plan.send)
    return code


cdef void close_staging(Plan *plan) noexcept nogil:
    cdef int index
    for index in range(2):
        if plan.staging[index].slot != NULL:
            return_slot(plan.staging[index].slot)
        else:
            free(plan.staging[index].packed)
        free(plan.staging[index].allocation)


cdef Piece input_of(const Plan *plan) noexcept nogil:
    return whole_of(plan, plan.send if is_staged(plan, plan.send) else NULL)


cdef Piece output_of(const Plan *plan) noexcept nogil:
    cdef Piece whole = whole_of(plan, plan.receive if is_staged(plan, plan.receive) else NULL)
    cdef const int64_t *starts = plan.reduction.starts
    cdef int rank = plan.channel.rank
    if plan.kind == REDUCE_SCATTER:
        return part_of(whole, 0, (starts[rank + 1] - starts[rank]) * plan.reduction.item_size)
    if plan.kind == REDUCE_SCATTER_BLOCK:
        return part_of(whole, 0, plan.receive.block_size)
    return part_of(whole, 0, 0) if plan.kind == EXSCAN and rank == 0 else whole


cdef void write_download(Segment *segment) noexcept nogil:
    cdef Piece source = input_of(segment.plan)
    cdef char *packed = staging_of(segment.plan, segment.plan.send).packed
    cdef Piece target = Piece(HOST, packed, source.size, NULL, NULL, 0)
    copy(segment, GATHER, target, readable(segment, source))


cdef void write_upload(Segment *segment) noexcept nogil:
    cdef Piece target = output_of(segment.plan)
    cdef char *packed = staging_of(segment.plan, segment.plan.receive).packed
    cdef Piece source = Piece(HOST, packed, target.size, NULL, NULL, 0)
    copy(segment, DELIVER, writable(segment, target), source)


cdef int convert_input(Plan *plan) noexcept nogil:
    cdef Staging *staging = staging_of(plan, plan.send)
    cdef Piece source = input_of(plan)
    if source.place != HOST:
        count_message(ROUTE_INLINE, source.size)
    if source.size == 0 or staging.allocation == NULL:
        return 0
    return expand(
        &plan.reduction, staging.expanded, staging.packed, source.size // plan.reduction.item_size
    )


cdef int convert_output(Plan *plan) noexcept nogil:
    cdef Staging *staging = staging_of(plan, plan.receive)
    cdef Piece target = output_of(plan)
    if target.place != HOST and target.size:
        count_message(ROUTE_INLINE, target.size)
    if target.size == 0 or staging.allocation == NULL:
        return 0
    return contract(
        &plan.reduction, staging.packed, staging.expanded, target.size // plan.reduction.item_size
    )
