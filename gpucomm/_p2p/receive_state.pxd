# The state of a receive, which receive.pyx starts and rendezvous_recv.pyx carries on if the message
# turns out to be an envelope. There is no module behind this file.
from libc.stdint cimport int64_t
from libc.string cimport memcmp

from gpucomm._base.counters cimport Route
from gpucomm._driver.context cimport LANE_DEVICE, LANE_UPLOAD
from gpucomm._memory.host_buffers cimport Landing, return_landing
from gpucomm._memory.ipc_handle cimport Exported
from gpucomm._memory.mappings cimport Mapping
from gpucomm._mpi.table cimport Handle, mpi
from gpucomm._p2p.arguments cimport Call
from gpucomm._p2p.packing cimport Packing, has_moved, unpack_behind
from gpucomm._progress.communicator cimport Channel
from gpucomm._progress.control cimport Partner
from gpucomm._progress.events cimport Marker, drop_marker
from gpucomm._progress.operation cimport (
    FINISHED, Operation, Progress, fail_mpi, has_failed, record_transfer,
)
from gpucomm._progress.wire cimport Envelope, SignalName
from gpucomm._routes.ipc cimport Relay, Signal, StreamOrder
from gpucomm._routes.pipeline cimport Pipeline, is_empty


cdef struct Reception:
    Operation operation
    Call call
    Marker gate
    Packing packing
    Landing *landing
    bint is_discarding  # it takes a message of any size, and keeps none of it
    Handle request
    bint is_posted

    Partner sender
    Route route
    int64_t size  # what will be delivered: the message, or as much as fits
    bint is_truncated
    Pipeline pipeline

    # For an envelope only. Its offer and `ready` are kept up to date from notes.
    Envelope envelope
    bint has_offer
    Exported sample
    bint has_sample
    Mapping *mapping
    Marker copied
    SignalName sender_signal
    bint has_sender_signal
    bint waits_on_host
    StreamOrder order  # of the gate
    Relay *relay
    Signal *signal
    bint sender_has_waited
    # Among the channel's receives that were left to a stream.
    bint is_unconfirmed
    int64_t is_copied  # atomic
    int64_t is_overdue  # atomic
    Reception *older
    Reception *newer


cdef inline bint is_envelope(const Channel *channel, const char *content) noexcept nogil:
    """For a message of ENVELOPE_SIZE bytes."""
    return memcmp(content, channel.secret, sizeof(channel.secret)) == 0


cdef inline void expect_message(Reception *reception, int64_t size) noexcept nogil:
    reception.size = min(size, reception.call.buffer.size)
    reception.is_truncated = size > reception.size and not reception.is_discarding
    mpi.set_elements(&reception.operation.status, mpi.byte, reception.size)


cdef inline bint is_delivered(Reception *reception) noexcept nogil:
    """Whether every chunk has arrived and been unpacked."""
    cdef Operation *operation = &reception.operation
    cdef Pipeline *pipeline = &reception.pipeline
    if pipeline.bytes_started < pipeline.size or pipeline.handed < pipeline.started:
        return False
    unpack_behind(
        operation, &reception.packing, LANE_UPLOAD if pipeline.peer_ring == NULL else LANE_DEVICE,
        NULL, reception.size,
    )
    return is_empty(pipeline) and has_moved(operation, &reception.packing, reception.size)


cdef inline Progress end_reception(Reception *reception) noexcept nogil:
    cdef Operation *operation = &reception.operation
    if reception.is_truncated and not has_failed(operation):
        fail_mpi(operation, mpi.err_truncate)
    record_transfer(
        operation, "received", "from", reception.sender.rank, reception.route, reception.size
    )
    drop_marker(&reception.gate)
    if reception.landing != NULL:
        return_landing(reception.landing)
    return FINISHED
