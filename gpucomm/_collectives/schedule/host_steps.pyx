"""Reductions by MPI's own arithmetic, on items in the shape that it needs."""

from libc.stdint cimport uintptr_t
from libc.stdlib cimport calloc, free, malloc
from libc.string cimport memcpy, memmove

from gpucomm._base.threads cimport assert_held
from gpucomm._collectives.algorithms.movements cimport travels_whole
from gpucomm._collectives.plan cimport op_handle
from gpucomm._driver.context cimport let_go_of_context
from gpucomm._kernels.layout cimport Dimension, LayoutData, RunTable, run_holding
from gpucomm._kernels.reduce cimport narrow_on_host, widen_on_host
from gpucomm._message.blocks cimport Block, stored_blocks
from gpucomm._mpi.table cimport mpi, mpi_result, pack_items, unpack_items
from gpucomm._progress.api cimport progress_lock

import traceback

from mpi4py import MPI


cdef int allocate_expanded(
    const Reduction *reduction, Expanded *expanded, int64_t items, Fault *fault,
) noexcept nogil:
    cdef int64_t low = 0, high = items * sizeof(float), last = (items - 1) * reduction.extent
    if not reduction.is_half:
        low = reduction.true_low + min(last, 0)
        high = reduction.true_high + max(last, 0)
        # mpi4py shows a user-defined operation whole extents, from the address on.
        if low < reduction.extent:
            low, high = min(low, 0), max(high, items * reduction.extent)
        low &= ~15
    expanded.allocation = calloc(1, max(high - low, 1))
    expanded.address = <char *>(<uintptr_t>expanded.allocation - low)
    return mpi_result(mpi.err_no_memory, fault) if expanded.allocation == NULL else 0


cdef int expand(
    const Reduction *reduction, char *expanded, const char *packed, int64_t items, Fault *fault,
) noexcept nogil:
    cdef int64_t size = items * reduction.item_size
    if reduction.is_half:
        widen_on_host(reduction.element, <float *>expanded, packed, items)
    elif reduction.is_packed:
        memcpy(expanded, packed, size)
    else:
        return mpi_result(unpack_items(packed, size, expanded, items, reduction.datatype), fault)
    return 0


cdef int contract(
    const Reduction *reduction, char *packed, const char *expanded, int64_t items, Fault *fault,
) noexcept nogil:
    cdef int64_t size = items * reduction.item_size
    if reduction.is_half:
        narrow_on_host(reduction.element, packed, <const float *>expanded, items)
    elif reduction.is_packed:
        memcpy(packed, expanded, size)
    else:
        return mpi_result(pack_items(expanded, items, reduction.datatype, packed, size), fault)
    return 0


cdef inline const char *operand_at(const Sources *operands, int index) noexcept nogil:
    if index == operands.own_index:
        return <const char *><uintptr_t>operands.own
    return <const char *><uintptr_t>(operands.first + index * operands.stride)


cdef int call_function(
    const Reduction *reduction, char *left, char *right, int64_t items, Fault *fault,
) noexcept with gil:
    try:
        (<object>reduction.function)(
            MPI.buffer.fromaddress(<uintptr_t>left, items * reduction.extent),
            MPI.buffer.fromaddress(<uintptr_t>right, items * reduction.extent),
            MPI.Datatype.fromhandle(reduction.datatype),
        )
    except BaseException:
        traceback.print_exc()
        return mpi_result(mpi.err_other, fault)
    return 0


cdef int apply_operation(
    const Reduction *reduction, char *left, char *right, int64_t items, Fault *fault,
) noexcept nogil:
    if reduction.function != NULL:
        return call_function(reduction, left, right, items, fault)
    return mpi_result(
        mpi.reduce_local(left, right, items, reduction.datatype, op_handle(reduction)), fault
    )


cdef int reduce_by_mpi(
    const Reduction *reduction, char *target, const Sources *operands, int64_t items, Fault *fault,
) noexcept nogil:
    assert_held(&progress_lock)
    # MPI's operations write into their right operand, so this folds from the right.
    cdef Expanded left = Expanded(NULL, NULL), right = left
    cdef int index = operands.count - 1
    cdef int result = (
        allocate_expanded(reduction, &left, items, fault)
        or allocate_expanded(reduction, &right, items, fault)
        or expand(reduction, right.address, operand_at(operands, index), items, fault)
    )
    let_go_of_context()
    while result == 0 and index > 0:
        index -= 1
        result = expand(reduction, left.address, operand_at(operands, index), items, fault)
        result = result or apply_operation(reduction, left.address, right.address, items, fault)
    result = result or contract(reduction, target, right.address, items, fault)
    free(left.allocation)
    free(right.allocation)
    return result


# Packs and unpacks a collective's host buffers.

cdef char *item_address(const Piece *view, int64_t item) noexcept nogil:
    cdef int64_t offset = view.layout.offset
    cdef int axis
    for axis in reversed(range(view.layout.rank)):
        offset += item % view.layout.dims[axis].count * view.layout.dims[axis].stride
        item //= view.layout.dims[axis].count
    return view.address + offset


cdef void move_bundle(const Piece *bundle, char *packed, bint is_unpacking) noexcept nogil:
    cdef const RunTable *runs = bundle.layout.runs
    cdef int64_t at = bundle.offset, end = at + bundle.size, run = run_holding(runs, at), size
    cdef char *first = bundle.address + bundle.layout.offset
    cdef char *address
    while at < end:
        address = first + runs.offsets[run] + (at - runs.starts[run])
        size = min(runs.starts[run + 1], end) - at
        memcpy(address if is_unpacking else packed, packed if is_unpacking else address, size)
        packed, at, run = packed + size, at + size, run + 1


cdef void move_view(const Piece *view, char *packed, bint is_unpacking) noexcept nogil:
    """On the host only a bundle has a run table, and it has no dimensions: MPI packs datatypes."""
    cdef const LayoutData *layout = view.layout
    if layout.runs != NULL:
        move_bundle(view, packed, is_unpacking)
        return
    cdef Dimension inner = layout.dims[layout.rank - 1] if layout.rank else Dimension(1, 0)
    cdef int64_t item = view.offset // layout.item_size, skipped = view.offset % layout.item_size
    cdef int64_t left = view.size, left_in_row = 0, size
    cdef char *address = NULL
    while left > 0:
        if left_in_row == 0:
            address, left_in_row = item_address(view, item), inner.count - item % inner.count
        else:
            address += inner.stride
        size = min(left, layout.item_size - skipped)
        if is_unpacking:
            memcpy(address + skipped, packed, size)
        else:
            memcpy(packed, address + skipped, size)
        packed, left, skipped = packed + size, left - size, 0
        item, left_in_row = item + 1, left_in_row - 1


cdef void copy_on_host(const Piece *target, const Piece *source) noexcept nogil:
    if target.layout != NULL:
        move_view(target, source.address, True)
    elif source.layout != NULL:
        move_view(source, target.address, False)
    else:
        memmove(target.address, source.address, source.size)


cdef int open_mirrors(const Plan *plan, Side *side, Fault *fault) noexcept nogil:
    assert_held(&progress_lock)
    cdef Block *block
    cdef char *mirror
    cdef int index, result
    for index in range(stored_blocks(side)):
        block = &side.blocks[index]
        if block.count == 0 or block.is_mirrored or travels_whole(plan, block):
            continue
        mirror = <char *>malloc(block.size)
        if mirror == NULL:
            return mpi_result(mpi.err_no_memory, fault)
        block.origin, block.address, block.is_mirrored = block.address, mirror, True
        if side != plan.send:
            continue
        result = mpi_result(
            pack_items(block.origin, block.count, block.datatype, mirror, block.size), fault
        )
        if result != 0:
            return result
    return 0


cdef int close_mirrors(Side *side, bint write_back, Fault *fault) noexcept nogil:
    assert_held(&progress_lock)
    cdef Block *block
    cdef int index, result = 0
    for index in range(stored_blocks(side)):
        block = &side.blocks[index]
        if not block.is_mirrored:
            continue
        if write_back and result == 0:
            result = mpi_result(unpack_items(
                block.address, block.size, block.origin, block.count, block.datatype
            ), fault)
        free(block.address)
        block.address, block.is_mirrored = block.origin, False
    return result
