from libc.stdint cimport int64_t, uint64_t

from gpucomm._base.counters cimport Route
from gpucomm._base.threads cimport PolledLock, atomic_load, atomic_store
from gpucomm._mpi.table cimport Handle, Status
from gpucomm._transport.wire cimport TEXT_SIZE


cdef struct Peer:
    int64_t routes  # atomic; one bit per Route that may still be tried
    unsigned tickets_issued  # sends are posted in ticket order
    unsigned tickets_served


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


# A message that a probe has taken from MPI.
cdef struct Probed:
    Status status  # with the message's true size
    Handle message  # unless `content` is set
    char *content  # all ENVELOPE_SIZE bytes, if it had that length
    Probed *next


# The state of one wrapped communicator, which all its views share.
cdef struct Channel:
    # Constant once the channel is open.
    Handle comm
    Handle private_comm
    bint has_devices  # if no rank has a driver, there is no private communicator
    char secret[16]
    int rank
    int size
    void *team  # what the collectives keep, in one block that is freed with the channel

    # Atomic.
    int64_t references
    int64_t closed
    int64_t operations  # that exist and may still need the private communicator
    int64_t duplicates  # made of it so far
    int64_t held_sends  # accepted but not yet posted
    int64_t has_alarms

    # Under the engine's lock.
    Peer *peers
    bint listening
    int listeners
    int open_envelopes
    Handle anchor  # a request that keeps `comm` valid for held sends, should it be freed
    bint is_anchored
    Withdrawal *withdrawals
    Alarm *alarms

    # Held from looking in the stash until the receive is posted. Taken before the engine's.
    PolledLock match_lock
    Probed *stash

    Channel *next


cdef void release_channel(Channel *channel) noexcept nogil


cdef inline int64_t route_bit(Route route) noexcept nogil:
    return 1 << <int>route


cdef inline void drop_routes(Channel *channel, int rank, int64_t routes) noexcept nogil:
    """Under the engine's lock."""
    atomic_store(&channel.peers[rank].routes, atomic_load(&channel.peers[rank].routes) & ~routes)
