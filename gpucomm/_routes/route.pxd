# What a route is, and all that it sees of a message. There is no module behind this file.
from libc.stdint cimport int64_t, uint64_t

from gpucomm._base.counters cimport Reason
from gpucomm._driver.context cimport Context, StreamRole
from gpucomm._driver.pointer cimport Memory
from gpucomm._driver.table cimport Fault, gc_stream
from gpucomm._memory.api cimport Mapping
from gpucomm._progress.api cimport (
    REFUSAL_SIZE, Control, Event, IpcEventHandle, Operation, Partner, RemoteKey, StreamOrder,
)


cdef enum:
    STATE_WORDS = 96


cdef struct Route


# Why a route does not carry a message. The functions in table.pxd fill it in.
cdef struct Refusal:
    Reason reason
    Fault fault  # zero unless the driver is the cause
    bint is_lasting  # at the receiver: both ends give the route up for good
    char text[REFUSAL_SIZE]


# One end of a rendezvous. A route reads it, and writes only what is marked as the route's.
cdef struct Transfer:
    Operation *operation
    Partner peer
    const Route *route  # NULL while none is being tried
    bint is_sending
    char *address  # of contiguous bytes
    const Memory *memory
    # The bytes to move. At the sender they fall with the CTS, and at the receiver if the sender
    # fails.
    int64_t size
    Event ready_event  # the work on this end's buffer; it has no handle once that is over
    StreamOrder order  # of that event
    bint is_in_stream  # this end's call may return once its stream waits for the transfer
    bint may_hand_over  # both ends are on a stream communicator, and can leave it to their streams
    bint is_ready  # the sender's data is, as far as this end knows
    bint is_cleared  # the CTS has been sent, or has come

    # At the sender: what the receiver has said.
    bint is_acknowledged
    bint wants_ready_event  # in place of waiting for READY
    int64_t largest_chunk
    bint is_finished
    int64_t bytes_sent  # the route's: those that the receiver must take, even after a failure

    # At the receiver.
    RemoteKey key
    bint is_peer_in_stream
    IpcEventHandle peer_ready_event  # from the RTS, or from READY_EVENT
    bint is_withdrawn
    # The route's, once its last copy is queued: where, so that an unpack can follow it. A null
    # stream is the internal one for the role. With a `done_event`, a caller's stream may take over.
    bint is_queued
    StreamRole role
    gc_stream stream
    Event done_event
    # With this set, the route's `release` puts the mapping that the copy reads here.
    bint is_handed_over
    Mapping *mapping

    int64_t state[STATE_WORDS]  # the route's own; zero when it is first called


# Every function runs under the progress lock, and must not wait; only `offer` and `stand_by` also
# run on the sender's own thread, before that. Those that return an int give a Progress, or -1 with
# the refusal filled in; then the sender tries the next route.
cdef struct Route:
    # From its row in route_table.py.
    int id
    bint copies_between_gpus
    bint takes_host_buffers

    size_t state_size
    # Sender: fills in the key. Called until it is FINISHED.
    int (*offer)(Transfer *, RemoteKey *, Refusal *) noexcept nogil
    # Sender, optional: another route has been offered, and this one is next. False to be called
    # again.
    bint (*stand_by)(Context *) noexcept nogil
    # Sender, optional: called at every pass from the RTS_ACK on. True if anything moved.
    bint (*send)(Transfer *) noexcept nogil
    # Receiver, optional: readies whatever the key names. Called until it is FINISHED.
    int (*accept)(Transfer *, Refusal *) noexcept nogil
    # Receiver: WAITING until it starts, and may refuse only until then. From there on it is called
    # until it is FINISHED, even after a failure.
    int (*receive)(Transfer *, Refusal *) noexcept nogil
    # Optional, for a control message of a kind that only routes use. False if it is malformed.
    bint (*on_control)(Transfer *, const Control *) noexcept nogil
    # Optional: gives back what it has taken, at either end. Called until it is true.
    bint (*release)(Transfer *) noexcept nogil


cdef inline bint is_buffer_free(const Transfer *transfer) noexcept nogil:
    """At the receiver: whether the work that uses its buffer is over."""
    return transfer.ready_event.handle == NULL


cdef inline uint64_t peer_process(const Transfer *transfer) noexcept nogil:
    return transfer.operation.comm.peers[transfer.peer.rank].process
