"""Receives that MPI cannot complete alone: into device memory, or large enough for an envelope."""

from libc.limits cimport INT_MAX
from libc.stdint cimport int64_t
from libc.stdlib cimport free
from libc.string cimport memcpy

from gpucomm._base.counters cimport ROUTE_HOST, ROUTE_INLINE, ROUTE_STAGED
from gpucomm._driver.pointer cimport is_on_device
from gpucomm._memory.host_buffers cimport Landing, take_landing
from gpucomm._message.message cimport LAYOUT_MIXED, Buffer
from gpucomm._mpi.table cimport (
    Handle, bytes_in, mend_null_status, mpi, post_matched_receive, post_receive, source_of,
)
from gpucomm._p2p.arguments cimport involves_gpu
from gpucomm._p2p.native_receives cimport is_short_receive, note_truncation
from gpucomm._p2p.packing cimport prepare_unpack
from gpucomm._p2p.receive_state cimport (
    Reception, end_reception, expect_message, is_delivered, is_envelope,
)
from gpucomm._p2p.rendezvous_recv cimport open_envelope
from gpucomm._p2p.repack cimport mebibyte_type, peek, unpack
from gpucomm._progress.events cimport bind_to_stream, has_passed, mark_stream
from gpucomm._progress.operation cimport (
    MOVED, TRANSFER_FAILURE, WAITING, Progress, cancellable_is_over, fail, fail_mpi, has_failed,
    new_operation, was_cancelled,
)
from gpucomm._progress.wire cimport ENVELOPE_SIZE, Envelope
from gpucomm._routes.ipc cimport place_in_stream
from gpucomm._routes.pipeline cimport pull

from gpucomm._base import settings
from gpucomm._mpi import workarounds

cdef enum:
    MEBIBYTE = 1 << 20

cdef bint overruns_short_receives = workarounds.OVERRUNS_SHORT_RECEIVES
cdef int64_t inline_limit = settings.INLINE_LIMIT


cdef int64_t room_needed(const Reception *reception) noexcept nogil:
    """No more is posted, since some networks pin a receive buffer as it is posted."""
    cdef int64_t size = inline_limit if reception.is_discarding else reception.call.buffer.size
    if size > INT_MAX:
        return (size + MEBIBYTE - 1) // MEBIBYTE * MEBIBYTE
    return max(size, <int64_t>ENVELOPE_SIZE)


cdef int reserve_landing(Reception *reception) noexcept nogil:
    if reception.landing == NULL:
        reception.landing = take_landing(room_needed(reception))
    if reception.landing == NULL:
        return fail(&reception.operation, TRANSFER_FAILURE, "out of host address space")
    return 0


cdef Operation *prepare_receive(const Call *call) noexcept nogil:
    cdef Operation *operation = new_operation(sizeof(Reception), await_message, call.channel)
    cdef Reception *reception = <Reception *>operation
    if operation == NULL:
        return NULL
    reception.call = call[0]
    cdef Buffer *buffer = &reception.call.buffer
    if involves_gpu(call):
        if (
            bind_to_stream(operation, buffer, call.view_stream) == 0
            and mark_stream(operation, buffer.stream, &reception.gate) == 0
            and prepare_unpack(operation, &reception.packing, &reception.call) == 0
        ):
            if call.in_stream:
                reception.order = place_in_stream(buffer.stream, operation.context)
            reserve_landing(reception)
    elif buffer.layout == LAYOUT_MIXED and buffer.size >= ENVELOPE_SIZE:
        if call.channel.has_devices:
            reserve_landing(reception)
    return operation


cdef Operation *prepare_discarding_receive(const Call *call) noexcept nogil:
    cdef Operation *operation = prepare_receive(call)
    if operation != NULL:
        (<Reception *>operation).is_discarding = True
        reserve_landing(<Reception *>operation)
    return operation


cdef int post_into(
    Reception *reception, Probed *probed, char *address, int64_t count, Handle datatype,
) noexcept nogil:
    cdef Call *call = &reception.call
    if probed != NULL:
        return post_matched_receive(address, count, datatype, &probed.message, &reception.request)
    return post_receive(
        address, count, datatype, call.peer, call.tag, call.comm, &reception.request
    )


cdef int post_with_gap(Reception *reception, Probed *probed, int size) noexcept nogil:
    """Open MPI overruns only a receive buffer that is contiguous."""
    cdef int[2] lengths = [size, 1]
    cdef int64_t[2] offsets = [0, size + 1]
    cdef Handle datatype = 0
    cdef int code = mpi.type_hindexed(2, lengths, offsets, mpi.byte, &datatype)
    if code == 0:
        code = mpi.type_commit(&datatype)
        code = code or post_into(reception, probed, reception.landing.address, 1, datatype)
        mpi.type_free(&datatype)
    return code


cdef int post(Reception *reception, Probed *probed) noexcept nogil:
    cdef Buffer *buffer = &reception.call.buffer
    cdef Landing *landing = reception.landing
    if landing == NULL:
        return post_into(reception, probed, buffer.address, buffer.count, buffer.datatype)
    cdef int64_t size = room_needed(reception)
    if size > INT_MAX:
        return post_into(reception, probed, landing.address, size // MEBIBYTE, mebibyte_type)
    if overruns_short_receives and not landing.is_guarded:
        return post_with_gap(reception, probed, size)
    return post_into(reception, probed, landing.address, size, mpi.byte)


cdef void post_prepared_receive(Operation *operation, Probed *probed) noexcept nogil:
    cdef Reception *reception = <Reception *>operation
    cdef int code
    if probed == NULL or probed.content == NULL:
        code = post(reception, probed)
        reception.is_posted = code == 0
        if code != 0:
            fail_mpi(operation, code)
    elif reserve_landing(reception) == 0:
        memcpy(reception.landing.address, probed.content, ENVELOPE_SIZE)
        operation.status = probed.status
        mpi.set_elements(&operation.status, mpi.byte, ENVELOPE_SIZE)
    free(probed)


cdef void adopt_received(Operation *operation, const Status *status) noexcept nogil:
    operation.status = status[0]


cdef bint holds_envelope(Reception *reception) noexcept nogil:
    cdef int code = 0
    if reception.landing != NULL:
        memcpy(&reception.envelope, reception.landing.address, sizeof(Envelope))
    else:
        code = peek(&reception.call.buffer, <char *>&reception.envelope, sizeof(Envelope))
    if code != 0:
        fail_mpi(&reception.operation, code)
    return code == 0 and is_envelope(reception.call.channel, reception.envelope.secret)


cdef Progress await_message(Operation *operation) noexcept nogil:
    cdef Reception *reception = <Reception *>operation
    if reception.is_posted and not cancellable_is_over(operation, &reception.request):
        return WAITING
    if has_failed(operation) and reception.landing == NULL and is_short_receive(&reception.call):
        note_truncation(operation.channel, reception.call.peer, reception.call.tag)
    if has_failed(operation) or operation.is_abandoned or was_cancelled(operation):
        return end_reception(reception)
    mend_null_status(reception.call.peer, &operation.status)
    cdef int64_t size = bytes_in(&operation.status)
    reception.sender.rank = source_of(&operation.status)[0]
    reception.route = ROUTE_HOST
    if size == ENVELOPE_SIZE and operation.channel.has_devices and holds_envelope(reception):
        return open_envelope(reception)
    if reception.landing == NULL:
        reception.size = size
        return end_reception(reception)

    expect_message(reception, size)
    operation.advance = unload_to_host
    if is_on_device(&reception.call.buffer.memory):
        reception.route = ROUTE_INLINE if size <= inline_limit else ROUTE_STAGED
        reception.pipeline.buffer = reception.call.buffer.address
        reception.pipeline.landed = reception.landing.address
        reception.pipeline.size = reception.size
        operation.advance = unload_to_device
    return MOVED


cdef Progress unload_to_host(Operation *operation) noexcept nogil:
    cdef Reception *reception = <Reception *>operation
    if not has_passed(operation, &reception.gate):
        return WAITING
    cdef int code = unpack(&reception.call.buffer, reception.landing.address, reception.size)
    if code != 0:
        fail_mpi(operation, code)
    return end_reception(reception)


cdef Progress unload_to_device(Operation *operation) noexcept nogil:
    cdef Reception *reception = <Reception *>operation
    if not has_passed(operation, &reception.gate):
        return WAITING
    cdef bint moved = pull(operation, &reception.sender, &reception.pipeline)
    if not is_delivered(reception):
        return MOVED if moved else WAITING
    return end_reception(reception)
