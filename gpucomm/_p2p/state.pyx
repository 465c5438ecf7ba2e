"""Opens and closes channels, and shuts the transport down when MPI finalises.

A channel closes with a barrier on its private communicator. So a rank keeps serving its sends
until every peer has finished receiving, though `Free` returns at once. The barrier is made of
messages, since MPI's own could match a collective that a leaving rank has left out.
"""

cimport cython
from libc.stdlib cimport calloc, free
from libc.string cimport memcpy
from posix.unistd cimport getpid

from gpucomm._base.log cimport LOG_ERROR, log
from gpucomm._base.threads cimport (
    atomic_add, atomic_exchange, atomic_load, atomic_store, monotonic_seconds, usleep,
)
from gpucomm._mpi.table cimport STANDARD, is_inside_pass, mpi, post_receive, post_send
from gpucomm._p2p.housekeeping cimport (
    any_open_channel, count_open_channels, list_channel, stop_housekeeping, unlist_channel,
)
from gpucomm._p2p.late_failures cimport fail_exit_if_unraised
from gpucomm._p2p.repack cimport end_repacking, prepare_repacking
from gpucomm._p2p.unfetched cimport discard_attachments_from
from gpucomm._progress.communicator cimport Peer, largest_tag, release_channel, set_largest_tag
from gpucomm._progress.control cimport read_notes
from gpucomm._progress.engine cimport (
    FROM_CALL, FROM_INSIDE_MPI, advance_now, current_caller, operations_needing_python, poll, spin,
    start_engine, stop_engine, stop_helper, submit_later, wake_helper,
)
from gpucomm._progress.operation cimport (
    FINISHED, MOVED, WAITING, Operation, Progress, new_operation, release_operation,
    request_is_over,
)

import atexit
import threading

from mpi4py import MPI

from gpucomm._base import resources

cdef extern from "Python.h" nogil:
    ctypedef struct PyThreadState
    int Py_IsInitialized()
    int PyGILState_Check()
    PyThreadState *PyEval_SaveThread()
    void PyEval_RestoreThread(PyThreadState *thread)


cdef struct Closing:
    Operation operation
    int next_source
    int64_t distance
    Handle requests[2]
    bint is_posted[2]


cdef double SECONDS_TO_ATTACH = 5
cdef double SECONDS_TO_REDUCE = 5

cdef object start_lock = threading.Lock()
cdef int starting_process = 0
cdef int channel_key, shutdown_key

cdef int64_t unclosed = 0
cdef int64_t is_finalising = 0


cdef void tidy_up(Closing *closing) noexcept nogil:
    """A peer cannot close until this rank has taken all that it has sent."""
    cdef Channel *channel = closing.operation.channel
    read_notes(channel)
    # No object can be unpickled now, unless a receive of one is still pending.
    if atomic_load(&channel.holds) == 0 and atomic_load(&channel.queued_discards) == 0:
        discard_attachments_from(channel, closing.next_source)
        closing.next_source = (closing.next_source + 1) % channel.size


cdef Progress await_own_traffic(Operation *operation) noexcept nogil:
    cdef Channel *channel = operation.channel
    # Open MPI calls its hook from the middle of other calls: no place to change communicators.
    if current_caller == FROM_INSIDE_MPI:
        return WAITING
    tidy_up(<Closing *>operation)
    if atomic_load(&channel.operations) > 1:
        # At exit, what is unmatched never will be. But a copy that a call inside a stream left
        # queued still needs its sender alive.
        if not atomic_load(&is_finalising) or channel.open_envelopes:
            return WAITING
    if channel.has_receives_anchor:
        mpi.request_free(&channel.receives_anchor)
    (<Closing *>operation).distance = 1
    operation.advance = await_peers
    return MOVED


cdef void post_round(Closing *closing) noexcept nogil:
    """Each round reaches twice as far, so every rank hears of every other."""
    cdef Channel *channel = closing.operation.channel
    cdef int behind = (channel.rank - closing.distance + channel.size) % channel.size
    cdef int ahead = (channel.rank + closing.distance) % channel.size
    cdef int closing_tag = largest_tag & ~1
    closing.is_posted[0] = 0 == post_receive(
        NULL, 0, mpi.byte, behind, closing_tag, channel.private_comm, &closing.requests[0]
    )
    closing.is_posted[1] = 0 == post_send(
        STANDARD, NULL, 0, mpi.byte, ahead, closing_tag, channel.private_comm, &closing.requests[1]
    )
    closing.distance *= 2


cdef Progress await_peers(Operation *operation) noexcept nogil:
    cdef Channel *channel = operation.channel
    cdef Closing *closing = <Closing *>operation
    cdef int index
    tidy_up(closing)
    for index in range(2):
        if closing.is_posted[index]:
            if not request_is_over(operation, &closing.requests[index], &operation.status):
                return WAITING
            closing.is_posted[index] = False
    if closing.distance < channel.size:
        post_round(closing)
        return MOVED
    atomic_add(&unclosed, -1)
    operation.advance = free_private_comm
    return MOVED


cdef Progress free_private_comm(Operation *operation) noexcept nogil:
    cdef Channel *channel = operation.channel
    if current_caller == FROM_INSIDE_MPI:
        return WAITING
    read_notes(channel)  # stale ones, which must not meet the next user of this context id
    if atomic_load(&channel.operations) > 1:
        # At exit, requests that the program left open may still be using the communicator.
        return FINISHED if atomic_load(&is_finalising) else WAITING
    cdef Handle comm = channel.private_comm
    mpi.comm_free(&comm)
    return FINISHED


cdef void close_channel(Channel *channel) noexcept nogil:
    cdef Operation *closing
    if atomic_exchange(&channel.closed, 1):
        return
    unlist_channel(channel)
    if not channel.has_devices:
        return
    closing = new_operation(sizeof(Closing), await_own_traffic, channel)
    if closing == NULL:
        log(LOG_ERROR, "out of host memory: a private communicator is not freed")
        return
    atomic_add(&unclosed, 1)
    submit_later(closing)
    release_operation(closing)
    wake_helper()


cdef void flush_held_sends(Channel *channel) noexcept nogil:
    cdef int idle_turns = 0
    while atomic_load(&channel.held_sends):
        spin(FROM_CALL, &idle_turns)


cdef int not_copied(
    Handle _comm, int _key, void *_state, void *_value, void *_copy, int *is_copied,
) noexcept nogil:
    is_copied[0] = 0
    return 0


cdef int on_comm_freed(Handle _comm, int _key, void *value, void *_state) noexcept nogil:
    # MPICH may put this off until a request completes, and so call it from inside the engine.
    cdef Channel *channel = <Channel *>value
    if getpid() == starting_process:
        if not is_inside_pass() and not atomic_load(&is_finalising):
            flush_held_sends(channel)
        close_channel(channel)
        release_channel(channel)
    return 0


cdef void shut_down() noexcept nogil:
    cdef Channel *channel
    cdef int pause = 1
    cdef double deadline = 0
    stop_helper()
    atomic_store(&is_finalising, 1)
    while True:
        while (channel := any_open_channel()) != NULL:
            close_channel(channel)
            release_channel(channel)
        # A peer that has finished an Idup waits for us to close the result. Once the parent has
        # closed, every peer is here too, so an Idup that stays open was not called by all.
        if atomic_load(&unclosed):
            deadline = monotonic_seconds() + SECONDS_TO_ATTACH
        elif not atomic_load(&unattached) or monotonic_seconds() > deadline:
            break
        pause = 1 if poll(FROM_CALL) else min(2 * pause, 1000)
        usleep(pause)
    stop_engine()
    fail_exit_if_unraised()
    end_repacking()


cdef int on_finalize(Handle _comm, int _key, void *_value, void *_state) noexcept nogil:
    """COMM_SELF's attributes are deleted first thing in Finalize, however that is reached."""
    if getpid() != starting_process:
        return 0
    # A manual Finalize holds the GIL, which the helper may need for an attribute's callback.
    cdef PyThreadState *thread = NULL
    if Py_IsInitialized() and PyGILState_Check():
        thread = PyEval_SaveThread()
    shut_down()
    if thread != NULL:
        PyEval_RestoreThread(thread)
    return 0


cdef void stop_using_python() noexcept nogil:
    """Any MPI call may run a user's reduction. With the interpreter going, that would end the
    helper with its locks held, and with the interpreter gone it aborts the job. If none is pending
    the helper goes on, since the program may yet wait in MPI for a peer that needs a transfer."""
    stop_housekeeping()
    cdef double deadline = monotonic_seconds() + SECONDS_TO_REDUCE
    while atomic_load(&operations_needing_python) and monotonic_seconds() < deadline:
        if poll(FROM_CALL):
            deadline = monotonic_seconds() + SECONDS_TO_REDUCE
        else:
            usleep(100)
    if atomic_load(&operations_needing_python):
        stop_helper()


@cython.internal
cdef class LastExitHandler:
    """`atexit` drops its handlers once all have run, and the program's own need the helper."""

    cdef bint was_called

    def __call__(self):
        self.was_called = True

    def __dealloc__(self):
        if self.was_called and getpid() == starting_process and not atomic_load(&is_finalising):
            with nogil:
                stop_using_python()


cdef int start_transport() except -1:
    global starting_process
    cdef int code
    with start_lock:
        if starting_process:
            return 0
        prepare_repacking()
        set_largest_tag(MPI.COMM_WORLD.Get_attr(MPI.TAG_UB))
        code = (
            mpi.create_keyval(<void *>not_copied, on_comm_freed, &channel_key, NULL)
            or mpi.create_keyval(<void *>not_copied, on_finalize, &shutdown_key, NULL)
        )
        if code != 0:
            raise MPI.Exception(code)
        start_engine(MPI.Query_thread() == MPI.THREAD_MULTIPLE)
        starting_process = getpid()
        atexit.register(LastExitHandler())
        mpi.set_attribute(MPI.COMM_SELF.handle, shutdown_key, NULL)
    return 0


cdef Channel *new_channel(
    int rank, bint has_devices, bytes secret, bytes routes, list processes,
) except NULL:
    start_transport()
    cdef Channel *channel = <Channel *>calloc(1, sizeof(Channel))
    cdef Peer *peers = <Peer *>calloc(len(routes), sizeof(Peer))
    if channel == NULL or peers == NULL:
        free(channel)
        free(peers)
        raise MemoryError
    for index, mask in enumerate(routes):
        peers[<int>index].routes, peers[<int>index].process = mask, processes[index]
    channel.peers = peers
    channel.rank = rank
    channel.size = len(routes)
    channel.has_devices = has_devices
    channel.references = 1
    channel.closed = -1  # unusable until it is attached, but not closed for good
    memcpy(channel.secret, <char *>secret, sizeof(channel.secret))
    # Closed channels give their context ids back. A poll would pass whenever the helper has the
    # lock, and a helper that has lost its core would let them pile up.
    if atomic_load(&unclosed) and not is_inside_pass():
        with nogil:
            advance_now(NULL)
    return channel


cdef int attach_channel(Channel *channel, Handle comm, Handle private_comm) noexcept nogil:
    channel.comm = comm
    channel.private_comm = private_comm
    cdef int code = mpi.set_attribute(comm, channel_key, channel)
    if code != 0:
        return code
    atomic_add(&channel.references, 1)
    list_channel(channel)
    atomic_store(&channel.closed, 0)
    return 0


def _report() -> dict[str, int]:
    return {"open": count_open_channels(), "closing": atomic_load(&unclosed)}


resources.register("communicators", report=_report, reset=lambda: None, trim=lambda: None)
