"""The small control messages between the two ends of a transfer."""

from libc.stdlib cimport calloc, free, malloc, realloc
from libc.string cimport memcpy, memset

from gpucomm._base.log cimport LOG_ERROR, log
from gpucomm._base.threads cimport atomic_store, monotonic_seconds
from gpucomm._memory.ipc_cache cimport forget_freed, make_room_for
from gpucomm._mpi.table cimport (
    STANDARD, Handle, Status, bytes_in, mpi, post_receive, post_send, source_of,
)
from gpucomm._p2p.flow_control cimport grant_asked
from gpucomm._p2p.native_receives cimport FATE_UNKNOWN, Fate, fate_of_envelope
from gpucomm._p2p.sizes cimport abort_if_it_was_small
from gpucomm._progress.active_queue cimport keep_in_view
from gpucomm._progress.communicator cimport Alarm, CallSize, IncomingNote, Withdrawal
from gpucomm._progress.engine cimport ask_for_full_round, full_rounds, submit_later
from gpucomm._progress.operation cimport (
    FINISHED, MOVED, TRANSFER_FAILURE, WAITING, Progress, fail, new_operation, release_operation,
    request_is_over,
)
from gpucomm._progress.wire cimport (
    NOTE_AGREEING, NOTE_ALARM, NOTE_FETCH, NOTE_FREED, NOTE_PING, NOTE_PONG, NOTE_SHORT_OF_MEMORY,
    NOTE_TAG, NOTE_WITHDRAWN, TEXT_SIZE, Note, NoteBody,
)


# An id is a generation and an index here, so a note for a finished operation finds nobody.
cdef struct Entry:
    Operation *operation
    unsigned generation
    int next_free


cdef struct OutgoingNote:
    Operation operation
    Handle request
    Note note


cdef struct Ping:
    Operation operation
    Partner sender
    int tag
    bint is_final
    Fate fate
    int64_t full_round
    double deadline


cdef double SECONDS_FOR_NEXT_PING = 0.15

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
    if listener.channel.listeners == 0 and listener.channel.incoming == NULL:
        listener.channel.listening = False
        return FINISHED
    return MOVED if read_notes(listener.channel) else WAITING


cdef bint start_listener(Channel *channel) noexcept nogil:
    cdef Operation *listener
    if not channel.listening:
        listener = new_operation(sizeof(Operation), listen, channel)
        if listener != NULL:
            submit_later(listener)
            release_operation(listener)
            channel.listening = True
    return channel.listening


cdef int start_listening(Operation *operation) noexcept nogil:
    global first_free
    cdef Channel *channel = operation.channel
    if not start_listener(channel) or (first_free < 0 and add_entries() < 0):
        return fail(operation, TRANSFER_FAILURE, "out of host memory")
    cdef Entry *entry = &entries[first_free]
    entry.operation = operation
    entry.generation = entry.generation % 0xffffffffu + 1
    operation.id = <uint64_t>entry.generation << 32 | first_free
    first_free = entry.next_free
    channel.listeners += 1
    return 0


cdef void stop_listening(Operation *operation) noexcept nogil:
    global first_free
    cdef int index = <int>(operation.id & 0xffffffffu)
    if operation.id == 0:
        return
    entries[index].operation = NULL
    entries[index].next_free = first_free
    first_free = index
    operation.id = 0
    operation.channel.listeners -= 1


cdef void remember_withdrawal(Channel *channel, int rank, uint64_t sender) noexcept nogil:
    cdef Withdrawal *withdrawal = <Withdrawal *>calloc(1, sizeof(Withdrawal))
    if withdrawal != NULL:
        withdrawal[0] = Withdrawal(rank, sender, channel.withdrawals)
        channel.withdrawals = withdrawal


cdef bint was_withdrawn(Channel *channel, const Partner *sender) noexcept nogil:
    cdef Withdrawal *withdrawal = channel.withdrawals
    while withdrawal != NULL:
        if withdrawal.peer == sender.rank and withdrawal.sender == sender.id:
            return True
        withdrawal = withdrawal.next
    return False


cdef void remember_alarm(Channel *channel, int rank, const Note *note) noexcept nogil:
    cdef Alarm *alarm = <Alarm *>calloc(1, sizeof(Alarm))
    if alarm == NULL:
        log(LOG_ERROR, "out of host memory: rank %d's failure in a collective is lost", rank)
        return
    alarm.collective, alarm.peer, alarm.next = note.number, rank, channel.alarms
    memcpy(alarm.text, note.body.text, sizeof(alarm.text) - 1)
    channel.alarms = alarm
    atomic_store(&channel.has_alarms, 1)


cdef Progress answer_ping(Operation *operation) noexcept nogil:
    """After every operation has run, so one that has the envelope has said SEEN first."""
    cdef Ping *ping = <Ping *>operation
    if ping.fate == FATE_UNKNOWN:
        ping.fate = fate_of_envelope(
            operation.channel, ping.sender.id, ping.sender.rank, ping.tag, ping.is_final
        )
        if ping.fate != FATE_UNKNOWN:
            ping.full_round = ask_for_full_round()
        return WAITING
    if full_rounds < ping.full_round:
        return WAITING
    notify(operation.channel, ping.sender.rank, NOTE_PONG, ping.sender.id, ping.fate)
    ping.deadline = monotonic_seconds() + SECONDS_FOR_NEXT_PING
    operation.advance = await_next_ping
    return MOVED


cdef Progress await_next_ping(Operation *operation) noexcept nogil:
    """An idle process would read it only a quarter of a second later."""
    read_notes(operation.channel)
    return FINISHED if monotonic_seconds() > (<Ping *>operation).deadline else WAITING


cdef void take_ping(Channel *channel, Partner sender, const Note *note) noexcept nogil:
    cdef Operation *operation = new_operation(sizeof(Ping), answer_ping, channel)
    if operation == NULL:
        notify(channel, sender.rank, NOTE_PONG, sender.id, FATE_UNKNOWN)
        return
    cdef Ping *ping = <Ping *>operation
    ping.sender, ping.is_final, ping.tag = sender, note.number != 0, <int>note.extra
    submit_later(operation)
    release_operation(operation)


cdef void deliver(Channel *channel, int rank, const Note *note) noexcept nogil:
    cdef uint64_t index = note.target & 0xffffffffu
    cdef Operation *operation
    if note.kind == NOTE_WITHDRAWN:
        remember_withdrawal(channel, rank, note.origin)
    elif note.kind == NOTE_ALARM:
        remember_alarm(channel, rank, note)
    elif note.kind == NOTE_PING:
        take_ping(channel, Partner(rank, note.origin), note)
    elif note.kind == NOTE_AGREEING:
        abort_if_it_was_small(channel, rank, CallSize(note.number, note.extra))
    elif note.kind == NOTE_FETCH:
        grant_asked(channel, rank, note.number, note.extra)
    elif note.kind == NOTE_FREED:
        forget_freed(channel.peers[rank].process, note.number)
    elif note.kind == NOTE_SHORT_OF_MEMORY:
        make_room_for(channel.peers[rank].process)
    elif index < <uint64_t>entry_count:
        operation = entries[index].operation
        if operation != NULL and operation.id == note.target:
            operation.take_note(operation, note)
            keep_in_view(operation if operation.carrier == NULL else operation.carrier)


cdef int fail_protocol(Operation *operation, const Partner *partner) noexcept nogil:
    return fail(
        operation, TRANSFER_FAILURE, "rank %d sent a control message that is malformed or untimely",
        partner.rank,
    )


cdef bint post_next_note(Channel *channel) noexcept nogil:
    # Probing, because between nodes MPICH 5.0 can lose a message to a posted ANY_SOURCE receive.
    cdef Handle comm = channel.private_comm
    cdef Status status
    cdef int arrived = 0
    if mpi.iprobe(mpi.any_source, NOTE_TAG, comm, &arrived, &status) != 0 or not arrived:
        return False
    cdef int64_t size = bytes_in(&status)
    cdef int rank = source_of(&status)[0]
    # Room for all of it, since Open MPI overruns a short receive.
    cdef IncomingNote *incoming = <IncomingNote *>malloc(
        sizeof(IncomingNote) + max(0, size - <int64_t>sizeof(Note))
    )
    if incoming == NULL or post_receive(
        &incoming.note, size, mpi.byte, rank, NOTE_TAG, comm, &incoming.request
    ) != 0:
        free(incoming)
        return False
    incoming.number, incoming.peer, incoming.next = channel.notes_posted, rank, NULL
    incoming.is_malformed = size != <int64_t>sizeof(Note)
    if incoming.is_malformed:
        log(LOG_ERROR, "rank %d sent a control message of %lld bytes", rank, <long long>size)
    channel.notes_posted += 1
    (&channel.incoming if channel.incoming == NULL else &channel.newest_incoming.next)[0] = incoming
    channel.newest_incoming = incoming
    return True


cdef bint deliver_if_arrived(Channel *channel, IncomingNote *incoming) noexcept nogil:
    cdef Status status
    cdef int done = 0
    if channel.peers[incoming.peer].late_in_read == channel.reads:
        return False
    cdef int code = mpi.test(&incoming.request, &done, &status)
    if code != 0:
        log(LOG_ERROR, "MPI error %d: a control message from rank %d is lost", code, incoming.peer)
    elif not done:
        channel.peers[incoming.peer].late_in_read = channel.reads
    elif not incoming.is_malformed:
        incoming.note.body.text[TEXT_SIZE - 1] = 0  # no other body reaches that far
        deliver(channel, incoming.peer, &incoming.note)
    return done or code != 0


cdef bint read_notes(Channel *channel) noexcept nogil:
    cdef IncomingNote **link = &channel.incoming
    cdef IncomingNote *incoming
    cdef IncomingNote *last_kept = NULL
    cdef bint any_arrived = False
    channel.reads += 1
    while link[0] != NULL or post_next_note(channel):
        incoming = link[0]
        if not deliver_if_arrived(channel, incoming):
            link, last_kept = &incoming.next, incoming
            continue
        any_arrived = True
        link[0] = incoming.next
        if incoming.next == NULL:
            channel.newest_incoming = last_kept
        free(incoming)
    if channel.incoming != NULL:
        start_listener(channel)
    return any_arrived


cdef Progress finish_sending(Operation *operation) noexcept nogil:
    cdef OutgoingNote *outgoing = <OutgoingNote *>operation
    return FINISHED if request_is_over(operation, &outgoing.request, &operation.status) else WAITING


cdef void send_note(Channel *channel, int rank, const Note *note) noexcept nogil:
    cdef Operation *operation = new_operation(sizeof(OutgoingNote), finish_sending, channel)
    cdef OutgoingNote *outgoing = <OutgoingNote *>operation
    if operation == NULL:
        log(LOG_ERROR, "out of host memory: rank %d will miss a control message", rank)
        return
    outgoing.note = note[0]
    cdef int code = post_send(
        STANDARD, &outgoing.note, sizeof(Note), mpi.byte, rank, NOTE_TAG, channel.private_comm,
        &outgoing.request,
    )
    if code != 0:
        log(LOG_ERROR, "MPI error %d: rank %d will miss a control message", code, rank)
    elif finish_sending(operation) != FINISHED:
        submit_later(operation)
    release_operation(operation)


cdef void notify(
    Channel *channel, int rank, NoteKind kind, uint64_t target, int64_t number=0, int64_t extra=0,
) noexcept nogil:
    cdef Note note
    memset(&note, 0, sizeof(Note))
    note.kind, note.target, note.number, note.extra = kind, target, number, extra
    send_note(channel, rank, &note)


cdef void tell(
    Operation *operation, const Partner *partner, NoteKind kind, int64_t number=0,
    int64_t extra=0, const void *body=NULL, size_t body_size=0,
) noexcept nogil:
    cdef Note note
    memset(&note, 0, sizeof(Note))
    note.kind = kind
    note.target = partner.id
    note.origin = operation.id
    note.number = number
    note.extra = extra
    if body != NULL:
        memcpy(&note.body, body, min(body_size, sizeof(NoteBody)))
    send_note(operation.channel, partner.rank, &note)
