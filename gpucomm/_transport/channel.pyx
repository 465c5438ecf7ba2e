"""Opens and closes channels, and shuts the transport down when MPI finalises.

A channel closes with a barrier on its private communicator. So a rank keeps serving its sends
until every peer has finished receiving, though `Free` returns at once. The barrier is made of
messages, since MPI's own could match a collective that a leaving rank has left out.
"""

from libc.stdlib cimport calloc, free
from libc.string cimport memcpy, memset
from posix.unistd cimport getpid

from gpucomm._base.log cimport LOG_ERROR, log
from gpucomm._base.threads cimport (
    atomic_add, atomic_exchange, atomic_load, atomic_store, monotonic_seconds, pthread_atfork,
    pthread_mutex_lock, pthread_mutex_t, pthread_mutex_unlock, usleep,
)
from gpucomm._mpi.table cimport STANDARD, mpi, post_receive, post_send
from gpucomm._transport.channel_state cimport Peer, release_channel
from gpucomm._transport.engine cimport (
    FROM_CALL, FROM_INSIDE_MPI, advance_now, current_caller, is_inside_engine, poll, spin,
    start_engine, stop_engine, stop_helper, submit_later, wake_helper,
)
from gpucomm._transport.notes cimport read_notes
from gpucomm._transport.operation cimport (
    FINISHED, MOVED, WAITING, Operation, Progress, new_operation, release_operation,
    request_is_over,
)
from gpucomm._transport.repack cimport end_repacking, prepare_repacking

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
    int64_t distance
    Handle requests[2]
    bint is_posted[2]


cdef double SECONDS_TO_ATTACH = 5

cdef object start_lock = threading.Lock()
cdef int starting_process = 0
cdef int channel_key, shutdown_key, closing_tag

# Guards the list of open channels. Nothing that can block is called while it is held.
cdef pthread_mutex_t lock
cdef Channel *open_channels = NULL
cdef int64_t unclosed = 0
cdef int64_t is_finalising = 0


cdef Progress await_own_traffic(Operation *operation) noexcept nogil:
    cdef Channel *channel = operation.channel
    # Open MPI calls its hook from the middle of other calls: no place to change communicators.
    if current_caller == FROM_INSIDE_MPI:
        return WAITING
    if atomic_load(&channel.operations) > 1:
        # At exit, what is unmatched never will be. But a copy that a call inside a stream left
        # queued still needs its sender alive.
        if not atomic_load(&is_finalising) or channel.open_envelopes:
            return WAITING
    (<Closing *>operation).distance = 1
    operation.advance = await_peers
    return MOVED


cdef void post_round(Closing *closing) noexcept nogil:
    """Each round reaches twice as far, so every rank hears of every other."""
    cdef Channel *channel = closing.operation.channel
    cdef int behind = (channel.rank - closing.distance + channel.size) % channel.size
    cdef int ahead = (channel.rank + closing.distance) % channel.size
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
    # At exit, requests that the program left open may still be using the communicator.
    return MOVED if atomic_load(&channel.operations) == 1 else FINISHED


cdef Progress free_private_comm(Operation *operation) noexcept nogil:
    cdef Channel *channel = operation.channel
    if current_caller == FROM_INSIDE_MPI:
        return WAITING
    read_notes(channel)  # stale ones, which must not meet the next user of this context id
    cdef Handle comm = channel.private_comm
    mpi.comm_free(&comm)
    return FINISHED


cdef void close_channel(Channel *channel) noexcept nogil:
    cdef Channel **link = &open_channels
    cdef Operation *closing
    if atomic_exchange(&channel.closed, 1):
        return
    pthread_mutex_lock(&lock)
    while link[0] != channel:
        link = &link[0].next
    link[0] = channel.next
    pthread_mutex_unlock(&lock)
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
        if not is_inside_engine() and not atomic_load(&is_finalising):
            flush_held_sends(channel)
        close_channel(channel)
        release_channel(channel)
    return 0


cdef void shut_down() noexcept nogil:
    cdef int pause = 1
    cdef double deadline = 0
    stop_helper()
    atomic_store(&is_finalising, 1)
    while True:
        while open_channels != NULL:
            close_channel(open_channels)
        # A peer that has finished an Idup waits for us to close the result. Once the parent has
        # closed, every peer is here too, so an Idup that stays open was not called by all.
        if atomic_load(&unclosed):
            deadline = monotonic_seconds() + SECONDS_TO_ATTACH
        elif not atomic_load(&unattached) or monotonic_seconds() > deadline:
            break
        pause = 1 if poll(FROM_CALL) else min(2 * pause, 1000)
        usleep(pause)
    stop_engine()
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


cdef int start_transport() except -1:
    global closing_tag, starting_process
    cdef int code
    with start_lock:
        if starting_process:
            return 0
        prepare_repacking()
        closing_tag = MPI.COMM_WORLD.Get_attr(MPI.TAG_UB) & ~1
        code = (
            mpi.create_keyval(<void *>not_copied, on_comm_freed, &channel_key, NULL)
            or mpi.create_keyval(<void *>not_copied, on_finalize, &shutdown_key, NULL)
        )
        if code != 0:
            raise MPI.Exception(code)
        start_engine(MPI.Query_thread() == MPI.THREAD_MULTIPLE)
        starting_process = getpid()
        mpi.set_attribute(MPI.COMM_SELF.handle, shutdown_key, NULL)
    return 0


cdef Channel *new_channel(int rank, bint has_devices, bytes secret, bytes routes) except NULL:
    start_transport()
    cdef Channel *channel = <Channel *>calloc(1, sizeof(Channel))
    cdef Peer *peers = <Peer *>calloc(len(routes), sizeof(Peer))
    if channel == NULL or peers == NULL:
        free(channel)
        free(peers)
        raise MemoryError
    for index, mask in enumerate(routes):
        peers[<int>index].routes = mask
    channel.peers = peers
    channel.rank = rank
    channel.size = len(routes)
    channel.has_devices = has_devices
    channel.references = 1
    channel.closed = -1  # unusable until it is attached, but not closed for good
    memcpy(channel.secret, <char *>secret, sizeof(channel.secret))
    # Closed channels give their context ids back. A poll would pass whenever the helper has the
    # lock, and a helper that has lost its core would let them pile up.
    if atomic_load(&unclosed) and not is_inside_engine():
        with nogil:
            advance_now(NULL)
    return channel


cdef int attach_channel(Channel *channel, Handle comm, Handle private_comm) noexcept nogil:
    global open_channels
    channel.comm = comm
    channel.private_comm = private_comm
    cdef int code = mpi.set_attribute(comm, channel_key, channel)
    if code != 0:
        return code
    atomic_add(&channel.references, 1)
    pthread_mutex_lock(&lock)
    channel.next = open_channels
    open_channels = channel
    pthread_mutex_unlock(&lock)
    atomic_store(&channel.closed, 0)
    return 0


cdef Channel *channel_of(Handle comm) noexcept nogil:
    cdef void *value = NULL
    cdef int found = 0
    if starting_process == 0 or mpi.get_attribute(comm, channel_key, &value, &found) or not found:
        return NULL
    atomic_add(&(<Channel *>value).references, 1)
    return <Channel *>value


def _report() -> dict[str, int]:
    cdef int count = 0
    pthread_mutex_lock(&lock)
    cdef Channel *channel = open_channels
    while channel != NULL:
        count += 1
        channel = channel.next
    pthread_mutex_unlock(&lock)
    return {"open": count, "closing": atomic_load(&unclosed)}


cdef void after_fork_in_child() noexcept nogil:
    memset(&lock, 0, sizeof(lock))


pthread_atfork(NULL, NULL, after_fork_in_child)
resources.register("communicators", report=_report, reset=lambda: None, trim=lambda: None)
