"""Generalized requests, so that mpi4py's own Waitall, which calls no subclass, waits for us."""

from libc.stdint cimport int64_t
from libc.string cimport memcpy

from gpucomm._base.log cimport LOG_ERROR, log
from gpucomm._base.threads cimport (
    atomic_add, atomic_exchange, atomic_load, atomic_publish, atomic_store,
)
from gpucomm._mpi.table cimport Status, error_of, mpi
from gpucomm._progress.engine cimport FROM_INSIDE_MPI, advance_soon, attend, poll, sweeps, wait_for
from gpucomm._progress.operation cimport MPI_FAILURE, has_failed, release_operation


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
    if not atomic_load(&operation.finished) and polled_at == atomic_load(&sweeps):
        poll(FROM_INSIDE_MPI)
    atomic_publish(&operation.polled_at, atomic_load(&sweeps))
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
