"""Sendrecv_replace and Isendrecv_replace: an exchange whose send reads a copy of the buffer."""

from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from libc.string cimport memcpy

from gpucomm._comm.point_to_point cimport endpoint_of
from gpucomm._comm.request cimport new_request
from gpucomm._comm.snapshots cimport order_after, queue_copy
from gpucomm._driver.checked cimport context_at, wait_for_stream
from gpucomm._driver.context cimport (
    LANE_DEVICE, Context, enter, lane_stream, leave, relax_capture, restore_capture,
)
from gpucomm._driver.pointer cimport MEMORY_PINNED, is_on_device
from gpucomm._driver.table cimport Fault, driver_error, gc_address, gc_stream
from gpucomm._memory.scratch cimport is_overdrawn
from gpucomm._message.message cimport LAYOUT_BYTES, Buffer, Message, parse_message
from gpucomm._mpi.table cimport mpi
from gpucomm._transport.endpoint cimport Endpoint
from gpucomm._transport.repack cimport peek

from mpi4py import MPI

from gpucomm._base.errors import DriverError


cdef gc_stream unhindered_stream(Context *context) except NULL:
    cdef Fault fault
    cdef gc_stream stream = NULL
    with nogil:
        entered = enter(context, &fault)
        if entered >= 0:
            mode = relax_capture()
            stream = lane_stream(context, LANE_DEVICE, &fault)
            restore_capture(mode)
            leave(entered)
    if stream == NULL:
        raise driver_error(fault)
    return stream


cdef Message copy_on_device(Message message, gc_stream view_stream):
    """Also makes `message` come after the copy, whatever stream it named."""
    cdef Buffer *buffer = &message.buffer
    cdef gc_address address = <gc_address><size_t>buffer.address
    cdef Context *context = context_at(
        address if buffer.scattered == NULL else address + buffer.scattered.offset
    )
    if view_stream != NULL:
        if buffer.stream != NULL:
            order_after(context, view_stream, buffer.stream)
        buffer.stream = view_stream
    elif buffer.stream == NULL:
        buffer.stream = unhindered_stream(context)
    if buffer.scattered != NULL:
        return message  # its pack is the copy, and the transport unpacks only after that
    copy = queue_copy(context, buffer.stream, address, buffer.size, None, message)
    return parse_message((copy, buffer.count, message.datatype), False, True)


cdef Message copy_on_host(Message message, gc_stream view_stream):
    cdef Buffer *buffer = &message.buffer
    cdef int code = 0
    if buffer.memory.kind == MEMORY_PINNED and view_stream != NULL:
        wait_for_stream(view_stream, context_at(<gc_address><size_t>buffer.address))
    copy = PyBytes_FromStringAndSize(NULL, buffer.size)
    cdef char *target = PyBytes_AS_STRING(copy)
    if buffer.layout == LAYOUT_BYTES:
        with nogil:
            memcpy(target, buffer.address, buffer.size)
        return parse_message((copy, buffer.count, message.datatype), False, False)
    with nogil:
        code = peek(buffer, target, buffer.size)
    if code != 0:
        raise MPI.Exception(code)
    return parse_message((copy, MPI.BYTE), False, False)


cdef object replace(comm, request, buf, int dest, int send_tag, int source, int tag, status):
    cdef Endpoint endpoint = endpoint_of(comm)
    cdef Message sent = None, received = None
    cdef bint must_drain = False
    try:
        if dest != mpi.proc_null or source != mpi.proc_null:
            sent = received = parse_message(buf, True, endpoint.is_ordered)
        if dest != mpi.proc_null and source != mpi.proc_null and received.buffer.size:
            if is_on_device(&received.buffer.memory):
                sent = copy_on_device(received, endpoint.stream)
                must_drain = sent is not received and is_overdrawn()
            else:
                sent = copy_on_host(received, endpoint.stream)
    except DriverError as error:
        endpoint.fail_exchange(error, dest, send_tag, source, tag)
        raise
    pending = endpoint.exchange(request, sent, dest, send_tag, received, source, tag, status)
    if must_drain and request is None and endpoint.stream != NULL:
        wait_for_stream(endpoint.stream, context_at(<gc_address><size_t>received.buffer.address))
    return pending


class Replacing:
    __slots__ = ()

    def Sendrecv_replace(
        self, buf, int dest, int sendtag=0, int source=MPI.ANY_SOURCE, int recvtag=MPI.ANY_TAG,
        status=None,
    ):
        """Send and receive a message."""
        replace(self, None, buf, dest, sendtag, source, recvtag, status)

    def Isendrecv_replace(
        self, buf, int dest, int sendtag=0, int source=MPI.ANY_SOURCE, int recvtag=MPI.ANY_TAG
    ):
        """Nonblocking send and receive."""
        request = new_request()
        request._pending = replace(self, request, buf, dest, sendtag, source, recvtag, None)
        return request
