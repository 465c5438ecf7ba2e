"""Moves bytes into and out of host buffers of any datatype."""

from libc.stdint cimport uintptr_t
from libc.stdlib cimport free, malloc
from libc.string cimport memcpy

from gpucomm._message.message cimport LAYOUT_BYTES
from gpucomm._mpi.table cimport mpi, pack_items, unpack_items

from mpi4py import MPI


cdef int prepare_repacking() except -1:
    global mebibyte_type
    mebibyte_type = MPI.BYTE.Create_contiguous(1 << 20).Commit().handle
    return 0


cdef void end_repacking() noexcept nogil:
    cdef Handle datatype = mebibyte_type
    mpi.type_free(&datatype)


cdef int unpack_part_of_item(
    const Buffer *target, int64_t index, const char *source, int64_t size,
) noexcept nogil:
    """MPI unpacks only whole items, so the rest of this one is given what it holds already."""
    cdef int64_t item_size = target.size // target.count, lower_bound = 0, extent = 0
    cdef char *packed = <char *>malloc(item_size)
    if packed == NULL:
        return mpi.err_no_memory
    cdef int code = mpi.type_extent(target.datatype, &lower_bound, &extent)
    cdef char *item = <char *>(<uintptr_t>target.address + index * extent)
    code = code or pack_items(item, 1, target.datatype, packed, item_size)
    memcpy(packed, source, size)
    code = code or unpack_items(packed, item_size, item, 1, target.datatype)
    free(packed)
    return code


cdef int unpack(const Buffer *target, const char *source, int64_t size) noexcept nogil:
    if size == 0:
        return 0
    if target.layout == LAYOUT_BYTES:
        memcpy(target.address, source, size)
        return 0
    cdef int64_t item_size = target.size // target.count
    cdef int64_t items = size // item_size, whole = items * item_size
    cdef int code = 0
    if items:
        code = unpack_items(source, whole, target.address, items, target.datatype)
    if code == 0 and whole < size:
        code = unpack_part_of_item(target, items, source + whole, size - whole)
    return code


cdef int peek(const Buffer *source, char *target, int64_t size) noexcept nogil:
    if source.layout == LAYOUT_BYTES:
        memcpy(target, source.address, size)
        return 0
    cdef int64_t item_size = source.size // source.count
    cdef int64_t items = (size + item_size - 1) // item_size
    if items * item_size == size:
        return pack_items(source.address, items, source.datatype, target, size)
    cdef char *packed = <char *>malloc(items * item_size)
    if packed == NULL:
        return mpi.err_no_memory
    cdef int code = pack_items(source.address, items, source.datatype, packed, items * item_size)
    if code == 0:
        memcpy(target, packed, size)
    free(packed)
    return code
