"""Generalized requests, so that mpi4py's own Waitall, which calls no subclass, waits for us."""

cimport cython
from cpython.object cimport Py_TYPE
from libc.stdint cimport int64_t
from libc.stdlib cimport free, malloc
from libc.string cimport memcpy

from gpucomm._base.log cimport LOG_ERROR, log
from gpucomm._base.threads cimport (
    acquire, atomic_add, atomic_exchange, atomic_load, atomic_publish, atomic_store, release,
)
from gpucomm._mpi.internals cimport keep_in, kept_in, request_fields
from gpucomm._mpi.table cimport Handle, Status, error_of, mpi
from gpucomm._progress.engine cimport (
    FROM_CALL, FROM_INSIDE_MPI, active_operations, advance_soon, attend, leave_unobserved, passes,
    poll, progress_lock, spin, wait_for, wait_native,
)
from gpucomm._progress.operation cimport (
    MPI_FAILURE, failure_error, finish_release, has_failed, release_operation,
)

from mpi4py import MPI

from gpucomm._mpi import workarounds


cdef int query(void *state, Status *status) noexcept nogil:
    cdef Operation *operation = <Operation *>state
    cdef int code = 0
    if operation.failure.kind == MPI_FAILURE:
        code = operation.failure.mpi_code
    elif has_failed(operation):
        code = mpi.err_other
        # An MPI error code cannot carry the cause.
        if not atomic_exchange(&operation.claimed, 1):
            log(LOG_ERROR, "a request failed: %s", operation.failure.text)
    memcpy(status, &operation.status, mpi.status_size)
    error_of(status)[0] = code
    return code


cdef int free_state(void *state) noexcept nogil:
    # Open MPI's main branch can call this twice, when completing races with freeing.
    if not atomic_exchange(&(<Operation *>state).grequest_is_freed, 1):
        release_operation(<Operation *>state)
    return 0


cdef int cancel(void *state, int _complete) noexcept nogil:
    # Until the operation is advanced, its receive stays posted and may take a later one's message.
    cdef Operation *operation = <Operation *>state
    if not atomic_load(&operation.finished):
        atomic_store(&operation.cancel_wanted, 1)
        advance_soon(operation)
    return 0


cdef int poll_request(void *state, Status *_status) noexcept nogil:
    # MPICH polls every request of a Testall, and one sweep serves them all.
    cdef Operation *operation = <Operation *>state
    cdef int64_t polled_at = atomic_load(&operation.polled_at)
    if not atomic_load(&operation.finished):
        attend(operation, FROM_INSIDE_MPI)
    if not atomic_load(&operation.finished) and polled_at == atomic_load(&passes):
        poll(FROM_INSIDE_MPI)
    atomic_publish(&operation.polled_at, atomic_load(&passes))
    return 0


cdef int wait_requests(int count, void **states, double _timeout, Status *_status) noexcept nogil:
    cdef int index
    for index in range(count):
        wait_for(<Operation *>states[index], FROM_INSIDE_MPI)
    return 0


cdef int attach_grequest(Operation *operation) noexcept nogil:
    cdef int code
    if mpi.polled_grequest_start != NULL:
        code = mpi.polled_grequest_start(
            query, free_state, cancel, poll_request, wait_requests, operation, &operation.grequest
        )
    else:
        code = mpi.grequest_start(query, free_state, cancel, operation, &operation.grequest)
    if code == 0:
        operation.has_grequest = True
        atomic_add(&operation.references, 1)
    return code


@cython.final
@cython.freelist(32)
cdef class Pending:
    """A request's operation."""

    def __dealloc__(self):
        if self.operation != NULL:
            finish_release(self.operation)
            release_operation(self.operation)

    @property
    def is_finished(self) -> bool:
        return atomic_load(&self.operation.finished) != 0

    def wait(self) -> None:
        with nogil:
            wait_for(self.operation, FROM_CALL)

    def leave(self) -> bool:
        """For a request that is freed. False if it has finished: `error` then has its failure."""
        cdef bint is_open
        with nogil:
            acquire(&progress_lock)
            is_open = not atomic_load(&self.operation.finished)
            if is_open:
                leave_unobserved(self.operation)
            release(&progress_lock)
        return is_open

    def has_mpi_error(self) -> bool:
        cdef Operation *operation = self.operation
        return atomic_load(&operation.finished) and has_failed(operation) and self.error() is None

    def error(self) -> Exception | None:
        """Once it is complete: its failure, unless MPI's error code says as much."""
        if has_failed(self.operation) and self.operation.failure.kind != MPI_FAILURE:
            return failure_error(&self.operation.failure)
        return None


# Going through Python's call machinery would cost as much as the MPI call.
cdef extern from *:
    """
    #define allocate(type, arguments) ((type)->tp_new((type), (arguments), NULL))
    """
    object allocate(PyTypeObject *type, tuple arguments)

cdef object Request = MPI.Request
# By the address of what mpi4py keeps in a request, with no reference: each link removes itself.
cdef dict linked = {}


@cython.final
@cython.internal
cdef class PendingLink:
    cdef size_t key
    cdef object pending

    def __dealloc__(self):
        if linked.get(self.key) == <size_t><void *>self:
            del linked[self.key]


cdef object new_request():
    return allocate(<PyTypeObject *>Request, ())


cdef void set_pending(request, pending) noexcept:
    keep_in(request, &request_fields, pending)


cdef object link_pending(request, pending):
    global linked_type
    kept = kept_in(request, &request_fields)
    cdef PendingLink link = PendingLink.__new__(PendingLink)
    link.key, link.pending, linked_type = <size_t><void *>kept, pending, Py_TYPE(kept)
    linked[link.key] = <size_t><void *>link
    return link


cdef object linked_pending(kept):
    address = linked.get(<size_t><void *>kept)
    return None if address is None else (<PendingLink><void *><size_t>address).pending


# MPI_Wait and MPI_Waitall for requests that need nothing from mpi4py, with no GIL throughout.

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


cdef void progress_until_complete(const void *slot) noexcept nogil:
    """Returns early once the engine has no work, since MPI's own wait will then do."""
    cdef Handle request = 0
    cdef Status status
    cdef int idle_passes = 0, done = 0
    copy_request(&request, slot)
    while atomic_load(&active_operations):
        if mpi.request_status(request, &done, &status) != 0 or done:
            return
        spin(FROM_CALL, &idle_passes)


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

    # One by one, in order: testing them all at every pass would take quadratic time.
    for index in range(count):
        if awaited[index].operation != NULL:
            wait_for(awaited[index].operation, FROM_CALL)
    for index in range(count):
        if awaited[index].operation == NULL:
            progress_until_complete(awaited[index].slot)
        copy_request(requests + index * mpi.request_size, awaited[index].slot)
    code = mpi.wait_all(count, requests, statuses)
    for index in range(count):
        copy_request(awaited[index].slot, requests + index * mpi.request_size)
    if statuses != room:
        free(statuses)
    return code
