"""Runs a call's send and receive from Python: lends out their arrays, and raises their errors."""

cimport cython
from cpython.object cimport PyObject
from cpython.ref cimport Py_INCREF, Py_XDECREF
from libc.string cimport memcpy

from gpucomm._arrays.description cimport Description
from gpucomm._base.threads cimport acquire, atomic_load, release
from gpucomm._driver.pointer cimport is_on_device
from gpucomm._memory.scratch cimport is_overdrawn
from gpucomm._message.message cimport LAYOUT_BYTES, hold_datatype
from gpucomm._mpi.table cimport Handle, copy_status, mpi, request_slot
from gpucomm._p2p.arguments cimport involves_gpu
from gpucomm._p2p.calls cimport run_blocking, start_nonblocking
from gpucomm._p2p.native_receives cimport is_short_receive, watch_short_receive
from gpucomm._progress.engine cimport FROM_CALL, engine_lock, leave_unobserved, wait_for
from gpucomm._progress.keep_alive cimport drop_finished_owners, settle_owner, take_on_owner
from gpucomm._progress.operation cimport (
    MPI_FAILURE, failure_error, has_failed, lacks_memory, release_operation,
)

from mpi4py import MPI

from gpucomm._base.errors import TransferError


@cython.final
@cython.freelist(32)
cdef class Pending:
    """A request's operation."""

    def __dealloc__(self):
        if self.operation != NULL:
            settle_owner(self.operation)
            release_operation(self.operation)

    def wait(self) -> None:
        with nogil:
            wait_for(self.operation, FROM_CALL)

    def leave(self) -> bool:
        """For a request that is freed. False if it has finished: `error` then has its failure."""
        cdef bint is_open
        with nogil:
            acquire(&engine_lock)
            is_open = not atomic_load(&self.operation.finished)
            if is_open:
                leave_unobserved(self.operation)
            release(&engine_lock)
        return is_open

    def error(self) -> Exception | None:
        """Once it is complete: its failure, unless MPI's error code says as much."""
        if has_failed(self.operation) and self.operation.failure.kind != MPI_FAILURE:
            return failure_error(&self.operation.failure)
        return None


cdef inline bint is_plain_host_array(Message message) noexcept:
    """Then a reference to the array is all it takes to keep the message valid."""
    if message is None or type(message.owner) is not Description:
        return False
    cdef Description array = <Description>message.owner
    if array.has_view or array.managed != NULL or is_on_device(&array.memory):
        return False
    return message.buffer.layout == LAYOUT_BYTES and (array.c_contiguous or array.f_contiguous)


cdef inline object keeper_of(Message message):
    # With thousands of requests open, each object less is a cache miss less.
    return (<Description>message.owner).owner if is_plain_host_array(message) else message


cdef int lend_owner(Leg *leg, Message message) except -1:
    """For a transfer that may outlive the call."""
    if message is not None:
        hold_datatype(message)
        leg.call.buffer.datatype = message.buffer.datatype
        keeper = keeper_of(message)
        Py_INCREF(keeper)
        leg.owner = <PyObject *>keeper
    return 0


cdef object error_of_call(const Leg *leg):
    cdef const Operation *operation = leg.operation
    error = failure_error(&operation.failure)
    if not lacks_memory(operation) or leg.call.comm != leg.call.channel.comm:
        return error
    if operation.is_repeatable and not operation.was_sent:
        return error
    # Programs answer that error by calling again, which would put them out of step with the peer.
    lost = TransferError(f"the message is lost: {error}")
    lost.__cause__ = error
    return lost


cdef object close_leg(Leg *leg, bint is_over):
    """Lets go of what the leg holds. Returns its error, or None."""
    error = None
    if leg == NULL:
        return None
    Py_XDECREF(leg.owner)
    if leg.code != 0:
        error = MPI.Exception(leg.code)
    elif is_over and leg.operation != NULL and has_failed(leg.operation):
        error = error_of_call(leg)
    if leg.operation != NULL:
        release_operation(leg.operation)
    return error


cdef inline bint holds_nothing(const Leg *leg) noexcept:
    return leg == NULL or leg.code == 0 and leg.operation == NULL and leg.owner == NULL


cdef int close_legs(Leg *send, Leg *receive, bint is_over) except -1:
    if holds_nothing(send) and holds_nothing(receive):
        drop_finished_owners()
        return 0
    send_error, receive_error = close_leg(send, is_over), close_leg(receive, is_over)
    drop_finished_owners()
    if send_error is not None:
        raise send_error
    if receive_error is not None:
        raise receive_error
    return 0


cdef inline bint may_leave_to_stream(const Leg *leg) noexcept:
    if leg == NULL or leg.call.view_stream == NULL or not involves_gpu(&leg.call):
        return False
    return leg.call.scratch == 0 or not is_overdrawn()


cdef int run(
    Leg *send, Message sent, Leg *receive, Message received, Status *status,
) except -1:
    if may_leave_to_stream(send):
        send.call.in_stream = True
        lend_owner(send, sent)
    if may_leave_to_stream(receive):
        receive.call.in_stream = True
        lend_owner(receive, received)
    with nogil:
        run_blocking(send, receive)
    if receive != NULL:
        copy_status(status, &receive.status)
    return close_legs(send, receive, True)


cdef object start(object request, Leg *send, Message sent, Leg *receive, Message received):
    cdef void *slot = NULL if request is None else request_slot(request)
    cdef Handle handle = 0
    cdef Operation *whole = NULL
    cdef bint started
    cdef Pending pending = None
    if send != NULL:
        lend_owner(send, sent)
    if receive != NULL:
        lend_owner(receive, received)
    with nogil:
        started = start_nonblocking(send, receive, NULL if slot == NULL else &handle, &whole)
    if whole != NULL:
        pending = Pending.__new__(Pending)
        pending.operation = whole
        # It holds neither device memory nor an export, so it may last as long as the request.
        if send == NULL and is_plain_host_array(received):
            take_on_owner(whole)
    if started and slot != NULL:
        memcpy(slot, &handle, mpi.request_size)
    close_legs(send, receive, not started)
    if pending is not None:
        return pending
    if send == NULL and is_short_receive(&receive.call):
        return watch_short_receive(&receive.call, keeper_of(received))
    return keeper_of(received if send == NULL else sent)
