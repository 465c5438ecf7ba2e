"""The host receives that MPI carries alone, kept only to tell a sender who has its envelope.

If none of these has it, and no operation, then a receive outside gpucomm has taken it for data.
"""

cimport cython
from libc.stdlib cimport malloc
from libc.string cimport memcmp, memset

from gpucomm._base.threads cimport (
    acquire, atomic_add, pthread_atfork, pthread_mutex_lock, pthread_mutex_t, pthread_mutex_unlock,
    release, try_acquire,
)
from gpucomm._p2p.repack cimport peek
from gpucomm._progress.communicator cimport Truncation, release_channel
from gpucomm._progress.wire cimport Envelope

# Guards the ring and the channels' truncations. Nothing that can block is called while it is held.
cdef pthread_mutex_t lock
cdef Link short_receives
short_receives.previous = short_receives.next = &short_receives


@cython.final
@cython.no_gc
@cython.freelist(32)
cdef class ShortReceive:
    def __dealloc__(self):
        cdef Link *link = &self.link
        if link.channel == NULL:
            return
        pthread_mutex_lock(&lock)
        link.previous.next, link.next.previous = link.next, link.previous
        pthread_mutex_unlock(&lock)
        release_channel(link.channel)


cdef ShortReceive watch_short_receive(const Call *call, object owner):
    cdef ShortReceive receive = ShortReceive.__new__(ShortReceive)
    cdef Link *link = &receive.link
    receive.owner, link.channel, link.source, link.tag = owner, call.channel, call.peer, call.tag
    atomic_add(&call.channel.references, 1)
    pthread_mutex_lock(&lock)
    link.previous, link.next = &short_receives, short_receives.next
    link.previous.next = link.next.previous = link
    pthread_mutex_unlock(&lock)
    return receive


cdef void list_receive(Channel *channel, PostedReceive *entry, const Buffer *buffer) noexcept nogil:
    entry[0] = PostedReceive(True, buffer, channel.posted_receives)
    channel.posted_receives = entry


cdef void unlist_receive(Channel *channel, PostedReceive *entry) noexcept nogil:
    cdef PostedReceive **link = &channel.posted_receives
    if entry.is_listed:
        acquire(&channel.match_lock)
        while link[0] != entry:
            link = &link[0].next
        link[0], entry.is_listed = entry.next, False
        release(&channel.match_lock)


cdef Fate look_in_calls(Channel *channel, uint64_t sender) noexcept nogil:
    cdef PostedReceive *entry = channel.posted_receives
    cdef const Buffer *buffer
    cdef Envelope found
    while entry != NULL:
        buffer = <const Buffer *>entry.buffer
        if buffer == NULL or peek(buffer, <char *>&found, sizeof(found)):
            return FATE_UNKNOWN
        if memcmp(found.secret, channel.secret, sizeof(found.secret)) == 0:
            if found.sender == sender:
                return FATE_HELD
        entry = entry.next
    return FATE_FOREIGN


cdef void note_truncation(Channel *channel, int source, int tag) noexcept nogil:
    pthread_mutex_lock(&lock)
    cdef Truncation *record = channel.truncations
    while record != NULL and (record.source != source or record.tag != tag):
        record = record.next
    if record == NULL:
        record = <Truncation *>malloc(sizeof(Truncation))
        if record != NULL:
            record[0] = Truncation(source, tag, 0, channel.truncations)
            channel.truncations = record
    if record != NULL:
        record.count += 1
    pthread_mutex_unlock(&lock)


cdef inline bint matches(int wanted_source, int wanted_tag, int source, int tag) noexcept nogil:
    return wanted_source in (source, mpi.any_source) and wanted_tag in (tag, mpi.any_tag)


cdef bint take_truncation(Channel *channel, int source, int tag) noexcept nogil:
    cdef bint is_found = False
    pthread_mutex_lock(&lock)
    cdef Truncation *record = channel.truncations
    cdef Link *link = short_receives.next
    while record != NULL and not is_found:
        is_found = record.count > 0 and matches(record.source, record.tag, source, tag)
        record.count -= is_found
        record = record.next
    while link != &short_receives and not is_found:
        is_found = link.channel == channel and matches(link.source, link.tag, source, tag)
        link = link.next
    pthread_mutex_unlock(&lock)
    return is_found


cdef Fate fate_of_envelope(
    Channel *channel, uint64_t sender, int source, int tag, bint is_final,
) noexcept nogil:
    if not try_acquire(&channel.match_lock):  # a probe holds it while it opens a message
        return FATE_UNKNOWN
    cdef Fate fate = look_in_calls(channel, sender)
    release(&channel.match_lock)
    if fate == FATE_FOREIGN and is_final and take_truncation(channel, source, tag):
        return FATE_TRUNCATED
    return fate


cdef void after_fork_in_child() noexcept nogil:
    memset(&lock, 0, sizeof(lock))


pthread_atfork(NULL, NULL, after_fork_in_child)
