# What the engine knows of a communicator. There is no module behind this file.
from libc.stdint cimport int64_t, uint64_t
from libc.stdlib cimport free
from libc.string cimport memcmp

from gpucomm._base.threads cimport PolledLock, atomic_add, atomic_load, atomic_publish, atomic_store
from gpucomm._driver.context cimport Context
from gpucomm._mpi.table cimport Handle, Status, mpi
from gpucomm._progress.wire cimport TEXT_SIZE, Control


cdef enum:
    LABEL_SIZE = 128
    RECENT_CALLS = 16


cdef struct Peer:
    uint64_t process  # its `process_identity`; constant
    int64_t routes  # atomic; one bit per route that may still be tried
    # Atomic: one more than this process's number for the GPU that both last used; else 0.
    int64_t shared_device
    unsigned sends_called  # they are posted in that order
    unsigned sends_posted
    bint has_failed  # and has said so; see confirmation.pyx
    bint is_being_pinged  # by one send at a time
    int eager_out_of_band  # see out_of_band.pyx
    # The latest of the communicator's `reads` that found a control message of its unfinished.
    int64_t late_in_read


# A control message whose receive is posted. On a network it may take any number of passes to
# arrive.
cdef struct IncomingControl:
    int64_t number  # among the communicator's
    int peer
    Handle request
    bint is_malformed
    IncomingControl *next
    Control control  # last, since a malformed one may be longer


cdef struct Withdrawal:
    int peer
    uint64_t sender
    Withdrawal *next


# A peer's word that its part of a collective has failed.
cdef struct ErrorNotification:
    int64_t collective  # its number on the communicator
    int peer
    char text[TEXT_SIZE]
    ErrorNotification *next


# One of the communicator's collectives; see agreeing.pyx. Both are atomic.
cdef struct CallSize:
    int64_t number
    int64_t size


# A message that a probe has taken from MPI.
cdef struct Probed:
    Status status  # with the message's true size
    Handle message  # unless `content` is set
    char *content  # all RTS_SIZE bytes, if it had that length
    Probed *next


# On the stack of a call; see native_receives.pxd.
cdef struct PostedReceive:
    bint is_listed
    const void *buffer
    PostedReceive *next


# Short host receives that have failed, perhaps on RTSs whose senders have yet to ask.
cdef struct Truncation:
    int source  # or MPI's wildcard, as may the tag be
    int tag
    int64_t count
    Truncation *next


# Ranks by node. Nodes are in the order of their first ranks.
cdef struct Nodes:
    int count
    int *node_of  # by rank
    int *members  # every rank, node after node
    int *starts  # each node's place in `members`, and then the end


# What a communicator keeps for its collectives. Constant but for the counters, which are atomic.
cdef struct CollectiveState:
    Nodes nodes
    Nodes one_node  # as if all ranks shared one
    bint nodes_keep_order  # `nodes.members` is in rank order

    # Every rank makes the same calls in the same order, so these count alike everywhere.
    int64_t calls
    int64_t persistent_requests
    # MPI matches its own collectives in the order of posting. So whatever has yet to post one on
    # the private communicator holds a sequence number, and holds back all that were called after
    # it.
    int64_t next_sequence
    int64_t current_sequence
    # On Open MPI: open Idups, and calls on the program's communicator that one holds back.
    int64_t idups
    # Set once, after the rest, when this rank's kernels can never reach some peer's memory.
    int64_t is_never_direct
    int why_never_direct  # a Reason
    char never_direct_text[TEXT_SIZE]


# What a stream communicator keeps, under the progress lock unless it is atomic.
cdef struct StreamState:
    void *batches  # newest first; see handover.pyx
    # The rest is for confirmation.pyx.
    void *confirmer
    Context *context  # that it has last queued work in
    double last_use
    uint64_t sources
    uint64_t sources_to_ask
    uint64_t failed_sources
    int answers_due
    bint is_overdue
    bint has_failed
    int64_t is_unsettled  # atomic: there are batches or sources
    int64_t must_wait  # atomic: the program may have read data that is not confirmed


# The part of a CommState that needs no GIL. Operations hold references, so it may outlive that.
cdef struct Communicator:
    # Constant once the communicator is open.
    Handle mpi_comm
    Handle private_comm
    bint has_devices  # if no rank has a driver, there is no private communicator
    bint is_on_stream  # set before its first call; never without devices
    char secret[16]
    int rank
    int size
    char label[LABEL_SIZE]  # for reports; see trace.pyx
    CollectiveState collectives
    StreamState stream

    # Atomic.
    int64_t references
    int64_t closed
    int64_t operations  # that exist and may still need the private communicator
    int64_t duplicates  # made of it so far
    int64_t held_sends  # accepted but not yet posted
    int64_t has_notifications
    int64_t lacks_ipc_events  # this rank cannot make them, or some peer cannot open them
    CallSize agreeing  # with the number 0 if there is none
    CallSize small_calls[<int>RECENT_CALLS]
    int64_t holds  # of the `operations`, those that may yet fetch an object's arrays
    int64_t queued_discards  # whose receives are not posted yet
    int64_t has_late_failure
    char late_failure[TEXT_SIZE]  # written only while that is clear

    # Under the progress lock.
    Peer *peers
    bint listening
    int listeners
    IncomingControl *incoming  # oldest first; the communicator is listening while there are any
    IncomingControl *newest_incoming
    int64_t controls_posted
    int64_t reads
    int open_rendezvous
    int unacknowledged_events
    Handle anchor  # a request that keeps `mpi_comm` valid for held sends, should it be freed
    bint is_anchored
    Handle receives_anchor  # the same for posted receives, from `Free` until they are over
    bint has_receives_anchor
    Withdrawal *withdrawals
    ErrorNotification *notifications
    int64_t last_seen_agreeing
    void *oldest_unconfirmed  # see rendezvous_recv.pyx
    void *newest_unconfirmed

    # Held from looking in the unexpected queue until the receive is posted. Taken before the
    # progress lock.
    PolledLock match_lock
    Probed *unexpected
    PostedReceive *posted_receives

    Truncation *truncations  # under the lock in native_receives.pyx

    Communicator *next


cdef inline void release_communicator(Communicator *comm) noexcept nogil:
    cdef Withdrawal *withdrawal
    cdef Truncation *truncation
    cdef Probed *probed
    cdef ErrorNotification *notification
    if atomic_add(&comm.references, -1) > 0:
        return
    while comm.withdrawals != NULL:
        withdrawal, comm.withdrawals = comm.withdrawals, comm.withdrawals.next
        free(withdrawal)
    while comm.truncations != NULL:
        truncation, comm.truncations = comm.truncations, comm.truncations.next
        free(truncation)
    while comm.unexpected != NULL:
        probed, comm.unexpected = comm.unexpected, comm.unexpected.next
        free(probed)
    while comm.notifications != NULL:
        notification, comm.notifications = comm.notifications, comm.notifications.next
        free(notification)
    free(comm.collectives.nodes.node_of)
    free(comm.peers)
    free(comm)


cdef inline bint is_rts(const Communicator *comm, const char *content) noexcept nogil:
    """For a message of RTS_SIZE bytes."""
    return memcmp(content, comm.secret, sizeof(comm.secret)) == 0


cdef inline void drop_routes(Communicator *comm, int rank, int64_t routes) noexcept nogil:
    """Under the progress lock."""
    atomic_store(&comm.peers[rank].routes, atomic_load(&comm.peers[rank].routes) & ~routes)


cdef inline void note_peers_gpu(
    Communicator *comm, int rank, uint64_t gpu, const Context *context,
) noexcept nogil:
    """`gpu` has the peer's buffer, and the context this rank's. Either may be missing."""
    if gpu and context != NULL and rank != comm.rank:
        atomic_store(&comm.peers[rank].shared_device, (gpu == context.gpu) * (context.device + 1))


cdef inline bint shares_gpu(const Communicator *comm, int rank, int device) noexcept nogil:
    """As far as is known. Their kernels and device copies then take turns, which are dear."""
    return atomic_load(&comm.peers[rank].shared_device) == device + 1


cdef inline int out_of_band_tags() noexcept nogil:
    """How many there are; see wire.pxd."""
    return mpi.largest_tag // 4 - 1


cdef inline int out_of_band_tag(int64_t sequence_number) noexcept nogil:
    return 2 + 2 * <int>(sequence_number % out_of_band_tags())


cdef inline bint is_out_of_band_tag(int tag) noexcept nogil:
    return tag % 2 == 0 and 0 < tag <= 2 * out_of_band_tags()


cdef inline void write_record(CallSize *call, int64_t number, int64_t size) noexcept nogil:
    atomic_publish(&call.number, 0)
    atomic_publish(&call.size, size)
    atomic_publish(&call.number, number)


cdef inline CallSize read_record(const CallSize *call) noexcept nogil:
    """With the number 0 if it is being written."""
    cdef int64_t number = atomic_load(&call.number), size = atomic_load(&call.size)
    return CallSize(number if atomic_load(&call.number) == number else 0, size)


cdef inline void record_agreeing(Communicator *comm, int64_t number, int64_t size) noexcept nogil:
    write_record(&comm.agreeing, number, size)


cdef inline void record_small_call(Communicator *comm, int64_t number, int64_t size) noexcept nogil:
    write_record(&comm.small_calls[number % RECENT_CALLS], number, size)
