from cpython.object cimport PyObject
from libc.stdint cimport int64_t, uint64_t

from gpucomm._driver.context cimport Context
from gpucomm._driver.table cimport GC_OUT_OF_MEMORY, Fault, gc_event
from gpucomm._mpi.table cimport Handle, Status
from gpucomm._progress.communicator cimport Communicator
from gpucomm._progress.trace cimport Activity
from gpucomm._progress.wire cimport TEXT_SIZE, Control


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
    # Both are called under the progress lock, and must not block on a peer. Only a user-defined
    # reduction or attribute callback takes the GIL.
    Progress (*advance)(Operation *) noexcept nogil
    void (*on_control)(Operation *, const Control *) noexcept nogil
    Communicator *comm
    Context *context  # NULL unless it calls the driver

    # Atomic.
    int64_t references
    int64_t finished
    int64_t cancel_wanted
    int64_t has_done_event
    int64_t claimed  # a caller will raise the failure, so it need not be logged
    int64_t polled_at
    int64_t grequest_is_freed
    int64_t release_state  # see `defer_release`

    # The outcome; constant once it has finished.
    Status status
    Failure failure
    bint was_sent  # for a send, failed or not: there is something for a receive to match

    # Under the progress lock: a stream that waits for this event is after the operation.
    # The caller that has made its stream wait clears it.
    gc_event done_event
    void *handover  # takes its place on a stream communicator; see handover.pxd

    bint is_unobserved  # under the progress lock: its call has returned, and left no request
    bint is_repeatable  # unless `was_sent`, a failure leaves its call as if never made
    bint is_abandoned  # it was prepared but must not start; it only cleans up
    PyObject *keep_alive  # keeps the buffer alive, unless the caller blocks until the end
    Handle grequest
    bint has_grequest
    uint64_t id  # nonzero while it takes control messages
    Activity activity  # `describe` it before it is submitted, or it is never shown
    # Set before it is submitted: among many such, it need not be advanced at every pass.
    bint polls_lazily
    int recent_index
    # Set before it is submitted: operations that it holds until it finishes, and only waits for.
    Operation *parts[2]
    Operation *carrier  # if it is never submitted: the operation that advances it
    Operation *previous
    Operation *next


# Zeroed, `size` bytes long, with one reference, for the caller. NULL if memory ran out.
cdef Operation *new_operation(
    size_t size, Progress (*advance)(Operation *) noexcept nogil, Communicator *comm) noexcept nogil
cdef void release_operation(Operation *operation) noexcept nogil

# The first failure is the one kept. All return -1.
cdef int fail_mpi(Operation *operation, int code) noexcept nogil
cdef int fail_with(Operation *operation, const Fault *fault) noexcept nogil
cdef int fail(Operation *operation, FailureKind kind, const char *template, ...) noexcept nogil
cdef object failure_error(const Failure *failure)

# Atomic: over all communicators, freed ones too.
cdef int64_t late_failures
# For a failure that no call is there to raise. Needs the progress lock.
cdef void keep_late_failure(Communicator *comm, const char *text) noexcept nogil

# Counts and logs a finished transfer: "sent", "to", or "received", "from".
cdef void record_transfer(
    Operation *operation, const char *verb, const char *direction, int peer, int route,
    int64_t size) noexcept nogil

# Tests one of the operation's MPI requests. True once it is over, failed or not.
cdef bint request_is_over(Operation *operation, Handle *request, Status *status) noexcept nogil
# The same for a receive, which the user may cancel. A send's Cancel is ignored: MPI has deprecated
# it, and MPICH crashes on it.
cdef bint cancellable_is_over(Operation *operation, Handle *request) noexcept nogil
cdef bint was_cancelled(Operation *operation) noexcept nogil


cdef inline bint has_failed(const Operation *operation) noexcept nogil:
    return operation.failure.kind != NO_FAILURE


cdef inline int check_mpi(Operation *operation, int code) noexcept nogil:
    return 0 if code == 0 else fail_mpi(operation, code)


cdef inline int check_result(Operation *operation, int result, const Fault *fault) noexcept nogil:
    return result if result >= 0 else fail_with(operation, fault)


cdef inline bint lacks_memory(const Operation *operation) noexcept nogil:
    cdef const Failure *failure = &operation.failure
    return failure.kind == DRIVER_FAILURE and failure.fault.code == GC_OUT_OF_MEMORY


# Queues a finished operation's owner for release. Needs no GIL, and uses `operation.next`.
cdef void defer_release(Operation *operation) noexcept nogil
cdef void run_deferred_releases() noexcept

# The queue is dear. So whoever holds the operation's Pending, and the GIL, may take on the release,
# and must then call `finish_release`. That releases the owner if the operation has finished. Else
# it leaves that to the queue again. A collective's owner can refer to its Pending, and so its
# settling must never be left to the Pending's destructor.
cdef void take_over_release(Operation *operation) noexcept
cdef void finish_release(Operation *operation) noexcept
