"""Finds the failures that come after a stream communicator's calls have returned.

An event may pass though the work before it has failed, and only that work's process can tell. So
once data has arrived, its sources are asked. One that has failed also says so unasked.
"""

from libc.stdint cimport int64_t
from libc.stdio cimport snprintf

from gpucomm._base.log cimport LOG_ERROR, log
from gpucomm._base.threads cimport (
    acquire, assert_held, atomic_load, atomic_store, monotonic_seconds, release,
)
from gpucomm._driver.context cimport (
    DEVICE_STREAM, enter, internal_stream, leave, relax_capture, restore_capture,
)
from gpucomm._driver.table cimport (
    GC_CONTEXT_IS_DESTROYED, GC_DEINITIALIZED, GC_NOT_READY, Fault, cu, failed, gc_result,
    gc_stream, result_name,
)
from gpucomm._progress.communicator cimport Nodes, StreamState
from gpucomm._progress.control cimport notify, read_controls, set_control_handler
from gpucomm._progress.engine cimport FROM_CALL, keep_ticking, progress_lock, spin, submit_later
from gpucomm._progress.operation cimport (
    FINISHED, MOVED, TRANSFER_FAILURE, WAITING, Progress, fail, keep_late_failure, new_operation,
    release_operation,
)
from gpucomm._progress.wire cimport (
    CONTROL_CONFIRM, CONTROL_CONFIRMED, CONTROL_SPOILED, TEXT_SIZE, Control,
)

# An answer takes a tick of the source's progress thread. One that is held up must not hold up this
# rank's next call too.
cdef double SECONDS_TO_CONFIRM = 1
# After its last work, a rank answers at every pass, then at every tick, and then in housekeeping.
cdef double SECONDS_OF_PASSES = 0.005
cdef double SECONDS_OF_TICKS = 2
cdef int64_t ticks_end = 0  # atomic; in milliseconds


cdef uint64_t bit_of(const Communicator *comm, int rank) noexcept nogil:
    """Zero for a rank on another node."""
    cdef const Nodes *nodes = &comm.collectives.nodes
    cdef int node = nodes.node_of[comm.rank], place
    for place in range(nodes.starts[node + 1] - nodes.starts[node]):
        if nodes.members[nodes.starts[node] + place] == rank:
            return 1ULL << place % 64
    return 0


cdef uint64_t own_sources(const Communicator *comm) noexcept nogil:
    return comm.stream.sources | bit_of(comm, comm.rank)


cdef int check_sources(Operation *operation, int rank, uint64_t sources) noexcept nogil:
    if sources & operation.comm.stream.failed_sources == 0:
        return 0
    return fail(
        operation, TRANSFER_FAILURE,
        "the data from rank %d may be spoiled by a GPU that has failed", rank,
    )


cdef void ask(Communicator *comm) noexcept nogil:
    cdef const Nodes *nodes = &comm.collectives.nodes
    cdef int node = nodes.node_of[comm.rank], place, rank
    for place in range(nodes.starts[node + 1] - nodes.starts[node]):
        rank = nodes.members[nodes.starts[node] + place]
        if comm.stream.sources_to_ask >> place % 64 & 1 and rank != comm.rank:
            notify(comm, rank, CONTROL_CONFIRM, 0)
            comm.stream.answers_due += 1
    comm.stream.sources_to_ask = 0


cdef Progress confirm(Operation *operation) noexcept nogil:
    cdef Communicator *comm = operation.comm
    cdef StreamState *state = &comm.stream
    cdef Progress progress = MOVED if read_controls(comm) else WAITING
    if state.answers_due == 0 and state.sources_to_ask:
        ask(comm)
    if state.answers_due:
        return progress
    state.is_overdue = False
    atomic_store(&state.must_wait, 0)
    if state.batches != NULL:
        return progress
    state.sources = 0
    atomic_store(&state.is_unsettled, 0)
    if not atomic_load(&comm.closed) and monotonic_seconds() < state.last_use + SECONDS_OF_PASSES:
        return progress
    atomic_store(&ticks_end, <int64_t>(1000 * (monotonic_seconds() + SECONDS_OF_TICKS)))
    keep_ticking()
    state.confirmer = NULL
    comm.open_rendezvous -= 1
    return FINISHED


cdef bint expects_questions() noexcept nogil:
    return atomic_load(&ticks_end) and 1000 * monotonic_seconds() < atomic_load(&ticks_end)


cdef bint start_confirmer(Communicator *comm) noexcept nogil:
    assert_held(&progress_lock)
    cdef Operation *operation
    comm.stream.last_use = monotonic_seconds()
    if comm.stream.confirmer == NULL:
        if (operation := new_operation(sizeof(Operation), confirm, comm)) == NULL:
            log(LOG_ERROR, "out of host memory: a peer's failure may be raised late")
            return False
        comm.stream.confirmer = operation
        comm.open_rendezvous += 1
        submit_later(operation)
        release_operation(operation)
    return True


cdef void note_queued_work(Communicator *comm, Context *context) noexcept nogil:
    comm.stream.context = context
    start_confirmer(comm)


cdef void add_sources(Communicator *comm, uint64_t sources) noexcept nogil:
    if start_confirmer(comm):
        comm.stream.sources |= sources
        atomic_store(&comm.stream.is_unsettled, 1)


cdef void ask_sources(Communicator *comm, uint64_t sources, bint may_be_read) noexcept nogil:
    cdef StreamState *state = &comm.stream
    add_sources(comm, sources)
    state.sources_to_ask |= sources
    if may_be_read and state.confirmer != NULL and (state.sources_to_ask or state.answers_due):
        atomic_store(&state.must_wait, not state.is_overdue)


cdef void await_confirmation(Communicator *comm) noexcept nogil:
    cdef double deadline = monotonic_seconds() + SECONDS_TO_CONFIRM
    cdef int idle_passes = 0
    while atomic_load(&comm.stream.must_wait):
        spin(FROM_CALL, &idle_passes)
        if monotonic_seconds() > deadline:
            acquire(&progress_lock)
            comm.stream.is_overdue = comm.stream.answers_due > 0
            atomic_store(&comm.stream.must_wait, 0)
            release(&progress_lock)


cdef void report_spoiled(Communicator *comm, const char *text) noexcept nogil:
    cdef int rank
    for rank in range(0 if comm.stream.has_failed else comm.size):
        if rank != comm.rank:
            notify(comm, rank, CONTROL_SPOILED, 0, 0, 0, text)
    comm.stream.has_failed = True


cdef bint is_broken(Context *context, Fault *fault) noexcept nogil:
    """A fault in any kernel fails every later call in its context."""
    cdef int mode = relax_capture(), entered = enter(context, fault)
    cdef gc_stream stream = NULL if entered < 0 else internal_stream(context, DEVICE_STREAM, fault)
    cdef gc_result code = 0 if stream == NULL else cu.stream_query(stream)
    leave(entered)
    restore_capture(mode)
    return stream == NULL or code != GC_NOT_READY and failed(code, "cuStreamQuery", fault)


cdef bint find_failure(Communicator *comm, char *text) noexcept nogil:
    """One that has not been reported yet."""
    cdef Context *context = comm.stream.context
    cdef Fault fault
    # Asked twice, since a call may also fail for a reason of its own.
    if (
        context == NULL or comm.stream.has_failed or not is_broken(context, &fault)
        or not is_broken(context, &fault)
        or fault.code in (GC_DEINITIALIZED, GC_CONTEXT_IS_DESTROYED)
    ):
        return False
    snprintf(text, TEXT_SIZE, "%s failed with %s", fault.call, result_name(fault.code))
    return True


cdef void report_if_broken(Communicator *comm) noexcept nogil:
    cdef char text[TEXT_SIZE]
    if find_failure(comm, text):
        report_spoiled(comm, text)


cdef void answer(Communicator *comm, int rank, const Control *_control) noexcept nogil:
    """Only the asker is told, since other ranks may have closed the communicator by now."""
    cdef char text[TEXT_SIZE]
    if find_failure(comm, text):
        notify(comm, rank, CONTROL_SPOILED, 0, 0, 0, text)
    notify(comm, rank, CONTROL_CONFIRMED, 0)


cdef void take_answer(Communicator *comm, int _rank, const Control *_control) noexcept nogil:
    comm.stream.answers_due -= comm.stream.answers_due > 0


cdef void take_spoiled(Communicator *comm, int rank, const Control *control) noexcept nogil:
    cdef char text[TEXT_SIZE]
    if comm.peers[rank].has_failed or not comm.is_on_stream:
        return
    comm.stream.failed_sources |= bit_of(comm, rank)
    snprintf(
        text, TEXT_SIZE, "rank %d's GPU has failed, which may have spoiled data here: %.130s", rank,
        control.body.text,
    )
    log(LOG_ERROR, "%s", text)
    if not atomic_load(&comm.closed) or atomic_load(&comm.stream.is_unsettled):
        comm.peers[rank].has_failed = True
        keep_late_failure(comm, text)


set_control_handler(CONTROL_CONFIRM, answer)
set_control_handler(CONTROL_CONFIRMED, take_answer)
set_control_handler(CONTROL_SPOILED, take_spoiled)
