"""A wrapped communicator's state, from `wrap` until it closes, at the latest as MPI finalises.

A communicator closes with a barrier on its private communicator. So a rank keeps serving its sends
until every peer has finished receiving, though `Free` returns at once. The barrier is made of
messages, since MPI's own could match a collective that a leaving rank has left out.
"""

cimport cython
from cpython.exc cimport PyErr_SetFromErrno
from cpython.object cimport PyObject
from cpython.weakref cimport PyWeakref_NewRef
from libc.stdio cimport fflush
from libc.stdlib cimport calloc, free
from libc.string cimport memcpy
from posix.unistd cimport _exit, getpid

from gpucomm._base.entropy cimport getentropy
from gpucomm._base.log cimport LOG_ERROR, log
from gpucomm._base.threads cimport (
    atomic_add, atomic_exchange, atomic_store, monotonic_seconds, usleep,
)
from gpucomm._driver.worker cimport is_inside_pass
from gpucomm._mpi.collectives cimport (
    ALLGATHER, CollectiveArguments, Operand, call_collective, in_place_address,
)
from gpucomm._mpi.internals cimport copy_handle, handle_of
from gpucomm._mpi.table cimport STANDARD, mpi, mpi_result, post_receive, post_send
from gpucomm._p2p.housekeeping cimport (
    any_open_communicator, count_open_communicators, list_communicator, stop_housekeeping,
    unlist_communicator,
)
from gpucomm._p2p.out_of_band cimport ask_for_out_of_band, discard_later, discard_out_of_band_from
from gpucomm._p2p.packing cimport end_repacking, prepare_repacking
from gpucomm._p2p.rendezvous_recv cimport confirm_receives
from gpucomm._progress.api cimport (
    FINISHED, FROM_CALL, FROM_INSIDE_MPI, MOVED, WAITING, CollectiveState, Nodes, Operation, Peer,
    Progress, advance_now, await_pause, begin_last_pause, confirm_batches, current_caller,
    new_operation, operations_needing_python, out_of_band_tags, poll, read_controls,
    release_communicator, release_operation, request_is_over, spin, start_engine, stop_engine,
    stop_progress_thread, submit_later, wake_progress_thread,
)
from gpucomm._routes.api cimport load_routes

import atexit
import hashlib
import threading

from mpi4py import MPI

from gpucomm._base import resources
from gpucomm._base.errors import TransferError
from gpucomm._p2p.sequence_numbers import SequenceNumbers

cdef extern from "Python.h" nogil:
    ctypedef struct PyThreadState
    int Py_AtExit(void (*handler)() noexcept nogil)
    int Py_IsInitialized()
    int PyGILState_Check()
    PyThreadState *PyEval_SaveThread()
    void PyEval_RestoreThread(PyThreadState *thread)


cdef struct Closing:
    Operation operation
    int next_source
    int64_t waits
    int64_t distance
    Handle requests[2]
    bint is_posted[2]


cdef struct Member:
    char secret[16]  # rank 0's is the communicator's
    int parent_rank


cdef extern from "<stdlib.h>" nogil:
    int on_exit(void (*handler)(int status, void *argument) noexcept nogil, void *argument)

# Probes are most of a close's cost, and a peer is usually just about to close too.
cdef int WAITS_BEFORE_TIDYING = 2
cdef double SECONDS_TO_ATTACH = 5
cdef double SECONDS_TO_REDUCE = 5
cdef double SECONDS_TO_ENTER_FINALIZE = 2

cdef object COMM_NULL = MPI.COMM_NULL
cdef object start_lock = threading.Lock()
cdef dict by_identity = {}  # weak references, in a plain dict: each state removes its own
cdef int starting_process = 0
cdef Handle comm_self = handle_of(MPI.COMM_SELF)
cdef int communicator_key, shutdown_key, entry_key

cdef int64_t unclosed = 0
cdef int64_t is_finalising = 0


cdef void tidy_up(Closing *closing) noexcept nogil:
    """A peer cannot close until this rank has taken all that it has sent."""
    cdef Communicator *comm = closing.operation.comm
    read_controls(comm)
    # No object can be unpickled now, unless a receive of one is still pending.
    if atomic_load(&comm.holds) == 0 and atomic_load(&comm.queued_discards) == 0:
        discard_out_of_band_from(comm, closing.next_source)
        closing.next_source = (closing.next_source + 1) % comm.size


cdef Progress await_own_traffic(Operation *operation) noexcept nogil:
    cdef Communicator *comm = operation.comm
    # Open MPI calls its hook from the middle of other calls: no place to change communicators.
    if current_caller == FROM_INSIDE_MPI:
        return WAITING
    if atomic_load(&comm.operations) > 1:
        tidy_up(<Closing *>operation)
        # At exit, what is unmatched never will be. But a copy that a call inside a stream left
        # queued still needs its sender alive.
        if not atomic_load(&is_finalising) or comm.open_rendezvous:
            return WAITING
    if comm.has_receives_anchor:
        mpi.request_free(&comm.receives_anchor)
    (<Closing *>operation).distance = 1
    operation.advance = await_peers
    return MOVED


cdef void post_round(Closing *closing) noexcept nogil:
    """Each round reaches twice as far, so every rank hears of every other."""
    cdef Communicator *comm = closing.operation.comm
    cdef int behind = (comm.rank - closing.distance + comm.size) % comm.size
    cdef int ahead = (comm.rank + closing.distance) % comm.size
    cdef int closing_tag = mpi.largest_tag & ~1
    closing.is_posted[0] = 0 == post_receive(
        NULL, 0, mpi.byte, behind, closing_tag, comm.private_comm, &closing.requests[0]
    )
    closing.is_posted[1] = 0 == post_send(
        STANDARD, NULL, 0, mpi.byte, ahead, closing_tag, comm.private_comm, &closing.requests[1]
    )
    closing.distance *= 2


cdef Progress await_peers(Operation *operation) noexcept nogil:
    cdef Communicator *comm = operation.comm
    cdef Closing *closing = <Closing *>operation
    cdef int index
    for index in range(2):
        if closing.is_posted[index]:
            if not request_is_over(operation, &closing.requests[index], &operation.status):
                closing.waits += 1
                if closing.waits > WAITS_BEFORE_TIDYING:
                    tidy_up(closing)
                return WAITING
            closing.is_posted[index] = False
    if closing.distance < comm.size:
        post_round(closing)
        return MOVED
    atomic_add(&unclosed, -1)
    operation.advance = free_private_comm
    return MOVED


cdef Progress free_private_comm(Operation *operation) noexcept nogil:
    cdef Communicator *comm = operation.comm
    if current_caller == FROM_INSIDE_MPI:
        return WAITING
    tidy_up(<Closing *>operation)  # what is stale must not meet the next user of this context id
    if atomic_load(&comm.operations) > 1:
        # At exit, requests that the program left open may still be using the communicator.
        return FINISHED if atomic_load(&is_finalising) else WAITING
    cdef Handle mpi_comm = comm.private_comm
    mpi.comm_free(&mpi_comm)
    return FINISHED


cdef void close_communicator(Communicator *comm) noexcept nogil:
    cdef Operation *closing
    if atomic_exchange(&comm.closed, 1):
        return
    unlist_communicator(comm)
    if not comm.has_devices:
        return
    closing = new_operation(sizeof(Closing), await_own_traffic, comm)
    if closing == NULL:
        log(LOG_ERROR, "out of host memory: a private communicator is not freed")
        return
    atomic_add(&unclosed, 1)
    submit_later(closing)
    release_operation(closing)
    wake_progress_thread()


cdef void flush_held_sends(Communicator *comm) noexcept nogil:
    cdef int idle_passes = 0
    while atomic_load(&comm.held_sends):
        spin(FROM_CALL, &idle_passes)


cdef int not_copied(
    Handle _comm, int _key, void *_state, void *_value, void *_copy, int *is_copied,
) noexcept nogil:
    is_copied[0] = 0
    return 0


cdef int on_comm_freed(Handle _comm, int _key, void *value, void *_state) noexcept nogil:
    # MPICH may put this off until a request completes, and so call it from inside the engine.
    cdef Communicator *comm = <Communicator *>value
    if getpid() == starting_process:
        if not is_inside_pass() and not atomic_load(&is_finalising):
            flush_held_sends(comm)
        close_communicator(comm)
        release_communicator(comm)
    return 0


cdef int raise_late_failure(Communicator *comm) except -1:
    if atomic_load(&unconfirmed_receives) and not is_inside_pass():
        with nogil:
            confirm_receives(comm)
    if atomic_load(&comm.stream.is_unsettled) and not is_inside_pass():
        with nogil:
            confirm_batches(comm)
    if not atomic_load(&comm.has_late_failure):
        return 0
    text = (<const char *>comm.late_failure).decode("utf-8", "replace")
    atomic_exchange(&comm.has_late_failure, 0)  # the GIL keeps other callers out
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


cdef void shut_down() noexcept nogil:
    cdef Communicator *comm
    cdef int pause = 1
    cdef double deadline = 0
    stop_progress_thread()
    atomic_store(&is_finalising, 1)
    while True:
        while (comm := any_open_communicator()) != NULL:
            close_communicator(comm)
            release_communicator(comm)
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


cdef int without_gil(void (*action)() noexcept nogil) noexcept nogil:
    """Not in a forked child."""
    if getpid() != starting_process:
        return 0
    # A manual Finalize holds the GIL, which the progress thread may need for an attribute's
    # callback.
    cdef PyThreadState *thread = NULL
    if Py_IsInitialized() and PyGILState_Check():
        thread = PyEval_SaveThread()
    action()
    if thread != NULL:
        PyEval_RestoreThread(thread)
    return 0


cdef int on_finalize(Handle _comm, int _key, void *_value, void *_state) noexcept nogil:
    """Finalize, however it is reached, begins by deleting COMM_SELF's attributes, newest first."""
    return without_gil(shut_down)


cdef int on_finalize_entry(Handle _comm, int _key, void *_value, void *_state) noexcept nogil:
    return without_gil(stop_progress_thread)


cdef void pause_for_finalize() noexcept nogil:
    """No other thread may call MPI once Finalize has begun: MPICH stops locking at once. Until then
    it is only a pause, since an exit handler may yet wait for a peer that needs us."""
    if getpid() == starting_process and not atomic_load(&is_finalising):
        mpi.set_attribute(comm_self, entry_key, NULL)
        begin_last_pause(SECONDS_TO_ENTER_FINALIZE)
        without_gil(await_pause)


def finalize(original) -> None:
    pause_for_finalize()
    original()


cdef void stop_using_python() noexcept nogil:
    """Any MPI call may run a user's reduction. With the interpreter going, that would end the
    progress thread with its locks held, and with the interpreter gone it aborts the job. If none is
    pending the progress thread goes on, since the program may yet wait in MPI for a peer that needs
    a transfer."""
    stop_housekeeping()
    cdef double deadline = monotonic_seconds() + SECONDS_TO_REDUCE
    while atomic_load(&operations_needing_python) and monotonic_seconds() < deadline:
        if poll(FROM_CALL):
            deadline = monotonic_seconds() + SECONDS_TO_REDUCE
        else:
            usleep(100)
    if atomic_load(&operations_needing_python):
        stop_progress_thread()


@cython.internal
cdef class LastExitHandler:
    """`atexit` drops its handlers once all have run, and the program's own need the progress
    thread."""

    cdef bint was_called

    def __call__(self):
        self.was_called = True

    def __dealloc__(self):
        if self.was_called and getpid() == starting_process and not atomic_load(&is_finalising):
            with nogil:
                stop_using_python()


cdef int start_p2p() except -1:
    global starting_process
    cdef int code
    if starting_process:
        return 0
    with start_lock:
        if starting_process:
            return 0
        prepare_repacking()
        mpi.largest_tag = MPI.COMM_WORLD.Get_attr(MPI.TAG_UB)
        load_routes()
        code = (
            mpi.create_keyval(<void *>not_copied, on_comm_freed, &communicator_key, NULL)
            or mpi.create_keyval(<void *>not_copied, on_finalize, &shutdown_key, NULL)
            or mpi.create_keyval(<void *>not_copied, on_finalize_entry, &entry_key, NULL)
        )
        if code != 0:
            raise MPI.Exception(code)
        start_engine(MPI.Query_thread() == MPI.THREAD_MULTIPLE)
        mpi.set_attribute(comm_self, shutdown_key, NULL)
        starting_process = getpid()
        atexit.register(LastExitHandler())
        Py_AtExit(pause_for_finalize)  # it runs before mpi4py's, which was registered earlier
    return 0


cdef void arrange(Nodes *nodes, int size, int *numbers) noexcept:
    """`node_of` holds each rank's label. All else is zero, as is `numbers` for each label."""
    cdef int rank, node
    for rank in range(size):
        if numbers[nodes.node_of[rank]] == 0:
            nodes.count += 1
            numbers[nodes.node_of[rank]] = nodes.count
        nodes.node_of[rank] = numbers[nodes.node_of[rank]] - 1
        nodes.starts[nodes.node_of[rank]] += 1
    for node in range(nodes.count):  # each node's end, from which its members are filled backwards
        nodes.starts[node + 1] += nodes.starts[node]
    for rank in reversed(range(size)):
        nodes.starts[nodes.node_of[rank]] -= 1
        nodes.members[nodes.starts[nodes.node_of[rank]]] = rank


cdef int arrange_nodes(Communicator *comm, int label_count) except -1:
    cdef CollectiveState *collectives = &comm.collectives
    cdef int rank
    cdef int *numbers = <int *>calloc(label_count + 1, sizeof(int))
    if numbers == NULL:
        raise MemoryError
    arrange(&collectives.nodes, comm.size, numbers)
    arrange(&collectives.one_node, comm.size, numbers + label_count)
    free(numbers)
    collectives.nodes_keep_order = True
    for rank in range(comm.size):
        collectives.nodes_keep_order &= collectives.nodes.members[rank] == rank
    return 0


cdef int attach_communicator(
    Communicator *comm, Handle mpi_comm, Handle private_comm, Fault *fault,
) noexcept nogil:
    comm.mpi_comm = mpi_comm
    comm.private_comm = private_comm
    cdef int result = mpi_result(mpi.set_attribute(mpi_comm, communicator_key, comm), fault)
    if result != 0:
        return result
    atomic_add(&comm.references, 1)
    list_communicator(comm)
    atomic_store(&comm.closed, 0)
    return 0


@cython.final
@cython.internal
@cython.no_gc_clear
cdef class Hold:
    cdef CommState state

    def __dealloc__(self):
        if self.state is not None:
            atomic_add(&self.state.comm.holds, -1)
            atomic_add(&self.state.comm.operations, -1)


@cython.final
cdef class CommState:
    """All that gpucomm keeps for one communicator. Its views share it."""

    def __cinit__(self, int rank, int size, bint has_devices, bytes secret):
        """Still to be given its peers, and attached."""
        start_p2p()
        cdef Communicator *comm = <Communicator *>calloc(1, sizeof(Communicator))
        if comm == NULL:
            raise MemoryError
        self.comm, comm.references = comm, 1
        comm.closed = -1  # unusable until it is attached, but not closed for good
        comm.peers = <Peer *>calloc(size, sizeof(Peer))
        cdef int *space = <int *>calloc(2 * (3 * size + 1), sizeof(int))
        comm.collectives.nodes = Nodes(0, space, space + size, space + 2 * size)
        if comm.peers == NULL or space == NULL:
            raise MemoryError
        space += 3 * size + 1
        comm.collectives.one_node = Nodes(0, space, space + size, space + 2 * size)
        comm.rank, comm.size, comm.has_devices = rank, size, has_devices
        memcpy(comm.secret, <char *>secret, sizeof(comm.secret))
        self.members, self.collective_locks = {}, {}
        by_identity[secret] = PyWeakref_NewRef(self, None)
        # Closed communicators give their context ids back. A poll would pass whenever the progress
        # thread has the lock, and one that has lost its core would let them pile up.
        if atomic_load(&unclosed) and not is_inside_pass():
            with nogil:
                advance_now(NULL)

    def __dealloc__(self):
        if self.comm != NULL:
            if by_identity is not None:
                by_identity.pop(self.comm.secret[:sizeof(self.comm.secret)], None)
            release_communicator(self.comm)

    @property
    def sequence_numbers(self) -> SequenceNumbers:
        if self.numbers is None:
            made = SequenceNumbers()
            self.numbers = made if self.numbers is None else self.numbers  # another thread's
        return self.numbers

    @property
    def identity(self) -> bytes:
        """The same on every rank of the communicator, and on no other communicator."""
        return self.comm.secret[:sizeof(self.comm.secret)]

    @property
    def rank(self) -> int:
        return self.comm.rank

    @property
    def is_closed(self) -> bool:
        return atomic_load(&self.comm.closed) > 0

    @property
    def is_opening(self) -> bool:
        """Not attached yet, as during Idup."""
        return atomic_load(&self.comm.closed) < 0

    @property
    def has_devices(self) -> bool:
        return self.comm.has_devices

    @property
    def private_handle(self) -> int:
        return self.comm.private_comm

    @property
    def can_fetch(self) -> bool:
        """False once it is freed with no `hold`: what has not been fetched is then dropped."""
        return not atomic_load(&self.comm.closed) or atomic_load(&self.comm.holds) > 0

    def set_peers(self, list routes, list processes, list nodes) -> None:
        """For each rank: a mask of routes, its process identity, and the first rank on its node."""
        cdef Communicator *comm = self.comm
        cdef int rank
        for rank in range(comm.size):
            comm.peers[rank].routes, comm.peers[rank].process = routes[rank], processes[rank]
            comm.collectives.nodes.node_of[rank] = nodes[rank]
        arrange_nodes(comm, comm.size)

    def duplicate(self) -> CommState:
        """Ranks duplicate a communicator in the same order, so they need not talk to agree."""
        cdef Communicator *comm = self.comm
        secret = hashlib.sha256(b"%b%d" % (self.identity, atomic_add(&comm.duplicates, 1))).digest()
        return inherit(self, comm.rank, comm.size, secret[:sizeof(comm.secret)], NULL)

    cdef CommState subset(self, int rank, int size, private_comm):
        """For a communicator of some of its ranks. With devices, collective on that one's private
        communicator, and else local."""
        cdef Member *members = <Member *>calloc(size, sizeof(Member))
        cdef Handle handle = handle_of(private_comm)
        cdef CollectiveArguments arguments = CollectiveArguments(
            Operand(in_place_address, 0, 0, mpi.byte),
            Operand(<size_t>members, sizeof(Member), 0, mpi.byte), 0, 0,
        )
        cdef int code = 0
        if members == NULL:
            raise MemoryError
        try:
            if rank == 0 or not self.comm.has_devices:
                if getentropy(members.secret, sizeof(members.secret)) != 0:
                    PyErr_SetFromErrno(OSError)
            members[rank].parent_rank = self.comm.rank
            if self.comm.has_devices:
                with nogil:
                    code = call_collective(ALLGATHER, &arguments, handle, NULL)
            if code != 0:
                raise MPI.Exception(code)
            return inherit(self, rank, size, members[0].secret[:sizeof(members.secret)], members)
        finally:
            free(members)

    cpdef attach(self, mpi_comm, private_comm):
        cdef Fault fault
        if attach_communicator(self.comm, handle_of(mpi_comm), handle_of(private_comm), &fault) < 0:
            raise MPI.Exception(fault.code)

    cpdef add_member(self, member):
        if len(self.members) >= self.next_pruning:
            for key, reference in list(self.members.items()):
                if reference() is None and self.members.get(key) is reference:
                    del self.members[key]
            self.next_pruning = 2 * len(self.members) + 16
        self.members[<size_t><PyObject *>member] = PyWeakref_NewRef(member, None)

    def raise_late_failure(self) -> None:
        raise_late_failure(self.comm)

    cpdef flush(self):
        """Wait until every send so far has been handed to MPI."""
        if atomic_load(&self.comm.held_sends):
            with nogil:
                flush_held_sends(self.comm)

    cdef void anchor_receives(self) noexcept:
        """Keep MPI's communicator until the transfers on it are over. Only just before `Free`."""
        cdef Communicator *comm = self.comm
        if comm.has_devices and atomic_load(&comm.operations):
            with nogil:
                comm.has_receives_anchor = 0 == mpi.receive_init(
                    NULL, 0, mpi.byte, comm.rank, 0, comm.mpi_comm, &comm.receives_anchor
                )

    cdef int close(self) except -1:
        """After `Free`. Every object that stands for it becomes null."""
        if atomic_load(&self.comm.closed) <= 0:  # as a rule its attribute's callback has done that
            with nogil:
                close_communicator(self.comm)
        for reference in self.members.copy().values():
            if (member := reference()) is not None:
                copy_handle(member, COMM_NULL)
        return 0

    def hold(self) -> object:
        """While the result lives, out-of-band buffers can be fetched though it is freed."""
        cdef Hold hold = Hold.__new__(Hold)
        atomic_add(&self.comm.operations, 1)
        atomic_add(&self.comm.holds, 1)
        hold.state = self
        return hold

    def ask_for_out_of_band(self, int source, sequence_number: int, int count) -> None:
        """Once the receives of those from that one on are posted."""
        ask_for_out_of_band(self.comm, source, sequence_number % out_of_band_tags(), count)

    def discard_out_of_band(self, int source, sequence_number: int) -> None:
        """Take and drop one, now or when it comes. Safe in a destructor."""
        cdef int number = sequence_number % out_of_band_tags()
        with nogil:
            discard_later(self.comm, source, number)


cdef CommState inherit(CommState parent, int rank, int size, bytes secret, const Member *members):
    """Without `members`, it has the parent's ranks."""
    cdef CommState made = CommState.__new__(CommState, rank, size, parent.comm.has_devices, secret)
    cdef const Nodes *nodes = &parent.comm.collectives.nodes
    cdef int each, former
    for each in range(size):
        former = each if members == NULL else members[each].parent_rank
        made.comm.peers[each].routes = atomic_load(&parent.comm.peers[former].routes)
        made.comm.peers[each].process = parent.comm.peers[former].process
        made.comm.collectives.nodes.node_of[each] = nodes.node_of[former]
    arrange_nodes(made.comm, nodes.count)
    made.lacks_threads = parent.lacks_threads
    return made


def state_by_identity(identity: bytes) -> CommState | None:
    reference = by_identity.get(identity)
    return None if reference is None else reference()


def open_states() -> list[CommState]:
    """Whether or not the program still has an object for each."""
    states = [reference() for reference in list(by_identity.values())]
    return [state for state in states if state is not None and not state.is_closed]


def _report() -> dict[str, int]:
    return {"open": count_open_communicators(), "closing": atomic_load(&unclosed)}


resources.register("communicators", report=_report, reset=lambda: None, trim=lambda: None)
