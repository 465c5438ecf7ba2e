"""Packs and unpacks a collective's host buffers."""

from libc.stdint cimport int64_t
from libc.stdlib cimport free, malloc
from libc.string cimport memcpy, memmove

from gpucomm._collectives.algorithms.movements cimport travels_whole
from gpucomm._kernels.layout cimport Dimension, LayoutData
from gpucomm._message.blocks cimport Block, stored_blocks
from gpucomm._mpi.table cimport mpi, pack_items, unpack_items


cdef char *item_address(const Piece *view, int64_t item) noexcept nogil:
    cdef int64_t offset = view.layout.offset
    cdef int axis
    for axis in reversed(range(view.layout.rank)):
        offset += item % view.layout.dims[axis].count * view.layout.dims[axis].stride
        item //= view.layout.dims[axis].count
    return view.address + offset


cdef void move_view(const Piece *view, char *packed, bint is_unpacking) noexcept nogil:
    """A host view's items are single runs, since only datatypes have irregular ones."""
    cdef const LayoutData *layout = view.layout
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


cdef int open_mirrors(const Plan *plan, Side *side) noexcept nogil:
    cdef Block *block
    cdef char *mirror
    cdef int index, code
    for index in range(stored_blocks(side)):
        block = &side.blocks[index]
        if block.count == 0 or block.is_mirrored or travels_whole(plan, block):
            continue
        mirror = <char *>malloc(block.size)
        if mirror == NULL:
            return mpi.err_no_memory
        block.origin, block.address, block.is_mirrored = block.address, mirror, True
        if side != plan.send:
            continue
        code = pack_items(block.origin, block.count, block.datatype, mirror, block.size)
        if code != 0:
            return code
    return 0


cdef int close_mirrors(Side *side, bint write_back) noexcept nogil:
    cdef Block *block
    cdef int index, code = 0
    for index in range(stored_blocks(side)):
        block = &side.blocks[index]
        if not block.is_mirrored:
            continue
        if write_back and code == 0:
            code = unpack_items(
                block.address, block.size, block.origin, block.count, block.datatype
            )
        free(block.address)
        block.address, block.is_mirrored = block.origin, False
    return code
