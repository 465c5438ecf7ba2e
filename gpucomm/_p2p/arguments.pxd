# What every send and receive has in common. There is no module behind this file.
from gpucomm._base.threads cimport atomic_add
from gpucomm._driver.context cimport Context
from gpucomm._driver.pointer cimport follows_a_stream
from gpucomm._driver.table cimport gc_address, gc_stream
from gpucomm._memory.api cimport POOL_MEDIUM, stock_pool
from gpucomm._message.buffer cimport Buffer
from gpucomm._mpi.table cimport Handle, SendMode, mpi
from gpucomm._progress.api cimport Communicator, Peer, shares_gpu


cdef struct Arguments:
    Communicator *comm
    Handle mpi_comm  # the communicator's own or its private one
    Buffer buffer
    int peer
    int tag
    SendMode mode
    gc_stream view_stream  # of an `on_stream` view, else NULL
    bint in_stream  # the caller may return once `view_stream` waits for the transfer
    bint may_hand_over  # takes its place on a stream communicator
    void *ring_slot  # see send_ring.pxd; the send gives it back
    # For a buffer that needs a stand-in; both last as long as its owner, or as that slot.
    gc_address scratch
    bint *awaits_pack
    const bint *may_post  # for an out-of-band buffer, else NULL; lasts until the send is over


cdef inline bint involves_gpu(const Arguments *args) noexcept nogil:
    return follows_a_stream(&args.buffer.memory, args.view_stream)


cdef inline bint needs_room_for_rts(const Arguments *args) noexcept nogil:
    """Apart from the receive's own buffer. On a stream communicator an RTS may stand for a message
    that is shorter than itself."""
    cdef Communicator *comm = args.comm
    return comm.is_on_stream and args.peer != mpi.proc_null and args.mpi_comm == comm.mpi_comm


cdef inline bint is_stocked(Communicator *comm, int peer, Context *context) noexcept nogil:
    """The rendezvous that tells two ranks that they share a GPU also pins what their later
    messages will need, so that one message is still enough of a warm-up."""
    return (
        context == NULL or comm.is_on_stream or not shares_gpu(comm, peer, context.device)
        or stock_pool(POOL_MEDIUM, context)
    )


# MPI matches sends in the order of posting, so one that waits for its stream holds back later
# sends to the same rank. These functions need the progress lock.
cdef struct SendSequence:
    bint is_issued
    unsigned number


cdef inline bint is_next_send(const Arguments *args, SendSequence *sequence) noexcept nogil:
    cdef Peer *peer = &args.comm.peers[args.peer]
    if args.mpi_comm != args.comm.mpi_comm:
        return args.may_post == NULL or args.may_post[0]  # each has a tag of its own
    if not sequence.is_issued:
        sequence[0] = SendSequence(True, peer.sends_called)
        peer.sends_called += 1
        atomic_add(&args.comm.held_sends, 1)
    return sequence.number == peer.sends_posted


cdef inline void anchor_comm(const Arguments *args) noexcept nogil:
    """For a send that stays held after its call returns. MPICH tells us of a `Free` through the
    plain handle only once the communicator is gone, which a request on it puts off."""
    cdef Communicator *comm = args.comm
    if args.mpi_comm == comm.mpi_comm and not comm.is_anchored:
        comm.is_anchored = 0 == mpi.receive_init(
            NULL, 0, mpi.byte, comm.rank, 0, comm.mpi_comm, &comm.anchor
        )


cdef inline void advance_send_sequence(const Arguments *args) noexcept nogil:
    cdef Communicator *comm = args.comm
    if args.mpi_comm != comm.mpi_comm:
        return
    comm.peers[args.peer].sends_posted += 1
    if atomic_add(&comm.held_sends, -1) == 0 and comm.is_anchored:
        comm.is_anchored = False
        mpi.request_free(&comm.anchor)
