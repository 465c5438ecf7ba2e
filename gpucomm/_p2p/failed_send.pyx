"""Sends an envelope with the cause in place of a message that the driver has kept from going.

Its receiver would otherwise wait for ever, or take the next message for it. A host buffer that is
too small for an envelope gets MPI's truncation error. The exception is a call that raises for lack
of memory: programs answer that by freeing some and calling again, and the receiver must get that.
"""

from libc.stdio cimport snprintf
from libc.string cimport memcpy

from gpucomm._base.log cimport LOG_ERROR, log
from gpucomm._base.threads cimport acquire, release
from gpucomm._driver.table cimport GC_OUT_OF_MEMORY
from gpucomm._mpi.table cimport STANDARD, Handle, mpi, post_send
from gpucomm._p2p.arguments cimport anchor_comm, is_my_turn, pass_turn
from gpucomm._progress.engine cimport engine_lock, submit_later, wake_helper
from gpucomm._progress.operation cimport (
    FINISHED, MOVED, WAITING, Progress, fail_mpi, lacks_memory, new_operation, release_operation,
    request_is_over,
)
from gpucomm._progress.wire cimport ENVELOPE_SIZE, TEXT_SIZE, EnvelopeBytes

from gpucomm._base.errors import DriverError


cdef struct Notice:
    Operation operation
    Call call
    Ticket ticket
    Handle request
    EnvelopeBytes envelope


cdef Progress await_turn(Operation *operation) noexcept nogil:
    cdef Notice *notice = <Notice *>operation
    cdef Call *call = &notice.call
    if not is_my_turn(call, &notice.ticket):
        anchor_comm(call)
        return WAITING
    cdef int code = post_send(
        STANDARD, &notice.envelope, ENVELOPE_SIZE, mpi.byte, call.peer, call.tag, call.comm,
        &notice.request,
    )
    pass_turn(call)
    if code != 0:
        fail_mpi(operation, code)
        return FINISHED
    operation.advance = await_departure
    return MOVED


cdef Progress await_departure(Operation *operation) noexcept nogil:
    cdef Notice *notice = <Notice *>operation
    return FINISHED if request_is_over(operation, &notice.request, &operation.status) else WAITING


cdef bint send_notice(const Call *call, Ticket ticket, const char *cause) noexcept nogil:
    cdef Operation *operation = new_operation(sizeof(Notice), await_turn, call.channel)
    cdef Notice *notice = <Notice *>operation
    if operation == NULL:
        log(LOG_ERROR, "out of host memory: rank %d will not hear of a failed send", call.peer)
        return False
    notice.call, notice.ticket = call[0], ticket
    memcpy(notice.envelope.fields.secret, call.channel.secret, sizeof(call.channel.secret))
    notice.envelope.fields.size = call.buffer.size
    snprintf(notice.envelope.fields.failure, TEXT_SIZE, "%s", cause)
    # At once, since the caller's next step may be to end the process.
    if await_turn(operation) != FINISHED:
        submit_later(operation)
    release_operation(operation)
    return True


cdef bint announce_failure(Operation *send, const Call *call, Ticket *ticket) noexcept nogil:
    # On the private communicator, whoever started the send tells the peer in a way of its own.
    if send.failure.fault.call == NULL or call.comm != call.channel.comm:
        return False
    if send.is_repeatable and lacks_memory(send):
        return False
    send.was_sent = send_notice(call, ticket[0], send.failure.text)
    return send.was_sent


cdef bint announce_error(const Call *call, object error) except -1:
    cdef bytes text = str(error).encode()
    cdef const char *cause = text
    cdef bint is_announced = False
    cdef bint driver_is_why = isinstance(error.__cause__, DriverError)
    if isinstance(error, DriverError):
        driver_is_why = error.code != GC_OUT_OF_MEMORY
    if driver_is_why and call.comm == call.channel.comm:
        with nogil:
            acquire(&engine_lock)
            is_announced = send_notice(call, Ticket(False, 0), cause)
            release(&engine_lock)
            wake_helper()
    return is_announced
