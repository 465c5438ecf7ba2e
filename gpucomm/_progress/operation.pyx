"""Operations: their lifetimes and their failures."""

from cpython.ref cimport Py_CLEAR
from libc.stdlib cimport free, malloc
from libc.string cimport memcpy, memset

from gpucomm._base.counters cimport count_message, route_name
from gpucomm._base.log cimport LOG_DEBUG, log, log_level
from gpucomm._base.signals cimport hold_signals, release_signals
from gpucomm._base.threads cimport (
    atomic_add, atomic_exchange, atomic_load, atomic_publish, atomic_store, pthread_atfork,
    pthread_mutex_lock, pthread_mutex_t, pthread_mutex_unlock,
)
from gpucomm._base.varargs cimport va_end, va_list, va_start, vsnprintf
from gpucomm._driver.table cimport driver_error, result_name
from gpucomm._mpi.table cimport mpi
from gpucomm._progress.trace cimport FOR_PEER

import atexit

from mpi4py import MPI

from gpucomm._base.errors import TransferError, UnsupportedError


cdef Operation *new_operation(
    size_t size, Progress (*advance)(Operation *) noexcept nogil, Communicator *comm,
) noexcept nogil:
    # glibc's calloc bypasses the thread's cache, and gcc would make one of a malloc that is
    # cleared from its first byte.
    cdef Operation *operation = <Operation *>malloc(size)
    if operation != NULL:
        memset(<char *>operation + sizeof(advance), 0, size - sizeof(advance))
        operation.advance = advance
        operation.comm = comm
        operation.references = 1
        operation.status = mpi.empty_status
    return operation


cdef void release_operation(Operation *operation) noexcept nogil:
    if atomic_add(&operation.references, -1) == 0:
        free(operation)


cdef int fail(Operation *operation, FailureKind kind, const char *template, ...) noexcept nogil:
    cdef va_list arguments
    if not has_failed(operation):
        operation.failure.kind = kind
        va_start(arguments, template)
        vsnprintf(operation.failure.text, TEXT_SIZE, template, arguments)
        va_end(arguments)
    return -1


cdef int fail_mpi(Operation *operation, int code) noexcept nogil:
    if not has_failed(operation):
        operation.failure.mpi_code = code
    return fail(operation, MPI_FAILURE, "MPI error %d", code)


cdef int fail_with(Operation *operation, const Fault *fault) noexcept nogil:
    if fault.call == NULL:
        return fail_mpi(operation, fault.code)
    if not has_failed(operation):
        operation.failure.fault = fault[0]
    return fail(
        operation, DRIVER_FAILURE, "%s failed with %s (%d)",
        fault.call, result_name(fault.code), fault.code,
    )


cdef object failure_error(const Failure *failure):
    if failure.kind == MPI_FAILURE:
        return MPI.Exception(failure.mpi_code)
    if failure.kind == DRIVER_FAILURE:
        return driver_error(failure.fault)
    kind = UnsupportedError if failure.kind == UNSUPPORTED_FAILURE else TransferError
    error = kind((<const char *>failure.text).decode("utf-8", "replace"))
    if failure.fault.call != NULL:
        error.__cause__ = driver_error(failure.fault)
    return error


cdef void record_transfer(
    Operation *operation, const char *verb, const char *direction, int peer, int route,
    int64_t size,
) noexcept nogil:
    if peer == mpi.proc_null:
        return
    if operation != NULL:
        if has_failed(operation) or operation.is_abandoned or was_cancelled(operation):
            return
    count_message(route, size)
    if log_level < LOG_DEBUG:
        return
    log(
        LOG_DEBUG, "%s %lld bytes %s rank %d by the %s route",
        verb, <long long>size, direction, peer, route_name(route),
    )


cdef bint request_is_over(Operation *operation, Handle *request, Status *status) noexcept nogil:
    cdef int done = 0
    cdef int code = mpi.test(request, &done, status)
    if code != 0:
        fail_mpi(operation, code)
    elif not done:
        operation.activity.obstacles |= FOR_PEER
    return done or code != 0


cdef bint cancellable_is_over(Operation *operation, Handle *request) noexcept nogil:
    if atomic_load(&operation.cancel_wanted) and atomic_exchange(&operation.cancel_wanted, 0):
        mpi.cancel(request)
    return request_is_over(operation, request, &operation.status)


cdef bint was_cancelled(Operation *operation) noexcept nogil:
    cdef int cancelled = 0
    mpi.test_cancelled(&operation.status, &cancelled)
    if cancelled:  # Open MPI may leave an old count, and mpi4py would unpickle that much
        mpi.set_elements(&operation.status, mpi.byte, 0)
    return cancelled


cdef void keep_late_failure(Communicator *comm, const char *text) noexcept nogil:
    if not atomic_load(&comm.has_late_failure):
        memcpy(comm.late_failure, text, TEXT_SIZE)
        atomic_add(&late_failures, 1)
        atomic_store(&comm.has_late_failure, 1)


# Lets go of arrays once the GPU is done with them, though the engine never takes the GIL.

cdef extern from "Python.h":
    int Py_AddPendingCall(int (*call)(void *) noexcept, void *argument) nogil

# An operation's `release_state`.
cdef enum:
    FOR_QUEUE
    TAKEN_ON
    LEFT_BEHIND

cdef pthread_mutex_t release_lock
cdef Operation *release_queue = NULL
cdef int64_t queue_has_entries = 0
cdef bint call_is_pending = False
cdef bint interpreter_is_exiting = False


cdef int pending_call(void *_unused) noexcept:
    global call_is_pending
    pthread_mutex_lock(&release_lock)
    call_is_pending = False
    pthread_mutex_unlock(&release_lock)
    hold_signals()  # what a handler raised inside a destructor would be lost
    run_deferred_releases()
    release_signals()
    return 0


cdef void defer_release(Operation *operation) noexcept nogil:
    global release_queue, call_is_pending
    if atomic_load(&operation.release_state) == TAKEN_ON:
        if atomic_exchange(&operation.release_state, LEFT_BEHIND) == TAKEN_ON:
            return
    atomic_add(&operation.references, 1)
    pthread_mutex_lock(&release_lock)
    operation.next = release_queue
    release_queue = operation
    atomic_store(&queue_has_entries, 1)
    # For programs that complete requests through mpi4py's own Waitall and call us no more.
    if not call_is_pending and not interpreter_is_exiting:
        call_is_pending = Py_AddPendingCall(pending_call, NULL) == 0
    pthread_mutex_unlock(&release_lock)


cdef void take_over_release(Operation *operation) noexcept:
    # If it is queued already, this changes nothing.
    if atomic_load(&operation.release_state) == FOR_QUEUE:
        atomic_publish(&operation.release_state, TAKEN_ON)


cdef void finish_release(Operation *operation) noexcept:
    cdef int64_t fate = atomic_load(&operation.release_state)
    if fate == TAKEN_ON:
        fate = atomic_exchange(&operation.release_state, FOR_QUEUE)
    if fate == LEFT_BEHIND:
        Py_CLEAR(operation.keep_alive)


cdef void run_deferred_releases() noexcept:
    global release_queue
    cdef Operation *operation
    if not atomic_load(&queue_has_entries):
        return
    pthread_mutex_lock(&release_lock)
    cdef Operation *finished = release_queue
    release_queue = NULL
    atomic_store(&queue_has_entries, 0)
    pthread_mutex_unlock(&release_lock)
    while finished != NULL:
        operation, finished = finished, finished.next
        Py_CLEAR(operation.keep_alive)
        release_operation(operation)


cdef void before_fork() noexcept nogil:
    pthread_mutex_lock(&release_lock)


cdef void after_fork() noexcept nogil:
    pthread_mutex_unlock(&release_lock)


def _stop_pending_calls() -> None:
    # mpi4py finalises MPI after the interpreter is gone, and operations may finish until then.
    global interpreter_is_exiting
    pthread_mutex_lock(&release_lock)
    interpreter_is_exiting = True
    pthread_mutex_unlock(&release_lock)


atexit.register(_stop_pending_calls)
pthread_atfork(before_fork, after_fork, after_fork)
