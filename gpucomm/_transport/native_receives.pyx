"""The host receives that MPI carries alone, kept only to tell a sender who has its envelope.

If none of these has it, and no operation, then a receive outside gpucomm has taken it for data.
"""

cimport cython
from libc.string cimport memcmp, memset

from gpucomm._base.threads cimport (
    acquire, atomic_add, atomic_load, pthread_atfork, pthread_mutex_lock, pthread_mutex_t,
    pthread_mutex_unlock, release, try_acquire,
)
from gpucomm._message.message cimport LAYOUT_BYTES
from gpucomm._transport.channel_state cimport release_channel
from gpucomm._transport.repack cimport peek
from gpucomm._transport.wire cimport Envelope

# Guards the ring. Nothing that can block is called while it is held.
cdef pthread_mutex_t lock
cdef Link short_receives
short_receives.previous = short_receives.next = &short_receives


cdef bint may_have_truncated(const Link *link) noexcept nogil:
    """With no address, the buffer has gaps and is not looked into."""
    cdef size_t size = min(<size_t>link.size, sizeof(link.channel.secret))
    if size == 0 or link.address == NULL:
        return size > 0
    return memcmp(link.address, link.channel.secret, size) == 0


@cython.final
@cython.no_gc
@cython.freelist(32)
cdef class ShortReceive:
    def __dealloc__(self):
        cdef Link *link = &self.link
        if link.channel == NULL:
            return
        if link.address != NULL and may_have_truncated(link):
            atomic_add(&link.channel.truncations, 1)
        pthread_mutex_lock(&lock)
        link.previous.next, link.next.previous = link.next, link.previous
        pthread_mutex_unlock(&lock)
        release_channel(link.channel)


cdef ShortReceive watch_short_receive(Channel *channel, const Buffer *buffer, object owner):
    cdef ShortReceive receive = ShortReceive.__new__(ShortReceive)
    cdef Link *link = &receive.link
    receive.owner, link.channel, link.size = owner, channel, buffer.size
    link.address = buffer.address if buffer.layout == LAYOUT_BYTES else NULL
    atomic_add(&channel.references, 1)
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


cdef bint find_truncation(Channel *channel) noexcept nogil:
    pthread_mutex_lock(&lock)
    cdef Link *link = short_receives.next
    while link != &short_receives and not (link.channel == channel and may_have_truncated(link)):
        link = link.next
    pthread_mutex_unlock(&lock)
    if link == &short_receives and atomic_load(&channel.truncations):
        atomic_add(&channel.truncations, -1)
        return True
    return link != &short_receives


cdef Fate fate_of_envelope(Channel *channel, uint64_t sender, bint is_final) noexcept nogil:
    if not try_acquire(&channel.match_lock):  # a probe holds it while it opens a message
        return FATE_UNKNOWN
    cdef Fate fate = look_in_calls(channel, sender)
    release(&channel.match_lock)
    if fate == FATE_FOREIGN and is_final and find_truncation(channel):
        return FATE_TRUNCATED
    return fate


cdef void after_fork_in_child() noexcept nogil:
    memset(&lock, 0, sizeof(lock))


pthread_atfork(NULL, NULL, after_fork_in_child)
