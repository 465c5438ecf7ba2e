"""Reductions by MPI's own arithmetic, on items in the shape that it needs."""

from libc.stdint cimport uintptr_t
from libc.stdlib cimport calloc, free
from libc.string cimport memcpy

from gpucomm._collectives.plan cimport op_handle
from gpucomm._driver.context cimport let_go_of_context
from gpucomm._kernels.reduce cimport narrow_on_host, widen_on_host
from gpucomm._mpi.table cimport mpi, pack_items, unpack_items

import traceback

from mpi4py import MPI


cdef int allocate_expanded(
    const Reduction *reduction, Expanded *expanded, int64_t items,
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
    return mpi.err_no_memory if expanded.allocation == NULL else 0


cdef int expand(
    const Reduction *reduction, char *expanded, const char *packed, int64_t items,
) noexcept nogil:
    cdef int64_t size = items * reduction.item_size
    if reduction.is_half:
        widen_on_host(reduction.element, <float *>expanded, packed, items)
    elif reduction.is_packed:
        memcpy(expanded, packed, size)
    else:
        return unpack_items(packed, size, expanded, items, reduction.datatype)
    return 0


cdef int contract(
    const Reduction *reduction, char *packed, const char *expanded, int64_t items,
) noexcept nogil:
    cdef int64_t size = items * reduction.item_size
    if reduction.is_half:
        narrow_on_host(reduction.element, packed, <const float *>expanded, items)
    elif reduction.is_packed:
        memcpy(packed, expanded, size)
    else:
        return pack_items(expanded, items, reduction.datatype, packed, size)
    return 0


cdef inline const char *operand_at(const Sources *operands, int index) noexcept nogil:
    if index == operands.own_index:
        return <const char *><uintptr_t>operands.own
    return <const char *><uintptr_t>(operands.first + index * operands.stride)


cdef int call_function(
    const Reduction *reduction, char *left, char *right, int64_t items,
) noexcept with gil:
    try:
        (<object>reduction.function)(
            MPI.buffer.fromaddress(<uintptr_t>left, items * reduction.extent),
            MPI.buffer.fromaddress(<uintptr_t>right, items * reduction.extent),
            MPI.Datatype.fromhandle(reduction.datatype),
        )
    except BaseException:
        traceback.print_exc()
        return mpi.err_other
    return 0


cdef int combine(const Reduction *reduction, char *left, char *right, int64_t items) noexcept nogil:
    if reduction.function != NULL:
        return call_function(reduction, left, right, items)
    return mpi.reduce_local(left, right, items, reduction.datatype, op_handle(reduction))


cdef int reduce_by_mpi(
    const Reduction *reduction, char *target, const Sources *operands, int64_t items,
) noexcept nogil:
    # MPI's operations write into their right operand, so this folds from the right.
    cdef Expanded left = Expanded(NULL, NULL), right = left
    cdef int index = operands.count - 1
    cdef int code = (
        allocate_expanded(reduction, &left, items) or allocate_expanded(reduction, &right, items)
        or expand(reduction, right.address, operand_at(operands, index), items)
    )
    let_go_of_context()
    while code == 0 and index > 0:
        index -= 1
        code = expand(reduction, left.address, operand_at(operands, index), items)
        code = code or combine(reduction, left.address, right.address, items)
    code = code or contract(reduction, target, right.address, items)
    free(left.allocation)
    free(right.allocation)
    return code
