"""MPI_Wait and MPI_Waitall for requests that need nothing from mpi4py, with no GIL throughout."""

from libc.stdlib cimport free, malloc
from libc.string cimport memcpy

from gpucomm._base.threads cimport atomic_load
from gpucomm._mpi.table cimport Handle, Status, mpi
from gpucomm._progress.engine cimport FROM_CALL, active_operations, spin, wait_for, wait_native

from mpi4py import MPI

from gpucomm._mpi import workarounds

cdef enum:
    FEW = 16

cdef bint waitall_may_hang = workarounds.WAITALL_HANGS_AFTER_FAILURE
cdef int error_in_status = MPI.ERR_IN_STATUS


cdef int wait_for_one(const Awaited *awaited) noexcept nogil:
    cdef Status status
    if awaited.operation != NULL:
        wait_for(awaited.operation, FROM_CALL)
    return wait_native(<Handle *>awaited.slot, &status)


cdef inline void copy_request(void *target, const void *source) noexcept nogil:
    if mpi.request_size == sizeof(int):
        memcpy(target, source, sizeof(int))
    else:
        memcpy(target, source, sizeof(Handle))


cdef void turn_engine_until_complete(const void *slot) noexcept nogil:
    """Returns early once the engine has no work, since MPI's own wait will then do."""
    cdef Handle request = 0
    cdef Status status
    cdef int idle_turns = 0, done = 0
    copy_request(&request, slot)
    while atomic_load(&active_operations):
        if mpi.request_status(request, &done, &status) != 0 or done:
            return
        spin(FROM_CALL, &idle_turns)


cdef int wait_for_each(const Awaited *awaited, int count) noexcept nogil:
    cdef int index, code = 0
    for index in range(count):
        if wait_for_one(&awaited[index]) != 0:
            code = error_in_status
    return code


cdef int wait_for_all(const Awaited *awaited, int count) noexcept nogil:
    if waitall_may_hang:
        return wait_for_each(awaited, count)
    # First MPI's array of statuses, and then its array of handles.
    cdef Status room[2 * FEW]
    cdef Status *statuses = room
    cdef int index, code
    if count > FEW:
        statuses = <Status *>malloc(count * (sizeof(Status) + sizeof(Handle)))
        if statuses == NULL:
            return mpi.err_other
    cdef char *requests = <char *>(statuses + count)

    # One by one, in order: testing them all at every turn would take quadratic time.
    for index in range(count):
        if awaited[index].operation != NULL:
            wait_for(awaited[index].operation, FROM_CALL)
    for index in range(count):
        if awaited[index].operation == NULL:
            turn_engine_until_complete(awaited[index].slot)
        copy_request(requests + index * mpi.request_size, awaited[index].slot)
    code = mpi.wait_all(count, requests, statuses)
    for index in range(count):
        copy_request(awaited[index].slot, requests + index * mpi.request_size)
    if statuses != room:
        free(statuses)
    return code
