from cpython.object cimport PyObject
from libc.stdint cimport int64_t, uint64_t

from gpucomm._base.counters cimport Route
from gpucomm._driver.context cimport Context
from gpucomm._driver.table cimport GC_OUT_OF_MEMORY, Fault, gc_event
from gpucomm._mpi.table cimport Handle, Status
from gpucomm._progress.communicator cimport Channel
from gpucomm._progress.trace cimport Activity
from gpucomm._progress.wire cimport TEXT_SIZE, Note


cdef enum FailureKind:
    NO_FAILURE
    MPI_FAILURE
    DRIVER_FAILURE
    TRANSFER_FAILURE
    UNSUPPORTED_FAILURE


cdef struct Failure:
    FailureKind kind
    int mpi_code
    Fault fault  # zero unless the driver is the cause
    char text[TEXT_SIZE]


cdef enum Progress:
    WAITING
    MOVED
    FINISHED


# Anything that the engine advances. Each kind embeds this as its first field.
cdef struct Operation:
    # Both are called under the engine's lock, and must not block on a peer. Only a user-defined
    # reduction or attribute callback takes the GIL.
    Progress (*advance)(Operation *) noexcept nogil
    void (*take_note)(Operation *, const Note *) noexcept nogil
    Channel *channel
    Context *context  # NULL unless it calls the driver

    # Atomic.
    int64_t references
    int64_t finished
    int64_t cancel_wanted
    int64_t has_tail
    int64_t claimed  # a caller will raise the failure, so it need not be logged
    int64_t polled_at
    int64_t grequest_is_freed
    int64_t owner_fate  # see keep_alive.pyx

    # The outcome; constant once it has finished.
    Status status
    Failure failure
    bint was_sent  # for a send, failed or not: there is something for a receive to match

    # Under the engine's lock: a stream that waits for this event is after the operation.
    # The caller that has made its stream wait clears it.
    gc_event tail

    bint is_unobserved  # under the engine's lock: its call has returned, and left no request
    bint is_repeatable  # unless `was_sent`, a failure leaves its call as if never made
    bint is_abandoned  # it was prepared but must not start; it only cleans up
    PyObject *owner  # keeps the buffer alive, unless the caller blocks until the end
    Handle grequest
    bint has_grequest
    uint64_t id  # nonzero while it takes notes
    Activity activity  # `describe` it before it is submitted, or it is never shown
    # Set before it is submitted: among many such, it need not be advanced at every turn.
    bint is_patient
    int view_index
    # Set before it is submitted: operations that it holds until it finishes, and only waits for.
    Operation *parts[2]
    Operation *carrier  # if it is never submitted: the operation that advances it
    Operation *previous
    Operation *next


# Zeroed, `size` bytes long, with one reference, for the caller. NULL if memory ran out.
cdef Operation *new_operation(
    size_t size, Progress (*advance)(Operation *) noexcept nogil, Channel *channel) noexcept nogil
cdef void release_operation(Operation *operation) noexcept nogil

# The first failure is the one kept. All return -1.
cdef int fail_mpi(Operation *operation, int code) noexcept nogil
cdef int fail_driver(Operation *operation, const Fault *fault) noexcept nogil
cdef int fail(Operation *operation, FailureKind kind, const char *template, ...) noexcept nogil
cdef object failure_error(const Failure *failure)

# Counts and logs a finished transfer: "sent", "to", or "received", "from".
cdef void record_transfer(
    Operation *operation, const char *verb, const char *direction, int peer, Route route,
    int64_t size) noexcept nogil

# Tests one of the operation's MPI requests. True once it is over, failed or not.
cdef bint request_is_over(Operation *operation, Handle *request, Status *status) noexcept nogil
# The same for a receive, which the user may cancel. A send's Cancel is ignored: MPI has deprecated
# it, and MPICH crashes on it.
cdef bint cancellable_is_over(Operation *operation, Handle *request) noexcept nogil
cdef bint was_cancelled(Operation *operation) noexcept nogil


cdef inline bint has_failed(const Operation *operation) noexcept nogil:
    return operation.failure.kind != NO_FAILURE


cdef inline bint lacks_memory(const Operation *operation) noexcept nogil:
    cdef const Failure *failure = &operation.failure
    return failure.kind == DRIVER_FAILURE and failure.fault.code == GC_OUT_OF_MEMORY
