"""Moves bytes into and out of host buffers of any datatype.

A message to oneself does it: unlike MPI_Unpack, that may end inside an item of a derived type.
"""

from libc.stdlib cimport free, malloc
from libc.string cimport memcpy

from gpucomm._message.message cimport LAYOUT_BYTES
from gpucomm._mpi.table cimport STANDARD, Status, mpi, post_receive, send_now

from mpi4py import MPI

cdef Handle loopback


cdef int prepare_repacking() except -1:
    global loopback, mebibyte_type
    loopback = MPI.Intracomm.Split(MPI.COMM_SELF).handle
    mebibyte_type = MPI.BYTE.Create_contiguous(1 << 20).Commit().handle
    return 0


cdef void end_repacking() noexcept nogil:
    cdef Handle datatype = mebibyte_type
    mpi.type_free(&datatype)


cdef int send_to_self(
    const char *source, int64_t source_count, Handle source_type,
    char *target, int64_t target_count, Handle target_type,
) noexcept nogil:
    cdef Handle request = 0
    cdef Status status
    cdef int code = post_receive(target, target_count, target_type, 0, 0, loopback, &request)
    if code != 0:
        return code
    code = send_now(STANDARD, source, source_count, source_type, 0, 0, loopback)
    if code != 0:
        mpi.cancel(&request)
    return mpi.wait(&request, &status) or code


cdef int unpack(const Buffer *target, const char *source, int64_t size) noexcept nogil:
    if target.layout != LAYOUT_BYTES:
        return send_to_self(source, size, mpi.byte, target.address, target.count, target.datatype)
    if size > 0:
        memcpy(target.address, source, size)
    return 0


cdef int peek(const Buffer *source, char *target, int64_t size) noexcept nogil:
    if source.layout == LAYOUT_BYTES:
        memcpy(target, source.address, size)
        return 0
    cdef int64_t item_size = source.size // source.count
    cdef int64_t items = (size + item_size - 1) // item_size
    cdef char *packed = <char *>malloc(items * item_size)
    if packed == NULL:
        return mpi.err_other
    cdef int code = send_to_self(
        source.address, items, source.datatype, packed, items * item_size, mpi.byte
    )
    if code == 0:
        memcpy(target, packed, size)
    free(packed)
    return code
