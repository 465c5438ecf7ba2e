"""Operations: their lifetimes and their failures."""

from libc.stdlib cimport free, malloc
from libc.string cimport memset

from gpucomm._base.counters cimport count_message, route_name
from gpucomm._base.log cimport LOG_DEBUG, log, log_level
from gpucomm._base.threads cimport atomic_add, atomic_exchange, atomic_load
from gpucomm._base.varargs cimport va_end, va_list, va_start, vsnprintf
from gpucomm._driver.table cimport driver_error, result_name
from gpucomm._mpi.table cimport mpi
from gpucomm._progress.trace cimport FOR_PEER

from mpi4py import MPI

from gpucomm._base.errors import TransferError, UnsupportedError


cdef Operation *new_operation(
    size_t size, Progress (*advance)(Operation *) noexcept nogil, Channel *channel,
) noexcept nogil:
    # glibc's calloc bypasses the thread's cache, and gcc would make one of a malloc that is
    # cleared from its first byte.
    cdef Operation *operation = <Operation *>malloc(size)
    if operation != NULL:
        memset(<char *>operation + sizeof(advance), 0, size - sizeof(advance))
        operation.advance = advance
        operation.channel = channel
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


cdef int fail_driver(Operation *operation, const Fault *fault) noexcept nogil:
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
    Operation *operation, const char *verb, const char *direction, int peer, Route route,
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
