# The state of a receive, which receive.pyx starts and rendezvous_recv.pyx carries on if the message
# turns out to be an RTS. There is no module behind this file.
from libc.stdint cimport int64_t

from gpucomm._memory.api cimport HostRecvBuffer, return_recv_buffer
from gpucomm._mpi.table cimport Handle, mpi
from gpucomm._p2p.arguments cimport Arguments
from gpucomm._p2p.packing cimport Packing, unpack_behind
from gpucomm._progress.api cimport (
    FINISHED, Handover, Operation, Progress, fail_mpi, has_failed, record_transfer, release_event,
)
from gpucomm._routes.api cimport PeerCheck, Transfer


cdef struct Receive:
    Operation operation
    Arguments args
    Packing packing
    HostRecvBuffer *recv_buffer
    bint is_discarding  # it takes a message of any size, and keeps none of it
    Handle request
    bint is_posted

    int route_id  # that it is counted under
    int64_t size  # what will be delivered: the message, or as much as fits
    bint is_truncated
    Transfer transfer  # an eager message's upload keeps its state there, as a route would

    # For a rendezvous only.
    PeerCheck peer_check
    Handover handover
    # Among the communicator's receives that were left to a stream.
    bint is_unconfirmed
    int64_t is_copied  # atomic
    int64_t is_overdue  # atomic
    Receive *older
    Receive *newer


cdef inline void expect_message(Receive *receive, int64_t size) noexcept nogil:
    receive.size = receive.transfer.size = min(size, receive.args.buffer.size)
    receive.is_truncated = size > receive.size and not receive.is_discarding
    receive.transfer.address = receive.args.buffer.address
    receive.transfer.memory = &receive.args.buffer.memory
    mpi.set_elements(&receive.operation.status, mpi.byte, receive.size)


cdef inline void unpack_once_queued(Receive *receive) noexcept nogil:
    cdef Transfer *transfer = &receive.transfer
    if transfer.is_queued:
        unpack_behind(
            &receive.operation, &receive.packing, transfer.role, transfer.stream, receive.size
        )


cdef inline Progress end_receive(Receive *receive) noexcept nogil:
    cdef Operation *operation = &receive.operation
    if receive.is_truncated and not has_failed(operation):
        fail_mpi(operation, mpi.err_truncate)
    record_transfer(
        operation, "received", "from", receive.transfer.peer.rank, receive.route_id, receive.size
    )
    release_event(&receive.transfer.ready_event)
    if receive.recv_buffer != NULL:
        return_recv_buffer(receive.recv_buffer)
    return FINISHED
