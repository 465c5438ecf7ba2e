"""What the helper thread does for the open channels a few times a second, even in an idle process.

It reads the notes that no transfer is listening for, and has mappings closed that are of no use.
"""

from libc.stdint cimport int64_t, uint64_t
from libc.stdlib cimport free, malloc
from libc.string cimport memset

from gpucomm._base.threads cimport (
    atomic_add, atomic_load, atomic_store, pthread_atfork, pthread_mutex_lock, pthread_mutex_t,
    pthread_mutex_unlock,
)
from gpucomm._memory.importers cimport check_exports
from gpucomm._memory.ipc_cache cimport forget_unreachable
from gpucomm._p2p.sizes cimport read_record
from gpucomm._progress.communicator cimport CallSize, release_channel
from gpucomm._progress.control cimport notify, read_notes
from gpucomm._progress.engine cimport run_as_turn, start_housekeeping
from gpucomm._progress.wire cimport NOTE_AGREEING, NoteKind

cdef enum:
    ROUNDS_BETWEEN_CHECKS = 4
    EMPTY_READS = 3  # a probe may only fetch from the network what the next one will find


cdef struct Notification:
    Channel *channel
    int rank
    NoteKind kind
    int64_t number
    bint was_sent


# Guards the list. Nothing that can block is called while it is held.
cdef pthread_mutex_t lock
cdef Channel *open_channels = NULL
cdef int channel_count = 0
cdef int rounds = 0  # the helper's
cdef int64_t is_off = 0  # atomic


cdef void list_channel(Channel *channel) noexcept nogil:
    global channel_count, open_channels
    pthread_mutex_lock(&lock)
    channel.next, open_channels = open_channels, channel
    channel_count += 1
    pthread_mutex_unlock(&lock)
    if channel.has_devices:
        start_housekeeping(keep_house)


cdef void unlist_channel(Channel *channel) noexcept nogil:
    global channel_count
    cdef Channel **link = &open_channels
    pthread_mutex_lock(&lock)
    while link[0] != channel:
        link = &link[0].next
    link[0] = channel.next
    channel_count -= 1
    pthread_mutex_unlock(&lock)


cdef int count_open_channels() noexcept nogil:
    pthread_mutex_lock(&lock)
    cdef int count = channel_count
    pthread_mutex_unlock(&lock)
    return count


cdef Channel *any_open_channel() noexcept nogil:
    pthread_mutex_lock(&lock)
    cdef Channel *channel = open_channels
    if channel != NULL:
        atomic_add(&channel.references, 1)
    pthread_mutex_unlock(&lock)
    return channel


cdef Channel *channel_to(uint64_t process, int *rank) noexcept nogil:
    """With a new reference: the oldest, which the other end is the least likely to have freed."""
    cdef Channel *found = NULL
    cdef int peer
    pthread_mutex_lock(&lock)
    cdef Channel *channel = open_channels
    while channel != NULL:
        for peer in range(channel.size if channel.has_devices else 0):
            if channel.peers[peer].process == process:
                found, rank[0] = channel, peer
        channel = channel.next
    if found != NULL:
        atomic_add(&found.references, 1)
    pthread_mutex_unlock(&lock)
    return found


cdef bint is_reachable(uint64_t process) noexcept nogil:
    cdef int rank = 0
    cdef Channel *channel = channel_to(process, &rank)
    if channel != NULL:
        release_channel(channel)
    return channel != NULL


cdef void notify_if_open(void *argument) noexcept nogil:
    cdef Notification *it = <Notification *>argument
    it.was_sent = not atomic_load(&it.channel.closed) and not atomic_load(&is_off)
    if it.was_sent:
        notify(it.channel, it.rank, it.kind, 0, it.number)


cdef bint notify_process(uint64_t process, NoteKind kind, int64_t number) noexcept nogil:
    cdef Notification notification = Notification(NULL, 0, kind, number, False)
    notification.channel = channel_to(process, &notification.rank)
    if notification.channel != NULL:
        run_as_turn(notify_if_open, &notification)
        release_channel(notification.channel)
    return notification.was_sent


cdef void look_after(void *argument) noexcept nogil:
    cdef Channel *channel = <Channel *>argument
    cdef CallSize agreeing = read_record(&channel.agreeing)
    cdef int empty_reads = 0
    if atomic_load(&channel.closed) or atomic_load(&is_off):
        return
    while empty_reads < EMPTY_READS:
        empty_reads = 0 if read_notes(channel) else empty_reads + 1
    if rounds == 0:
        if agreeing.number and agreeing.number == channel.last_seen_agreeing:
            notify(
                channel, (channel.rank + 1) % channel.size, NOTE_AGREEING, 0, agreeing.number,
                agreeing.size,
            )
        channel.last_seen_agreeing = agreeing.number


cdef void look_after_channels() noexcept nogil:
    cdef int index, count = 0
    pthread_mutex_lock(&lock)
    cdef Channel **channels = <Channel **>malloc(channel_count * sizeof(Channel *))
    cdef Channel *channel = NULL if channels == NULL else open_channels
    while channel != NULL:
        if channel.has_devices:
            atomic_add(&channel.references, 1)
            channels[count] = channel
            count += 1
        channel = channel.next
    pthread_mutex_unlock(&lock)
    for index in range(count):
        run_as_turn(look_after, channels[index])
        release_channel(channels[index])
    free(channels)


cdef void keep_house() noexcept nogil:
    global rounds
    if atomic_load(&is_off):
        return
    rounds = (rounds + 1) % ROUNDS_BETWEEN_CHECKS
    look_after_channels()
    if rounds == 0:
        check_exports(notify_process)
        forget_unreachable(is_reachable)


cdef void set_off(void *_unused) noexcept nogil:
    atomic_store(&is_off, 1)


cdef void stop_housekeeping() noexcept nogil:
    run_as_turn(set_off, NULL)


def switch_off() -> None:
    """For a process that reads a private communicator's notes by hand."""
    with nogil:
        stop_housekeeping()


cdef void after_fork_in_child() noexcept nogil:
    memset(&lock, 0, sizeof(lock))


pthread_atfork(NULL, NULL, after_fork_in_child)
