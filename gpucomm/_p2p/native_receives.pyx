"""The host receives that MPI carries alone, kept only to tell a sender who has its RTS.

If none of these has it, and no operation, then a receive outside gpucomm has taken it for data.
"""

cimport cython
from libc.stdint cimport int64_t, uint64_t
from libc.stdlib cimport malloc
from libc.string cimport memcmp, memset

from gpucomm._base.threads cimport (
    acquire, assert_held, atomic_add, monotonic_seconds, pthread_atfork, pthread_mutex_lock,
    pthread_mutex_t, pthread_mutex_unlock, release, try_acquire,
)
from gpucomm._driver.table cimport Fault
from gpucomm._p2p.packing cimport peek_on_host
from gpucomm._progress.api cimport (
    CONTROL_PING, CONTROL_PONG, FINISHED, MOVED, WAITING, Control, Operation, Partner, Progress,
    Rts, Truncation, ask_for_full_pass, full_passes, new_operation, notify, read_controls,
    release_communicator, release_operation, set_control_handler, submit_later,
)


cdef struct Ping:
    Operation operation
    Partner sender
    int tag
    bint is_final
    Fate fate
    int64_t full_pass
    double deadline


cdef double SECONDS_FOR_NEXT_PING = 0.15

# Guards the ring and the communicators' truncations. Nothing that can block is called while it is
# held.
cdef pthread_mutex_t lock
cdef Link short_receives
short_receives.previous = short_receives.next = &short_receives


@cython.final
@cython.no_gc
@cython.freelist(32)
cdef class ShortReceive:
    def __dealloc__(self):
        cdef Link *link = &self.link
        if link.comm == NULL:
            return
        pthread_mutex_lock(&lock)
        link.previous.next, link.next.previous = link.next, link.previous
        pthread_mutex_unlock(&lock)
        release_communicator(link.comm)


cdef ShortReceive watch_short_receive(const Arguments *args, object owner):
    cdef ShortReceive receive = ShortReceive.__new__(ShortReceive)
    cdef Link *link = &receive.link
    receive.owner, link.comm, link.source, link.tag = owner, args.comm, args.peer, args.tag
    atomic_add(&args.comm.references, 1)
    pthread_mutex_lock(&lock)
    link.previous, link.next = &short_receives, short_receives.next
    link.previous.next = link.next.previous = link
    pthread_mutex_unlock(&lock)
    return receive


cdef void list_receive(
    Communicator *comm, PostedReceive *entry, const Buffer *buffer,
) noexcept nogil:
    assert_held(&comm.match_lock)
    entry[0] = PostedReceive(True, buffer, comm.posted_receives)
    comm.posted_receives = entry


cdef void unlist_receive(Communicator *comm, PostedReceive *entry) noexcept nogil:
    cdef PostedReceive **link = &comm.posted_receives
    if entry.is_listed:
        acquire(&comm.match_lock)
        while link[0] != entry:
            link = &link[0].next
        link[0], entry.is_listed = entry.next, False
        release(&comm.match_lock)


cdef Fate look_in_calls(Communicator *comm, uint64_t sender) noexcept nogil:
    cdef PostedReceive *entry = comm.posted_receives
    cdef const Buffer *buffer
    cdef Rts found
    cdef Fault fault
    while entry != NULL:
        buffer = <const Buffer *>entry.buffer
        if buffer == NULL or peek_on_host(buffer, <char *>&found, sizeof(found), &fault) < 0:
            return FATE_UNKNOWN
        if memcmp(found.secret, comm.secret, sizeof(found.secret)) == 0:
            if found.sender == sender:
                return FATE_HELD
        entry = entry.next
    return FATE_FOREIGN


cdef void record_truncation(Communicator *comm, int source, int tag) noexcept nogil:
    pthread_mutex_lock(&lock)
    cdef Truncation *record = comm.truncations
    while record != NULL and (record.source != source or record.tag != tag):
        record = record.next
    if record == NULL:
        record = <Truncation *>malloc(sizeof(Truncation))
        if record != NULL:
            record[0] = Truncation(source, tag, 0, comm.truncations)
            comm.truncations = record
    if record != NULL:
        record.count += 1
    pthread_mutex_unlock(&lock)


cdef inline bint matches(int wanted_source, int wanted_tag, int source, int tag) noexcept nogil:
    return wanted_source in (source, mpi.any_source) and wanted_tag in (tag, mpi.any_tag)


cdef bint take_truncation(Communicator *comm, int source, int tag) noexcept nogil:
    cdef bint is_found = False
    pthread_mutex_lock(&lock)
    cdef Truncation *record = comm.truncations
    cdef Link *link = short_receives.next
    while record != NULL and not is_found:
        is_found = record.count > 0 and matches(record.source, record.tag, source, tag)
        record.count -= is_found
        record = record.next
    while link != &short_receives and not is_found:
        is_found = link.comm == comm and matches(link.source, link.tag, source, tag)
        link = link.next
    pthread_mutex_unlock(&lock)
    return is_found


cdef Fate fate_of_rts(
    Communicator *comm, uint64_t sender, int source, int tag, bint is_final,
) noexcept nogil:
    """A final answer uses up the record of a truncation."""
    if not try_acquire(&comm.match_lock):  # a probe holds it while it opens a message
        return FATE_UNKNOWN
    cdef Fate fate = look_in_calls(comm, sender)
    release(&comm.match_lock)
    if fate == FATE_FOREIGN and is_final and take_truncation(comm, source, tag):
        return FATE_TRUNCATED
    return fate


cdef Progress answer_ping(Operation *operation) noexcept nogil:
    """After every operation has run, so one that has the RTS has said RTS_ACK first."""
    cdef Ping *ping = <Ping *>operation
    if ping.fate == FATE_UNKNOWN:
        ping.fate = fate_of_rts(
            operation.comm, ping.sender.id, ping.sender.rank, ping.tag, ping.is_final
        )
        if ping.fate != FATE_UNKNOWN:
            ping.full_pass = ask_for_full_pass()
        return WAITING
    if full_passes < ping.full_pass:
        return WAITING
    notify(operation.comm, ping.sender.rank, CONTROL_PONG, ping.sender.id, ping.fate)
    ping.deadline = monotonic_seconds() + SECONDS_FOR_NEXT_PING
    operation.advance = await_next_ping
    return MOVED


cdef Progress await_next_ping(Operation *operation) noexcept nogil:
    """An idle process would read it only a quarter of a second later."""
    read_controls(operation.comm)
    return FINISHED if monotonic_seconds() > (<Ping *>operation).deadline else WAITING


cdef void take_ping(Communicator *comm, int rank, const Control *control) noexcept nogil:
    cdef Partner sender = Partner(rank, control.origin)
    cdef Operation *operation = new_operation(sizeof(Ping), answer_ping, comm)
    if operation == NULL:
        notify(comm, sender.rank, CONTROL_PONG, sender.id, FATE_UNKNOWN)
        return
    cdef Ping *ping = <Ping *>operation
    ping.sender, ping.is_final, ping.tag = sender, control.number != 0, <int>control.extra
    submit_later(operation)
    release_operation(operation)


cdef void after_fork_in_child() noexcept nogil:
    memset(&lock, 0, sizeof(lock))


pthread_atfork(NULL, NULL, after_fork_in_child)
set_control_handler(CONTROL_PING, take_ping)
