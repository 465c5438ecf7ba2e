"""Lets go of arrays once the GPU is done with them, though the engine never takes the GIL."""

from cpython.ref cimport Py_CLEAR
from libc.stdint cimport int64_t

from gpucomm._base.signals cimport hold_signals, release_signals
from gpucomm._base.threads cimport (
    atomic_add, atomic_exchange, atomic_load, atomic_publish, atomic_store, pthread_atfork,
    pthread_mutex_lock, pthread_mutex_t, pthread_mutex_unlock,
)
from gpucomm._progress.operation cimport release_operation

import atexit

cdef extern from "Python.h":
    int Py_AddPendingCall(int (*call)(void *) noexcept, void *argument) nogil

# An operation's `owner_fate`.
cdef enum:
    FOR_QUEUE
    TAKEN_ON
    LEFT_BEHIND

cdef pthread_mutex_t lock
cdef Operation *queue = NULL
cdef int64_t queue_has_entries = 0
cdef bint call_is_pending = False
cdef bint interpreter_is_exiting = False


cdef int pending_call(void *_unused) noexcept:
    global call_is_pending
    pthread_mutex_lock(&lock)
    call_is_pending = False
    pthread_mutex_unlock(&lock)
    hold_signals()  # what a handler raised inside a destructor would be lost
    drop_finished_owners()
    release_signals()
    return 0


cdef void disown(Operation *operation) noexcept nogil:
    global queue, call_is_pending
    if atomic_load(&operation.owner_fate) == TAKEN_ON:
        if atomic_exchange(&operation.owner_fate, LEFT_BEHIND) == TAKEN_ON:
            return
    atomic_add(&operation.references, 1)
    pthread_mutex_lock(&lock)
    operation.next = queue
    queue = operation
    atomic_store(&queue_has_entries, 1)
    # For programs that complete requests through mpi4py's own Waitall and call us no more.
    if not call_is_pending and not interpreter_is_exiting:
        call_is_pending = Py_AddPendingCall(pending_call, NULL) == 0
    pthread_mutex_unlock(&lock)


cdef void take_on_owner(Operation *operation) noexcept:
    # If it is queued already, this changes nothing.
    if atomic_load(&operation.owner_fate) == FOR_QUEUE:
        atomic_publish(&operation.owner_fate, TAKEN_ON)


cdef void settle_owner(Operation *operation) noexcept:
    cdef int64_t fate = atomic_load(&operation.owner_fate)
    if fate == TAKEN_ON:
        fate = atomic_exchange(&operation.owner_fate, FOR_QUEUE)
    if fate == LEFT_BEHIND:
        Py_CLEAR(operation.owner)


cdef void drop_finished_owners() noexcept:
    global queue
    cdef Operation *operation
    if not atomic_load(&queue_has_entries):
        return
    pthread_mutex_lock(&lock)
    cdef Operation *finished = queue
    queue = NULL
    atomic_store(&queue_has_entries, 0)
    pthread_mutex_unlock(&lock)
    while finished != NULL:
        operation, finished = finished, finished.next
        Py_CLEAR(operation.owner)
        release_operation(operation)


cdef void before_fork() noexcept nogil:
    pthread_mutex_lock(&lock)


cdef void after_fork() noexcept nogil:
    pthread_mutex_unlock(&lock)


def _stop_pending_calls() -> None:
    # mpi4py finalises MPI after the interpreter is gone, and operations may finish until then.
    global interpreter_is_exiting
    pthread_mutex_lock(&lock)
    interpreter_is_exiting = True
    pthread_mutex_unlock(&lock)


atexit.register(_stop_pending_calls)
pthread_atfork(before_fork, after_fork, after_fork)
