"""Failures that come after their call has returned: inside a stream, or of a freed request.

The communicator's next call raises one. If there is no such call, the process's exit status tells.
"""

from libc.stdio cimport fflush
from posix.unistd cimport _exit, getpid

from gpucomm._base.log cimport LOG_ERROR, log
from gpucomm._base.threads cimport acquire, atomic_add, atomic_exchange, monotonic_seconds, release
from gpucomm._mpi.table cimport is_inside_pass
from gpucomm._progress.communicator cimport keep_late_failure
from gpucomm._progress.engine cimport FROM_CALL, advance_now, attend, engine_lock, spin
from gpucomm._progress.operation cimport Operation, has_failed, release_operation

from gpucomm._base.errors import TransferError

cdef extern from "<stdlib.h>" nogil:
    int on_exit(void (*handler)(int status, void *argument) noexcept nogil, void *argument)

# A sender's word takes a tick of its helper. One that is held up must not hold up this call too.
cdef double SECONDS_TO_CONFIRM = 1


cdef void add_unconfirmed(Reception *reception) noexcept nogil:
    cdef Channel *channel = reception.call.channel
    reception.is_unconfirmed, reception.older = True, <Reception *>channel.newest_unconfirmed
    if reception.older == NULL:
        channel.oldest_unconfirmed = reception
    else:
        reception.older.newer = reception
    channel.newest_unconfirmed = reception
    atomic_add(&unconfirmed_receives, 1)


cdef void remove_unconfirmed(Reception *reception) noexcept nogil:
    cdef Channel *channel = reception.call.channel
    if not reception.is_unconfirmed:
        return
    reception.is_unconfirmed = False
    if reception.older == NULL:
        channel.oldest_unconfirmed = reception.newer
    else:
        reception.older.newer = reception.newer
    if reception.newer == NULL:
        channel.newest_unconfirmed = reception.older
    else:
        reception.newer.older = reception.older
    # Before the count falls, so that a call in between cannot find neither.
    if reception.operation.is_unobserved and has_failed(&reception.operation):
        keep_late_failure(channel, reception.operation.failure.text)
        reception.operation.is_unobserved = False
    atomic_add(&unconfirmed_receives, -1)


cdef bint confirm_oldest(Channel *channel) noexcept nogil:
    """The program may have read a receive's data once its copy is over, so the sender's word on it
    is then waited for. True if the receive has finished."""
    cdef int idle_turns = 0
    acquire(&engine_lock)
    cdef Reception *reception = <Reception *>channel.oldest_unconfirmed
    cdef Operation *operation = <Operation *>reception
    if reception != NULL:
        atomic_add(&operation.references, 1)
    release(&engine_lock)
    if reception == NULL:
        return False
    advance_now(operation)
    cdef double deadline = monotonic_seconds() + SECONDS_TO_CONFIRM
    while atomic_load(&reception.is_copied) and not atomic_load(&operation.finished):
        if atomic_load(&reception.is_overdue) or monotonic_seconds() > deadline:
            atomic_exchange(&reception.is_overdue, 1)
            break
        if not attend(operation, FROM_CALL):
            spin(FROM_CALL, &idle_turns)
    cdef bint is_finished = atomic_load(&operation.finished)
    release_operation(operation)
    return is_finished


cdef int raise_late_failure(Channel *channel) except -1:
    if atomic_load(&unconfirmed_receives) and not is_inside_pass():
        with nogil:
            while confirm_oldest(channel):
                pass
    if not atomic_load(&channel.has_late_failure):
        return 0
    text = (<const char *>channel.late_failure).decode("utf-8", "replace")
    atomic_exchange(&channel.has_late_failure, 0)  # the GIL keeps other callers out
    atomic_add(&late_failures, -1)
    raise TransferError(
        f"an earlier call on this communicator failed after it had returned: {text}"
    )


cdef void fail_exit(int status, void *process) noexcept nogil:
    if status == 0 and <size_t>process == <size_t>getpid():
        log(LOG_ERROR, "the exit status is 1, because a transfer failed and no call raised that")
        fflush(NULL)
        _exit(1)


cdef void fail_exit_if_unraised() noexcept nogil:
    if atomic_load(&late_failures):
        on_exit(fail_exit, <void *><size_t>getpid())
