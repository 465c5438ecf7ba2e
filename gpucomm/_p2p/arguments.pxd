# What every send and receive has in common. There is no module behind this file.
from gpucomm._base.threads cimport atomic_add
from gpucomm._driver.pointer cimport follows_a_stream
from gpucomm._driver.table cimport gc_address, gc_stream
from gpucomm._message.message cimport Buffer
from gpucomm._mpi.table cimport Handle, SendMode, mpi
from gpucomm._progress.communicator cimport Channel, Peer


cdef struct Call:
    Channel *channel
    Handle comm  # the channel's own or its private one
    Buffer buffer
    int peer
    int tag
    SendMode mode
    gc_stream view_stream  # of an `on_stream` view, else NULL
    bint in_stream  # the caller may return once `view_stream` waits for the transfer
    # For a scattered buffer; both last as long as its owner.
    gc_address scratch
    bint *awaits_pack
    const bint *may_post  # for an attachment, else NULL; lasts until the send is over


cdef inline bint involves_gpu(const Call *call) noexcept nogil:
    return follows_a_stream(&call.buffer.memory, call.view_stream)


# MPI matches sends in the order of posting, so one that waits for its stream holds back later
# sends to the same rank. These functions need the engine's lock.
cdef struct Ticket:
    bint is_issued
    unsigned number


cdef inline bint is_my_turn(const Call *call, Ticket *ticket) noexcept nogil:
    cdef Peer *peer = &call.channel.peers[call.peer]
    if call.comm != call.channel.comm:
        return call.may_post == NULL or call.may_post[0]  # each has a tag of its own
    if not ticket.is_issued:
        ticket[0] = Ticket(True, peer.tickets_issued)
        peer.tickets_issued += 1
        atomic_add(&call.channel.held_sends, 1)
    return ticket.number == peer.tickets_served


cdef inline void anchor_comm(const Call *call) noexcept nogil:
    """For a send that stays held after its call returns. MPICH tells us of a `Free` through the
    plain handle only once the communicator is gone, which a request on it puts off."""
    cdef Channel *channel = call.channel
    if call.comm == channel.comm and not channel.is_anchored:
        channel.is_anchored = 0 == mpi.receive_init(
            NULL, 0, mpi.byte, channel.rank, 0, channel.comm, &channel.anchor
        )


cdef inline void pass_turn(const Call *call) noexcept nogil:
    cdef Channel *channel = call.channel
    if call.comm != channel.comm:
        return
    channel.peers[call.peer].tickets_served += 1
    if atomic_add(&channel.held_sends, -1) == 0 and channel.is_anchored:
        channel.is_anchored = False
        mpi.request_free(&channel.anchor)
