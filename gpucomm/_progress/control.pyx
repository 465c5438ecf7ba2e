"""The small control messages between the two ends of a transfer."""

from libc.stdlib cimport free, malloc, realloc
from libc.string cimport memcpy, memset, strncpy

from gpucomm._base.log cimport LOG_ERROR, log
from gpucomm._base.threads cimport assert_held, assert_that
from gpucomm._mpi.table cimport (
    STANDARD, Handle, Status, bytes_in, mpi, post_receive, post_send, source_of,
)
from gpucomm._progress.communicator cimport IncomingControl
from gpucomm._progress.engine cimport mark_recent, progress_lock, submit_later
from gpucomm._progress.operation cimport (
    FINISHED, MOVED, TRANSFER_FAILURE, WAITING, Progress, fail, new_operation, release_operation,
    request_is_over,
)
from gpucomm._progress.wire cimport CONTROL_RTS_ACK, CONTROL_TAG, TEXT_SIZE, ControlBody


# An id is a generation and an index here, so a control message for a finished operation finds
# nobody.
cdef struct Entry:
    Operation *operation
    unsigned generation
    int next_free


cdef struct OutgoingControl:
    Operation operation
    Handle request
    Control control


cdef ControlHandler handlers[<int>CONTROL_RTS_ACK]
cdef Entry *entries = NULL
cdef int entry_count = 0
cdef int first_free = -1


cdef int add_entries() noexcept nogil:
    global entries, entry_count, first_free
    cdef int count = max(64, 2 * entry_count)
    cdef int index
    cdef Entry *grown = <Entry *>realloc(entries, count * sizeof(Entry))
    if grown == NULL:
        return -1
    for index in range(count - 1, entry_count - 1, -1):
        grown[index] = Entry(NULL, 0, first_free)
        first_free = index
    entries, entry_count = grown, count
    return 0


cdef Progress listen(Operation *listener) noexcept nogil:
    if listener.comm.listeners == 0 and listener.comm.incoming == NULL:
        listener.comm.listening = False
        return FINISHED
    return MOVED if read_controls(listener.comm) else WAITING


cdef int start_listener(Communicator *comm) noexcept nogil:
    cdef Operation *listener
    if not comm.listening:
        listener = new_operation(sizeof(Operation), listen, comm)
        if listener != NULL:
            submit_later(listener)
            release_operation(listener)
            comm.listening = True
    return 0 if comm.listening else -1


cdef int start_listening(Operation *operation) noexcept nogil:
    global first_free
    assert_held(&progress_lock)
    cdef Communicator *comm = operation.comm
    if start_listener(comm) < 0 or (first_free < 0 and add_entries() < 0):
        return fail(operation, TRANSFER_FAILURE, "out of host memory")
    cdef Entry *entry = &entries[first_free]
    entry.operation = operation
    entry.generation = entry.generation % 0xffffffffu + 1
    operation.id = <uint64_t>entry.generation << 32 | first_free
    first_free = entry.next_free
    comm.listeners += 1
    return 0


cdef void stop_listening(Operation *operation) noexcept nogil:
    global first_free
    assert_held(&progress_lock)
    cdef int index = <int>(operation.id & 0xffffffffu)
    if operation.id == 0:
        return
    entries[index].operation = NULL
    entries[index].next_free = first_free
    first_free = index
    operation.id = 0
    operation.comm.listeners -= 1


cdef void set_control_handler(ControlKind kind, ControlHandler handler) noexcept:
    handlers[<int>kind] = handler


cdef void deliver(Communicator *comm, int rank, const Control *control) noexcept nogil:
    cdef uint64_t index = control.target & 0xffffffffu
    cdef Operation *operation
    if 0 <= <int>control.kind < <int>CONTROL_RTS_ACK:
        assert_that(handlers[<int>control.kind] != NULL, "each kind to no operation has a handler")
        handlers[<int>control.kind](comm, rank, control)
    elif index < <uint64_t>entry_count:
        operation = entries[index].operation
        if operation != NULL and operation.id == control.target:
            operation.on_control(operation, control)
            mark_recent(operation if operation.carrier == NULL else operation.carrier)


cdef int fail_protocol(Operation *operation, const Partner *partner) noexcept nogil:
    return fail(
        operation, TRANSFER_FAILURE, "rank %d sent a control message that is malformed or untimely",
        partner.rank,
    )


cdef bint post_next_control(Communicator *comm) noexcept nogil:
    # Probing, because between nodes MPICH 5.0 can lose a message to a posted ANY_SOURCE receive.
    cdef Handle mpi_comm = comm.private_comm
    cdef Status status
    cdef int arrived = 0
    if mpi.iprobe(mpi.any_source, CONTROL_TAG, mpi_comm, &arrived, &status) != 0 or not arrived:
        return False
    cdef int64_t size = bytes_in(&status)
    cdef int rank = source_of(&status)[0]
    # Room for all of it, since Open MPI overruns a short receive.
    cdef IncomingControl *incoming = <IncomingControl *>malloc(
        sizeof(IncomingControl) + max(0, size - <int64_t>sizeof(Control))
    )
    if incoming == NULL or post_receive(
        &incoming.control, size, mpi.byte, rank, CONTROL_TAG, mpi_comm, &incoming.request
    ) != 0:
        free(incoming)
        return False
    incoming.number, incoming.peer, incoming.next = comm.controls_posted, rank, NULL
    incoming.is_malformed = size != <int64_t>sizeof(Control)
    if incoming.is_malformed:
        log(LOG_ERROR, "rank %d sent a control message of %lld bytes", rank, <long long>size)
    comm.controls_posted += 1
    (&comm.incoming if comm.incoming == NULL else &comm.newest_incoming.next)[0] = incoming
    comm.newest_incoming = incoming
    return True


cdef bint deliver_if_arrived(Communicator *comm, IncomingControl *incoming) noexcept nogil:
    cdef Status status
    cdef int done = 0
    if comm.peers[incoming.peer].late_in_read == comm.reads:
        return False
    cdef int code = mpi.test(&incoming.request, &done, &status)
    if code != 0:
        log(LOG_ERROR, "MPI error %d: a control message from rank %d is lost", code, incoming.peer)
    elif not done:
        comm.peers[incoming.peer].late_in_read = comm.reads
    elif not incoming.is_malformed:
        incoming.control.body.text[TEXT_SIZE - 1] = 0  # no other body reaches that far
        deliver(comm, incoming.peer, &incoming.control)
    return done or code != 0


cdef bint read_controls(Communicator *comm) noexcept nogil:
    assert_held(&progress_lock)
    cdef IncomingControl **link = &comm.incoming
    cdef IncomingControl *incoming
    cdef IncomingControl *last_kept = NULL
    cdef bint any_arrived = False
    comm.reads += 1
    while link[0] != NULL or post_next_control(comm):
        incoming = link[0]
        if not deliver_if_arrived(comm, incoming):
            link, last_kept = &incoming.next, incoming
            continue
        any_arrived = True
        link[0] = incoming.next
        if incoming.next == NULL:
            comm.newest_incoming = last_kept
        free(incoming)
    if comm.incoming != NULL:
        start_listener(comm)
    return any_arrived


cdef Progress finish_sending(Operation *operation) noexcept nogil:
    cdef OutgoingControl *outgoing = <OutgoingControl *>operation
    return FINISHED if request_is_over(operation, &outgoing.request, &operation.status) else WAITING


cdef void post_control(Communicator *comm, int rank, const Control *control) noexcept nogil:
    cdef Operation *operation = new_operation(sizeof(OutgoingControl), finish_sending, comm)
    cdef OutgoingControl *outgoing = <OutgoingControl *>operation
    if operation == NULL:
        log(LOG_ERROR, "out of host memory: rank %d will miss a control message", rank)
        return
    outgoing.control = control[0]
    cdef int code = post_send(
        STANDARD, &outgoing.control, sizeof(Control), mpi.byte, rank, CONTROL_TAG,
        comm.private_comm,
        &outgoing.request,
    )
    if code != 0:
        log(LOG_ERROR, "MPI error %d: rank %d will miss a control message", code, rank)
    elif finish_sending(operation) != FINISHED:
        submit_later(operation)
    release_operation(operation)


cdef void notify(
    Communicator *comm, int rank, ControlKind kind, uint64_t target, int64_t number=0,
    int64_t extra=0, const char *text=NULL,
) noexcept nogil:
    assert_held(&progress_lock)
    cdef Control control
    memset(&control, 0, sizeof(Control))
    control.kind, control.target, control.number, control.extra = kind, target, number, extra
    if text != NULL:
        strncpy(control.body.text, text, TEXT_SIZE - 1)
    post_control(comm, rank, &control)


cdef void send_control(
    Operation *operation, const Partner *partner, ControlKind kind, int64_t number=0,
    int64_t extra=0, const void *body=NULL, size_t body_size=0,
) noexcept nogil:
    assert_held(&progress_lock)
    cdef Control control
    memset(&control, 0, sizeof(Control))
    control.kind = kind
    control.target = partner.id
    control.origin = operation.id
    control.number = number
    control.extra = extra
    if body != NULL:
        memcpy(&control.body, body, min(body_size, sizeof(ControlBody)))
    post_control(operation.comm, partner.rank, &control)
