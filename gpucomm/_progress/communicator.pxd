from libc.stdint cimport int64_t, uint64_t

from gpucomm._base.counters cimport Route
from gpucomm._base.threads cimport PolledLock, atomic_load, atomic_store
from gpucomm._mpi.table cimport Handle, Status
from gpucomm._progress.wire cimport TEXT_SIZE, Note


cdef enum:
    LABEL_SIZE = 128
    RECENT_CALLS = 16


cdef struct Peer:
    uint64_t process  # its `process_identity`; constant
    int64_t routes  # atomic; one bit per Route that may still be tried
    unsigned tickets_issued  # sends are posted in ticket order
    unsigned tickets_served
    bint is_being_pinged  # by one send at a time
    int eager_attachments  # see flow_control.pyx
    int64_t late_in_read  # the latest of the channel's `reads` that found a note of its unfinished


# A note whose receive is posted. On a network it may take any number of passes to arrive.
cdef struct IncomingNote:
    int64_t number  # among the channel's
    int peer
    Handle request
    bint is_malformed
    IncomingNote *next
    Note note  # last, since a malformed one may be longer


cdef struct Withdrawal:
    int peer
    uint64_t sender
    Withdrawal *next


# A peer's word that its part of a collective has failed.
cdef struct Alarm:
    int64_t collective  # its number on the channel
    int peer
    char text[TEXT_SIZE]
    Alarm *next


# One of the channel's collectives; see sizes.pyx. Both are atomic.
cdef struct CallSize:
    int64_t number
    int64_t size


# A message that a probe has taken from MPI.
cdef struct Probed:
    Status status  # with the message's true size
    Handle message  # unless `content` is set
    char *content  # all ENVELOPE_SIZE bytes, if it had that length
    Probed *next


# On the stack of a call; see native_receives.pxd.
cdef struct PostedReceive:
    bint is_listed
    const void *buffer
    PostedReceive *next


# Short host receives that have failed, perhaps on envelopes whose senders have yet to ask.
cdef struct Truncation:
    int source  # or MPI's wildcard, as may the tag be
    int tag
    int64_t count
    Truncation *next


# The state of one wrapped communicator, which all its views share.
cdef struct Channel:
    # Constant once the channel is open.
    Handle comm
    Handle private_comm
    bint has_devices  # if no rank has a driver, there is no private communicator
    char secret[16]
    int rank
    int size
    char label[LABEL_SIZE]  # for reports; see trace.pyx
    void *team  # what the collectives keep, in one block that is freed with the channel

    # Atomic.
    int64_t references
    int64_t closed
    int64_t operations  # that exist and may still need the private communicator
    int64_t duplicates  # made of it so far
    int64_t held_sends  # accepted but not yet posted
    int64_t has_alarms
    CallSize agreeing  # with the number 0 if there is none
    CallSize small_calls[<int>RECENT_CALLS]
    int64_t holds  # of the `operations`, those that may yet fetch an object's arrays
    int64_t queued_discards  # whose receives are not posted yet
    int64_t has_late_failure
    char late_failure[TEXT_SIZE]  # written only while that is clear

    # Under the engine's lock.
    Peer *peers
    bint listening
    int listeners
    IncomingNote *incoming  # oldest first; the channel is listening while there are any
    IncomingNote *newest_incoming
    int64_t notes_posted
    int64_t reads
    int open_envelopes
    Handle anchor  # a request that keeps `comm` valid for held sends, should it be freed
    bint is_anchored
    Handle receives_anchor  # the same for posted receives, from `Free` until they are over
    bint has_receives_anchor
    Withdrawal *withdrawals
    Alarm *alarms
    int64_t last_seen_agreeing
    void *oldest_unconfirmed  # see late_failures.pyx
    void *newest_unconfirmed

    # Held from looking in the stash until the receive is posted. Taken before the engine's.
    PolledLock match_lock
    Probed *stash
    PostedReceive *posted_receives

    Truncation *truncations  # under the lock in native_receives.pyx

    Channel *next


cdef int largest_tag  # MPI's; constant once the transport has started
cdef void set_largest_tag(int tag) noexcept
# Atomic: over all channels, freed ones too.
cdef int64_t late_failures

cdef void release_channel(Channel *channel) noexcept nogil
# For a failure that no call is there to raise. Needs the engine's lock.
cdef void keep_late_failure(Channel *channel, const char *text) noexcept nogil


cdef inline int64_t route_bit(Route route) noexcept nogil:
    return 1 << <int>route


cdef inline void drop_routes(Channel *channel, int rank, int64_t routes) noexcept nogil:
    """Under the engine's lock."""
    atomic_store(&channel.peers[rank].routes, atomic_load(&channel.peers[rank].routes) & ~routes)


cdef inline int attachment_tags() noexcept nogil:
    """How many there are; see wire.pxd."""
    return largest_tag // 4 - 1


cdef inline int attachment_tag(int64_t ticket) noexcept nogil:
    return 2 + 2 * <int>(ticket % attachment_tags())


cdef inline bint is_attachment_tag(int tag) noexcept nogil:
    return tag % 2 == 0 and 0 < tag <= 2 * attachment_tags()
