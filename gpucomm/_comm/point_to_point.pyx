"""The point-to-point calls on buffers, with mpi4py's signatures."""

from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from libc.stdint cimport uintptr_t
from libc.string cimport memcpy

from gpucomm._arrays.api cimport Description
from gpucomm._comm.handles cimport comm_view_of
from gpucomm._driver.context cimport (
    DEVICE_STREAM, Context, enter, internal_stream, leave, relax_capture, restore_capture,
)
from gpucomm._driver.devices cimport context_at, wait_for_stream
from gpucomm._driver.pointer cimport MEMORY_PINNED, is_on_device
from gpucomm._driver.table cimport Fault, driver_error, gc_address, gc_stream
from gpucomm._memory.api cimport is_overdrawn
from gpucomm._message.buffer cimport LAYOUT_BYTES, Buffer
from gpucomm._message.message cimport Message, is_view, parse_message, refuse_mixed_orders
from gpucomm._mpi.table cimport BUFFERED, STANDARD, SYNCHRONOUS, SendMode, mpi
from gpucomm._objects.api cimport order_after, queue_copy
from gpucomm._p2p.api cimport CommView, peek_on_host
from gpucomm._progress.api cimport new_request, set_pending

from mpi4py import MPI

from gpucomm._base.errors import DriverError
from gpucomm._comm.matched import matched_probe
from gpucomm._comm.persistent import persistent_request


cdef object isend(comm, buf, int dest, int tag, SendMode mode):
    request = new_request()
    set_pending(request, comm_view_of(comm).isend(request, buf, dest, tag, mode))
    return request


cdef object persistent(comm, buf, int peer, int tag, mode):
    return persistent_request(comm, comm_view_of(comm), buf, peer, tag, mode)


# Sendrecv in all its forms. Where the two buffers may share memory, the send reads a copy.

cdef gc_stream unhindered_stream(Context *context) except NULL:
    cdef Fault fault
    cdef gc_stream stream = NULL
    with nogil:
        entered = enter(context, &fault)
        if entered >= 0:
            mode = relax_capture()
            stream = internal_stream(context, DEVICE_STREAM, &fault)
            restore_capture(mode)
            leave(entered)
    if stream == NULL:
        raise driver_error(fault)
    return stream


cdef Context *context_of_data(const Buffer *buffer) except NULL:
    cdef gc_address address = <gc_address><size_t>buffer.address
    return context_at(address if buffer.scattered == NULL else address + buffer.scattered.offset)


cdef Message copy_on_device(Message sent, Message received, CommView comm_view):
    """Also makes `received` come after the copy, whatever stream it named."""
    cdef Buffer *buffer = &sent.buffer
    cdef gc_stream view_stream = comm_view.stream
    cdef gc_stream stream = view_stream if view_stream != NULL else received.buffer.stream
    # Its pack is then the copy, and the receive unpacks only after that.
    cdef bint both_are_scattered = buffer.scattered != NULL and received.buffer.scattered != NULL
    if both_are_scattered and sent is not received:
        received.packed_first = sent
    if both_are_scattered and (view_stream != NULL or stream != NULL and stream == buffer.stream):
        return sent
    cdef Context *context = context_of_data(buffer)
    if stream == NULL:
        stream = unhindered_stream(context)
    if buffer.stream != NULL:
        order_after(context, stream, buffer.stream)
    if received.buffer.stream != NULL and received.buffer.stream != buffer.stream:
        order_after(context, stream, received.buffer.stream)
    buffer.stream = received.buffer.stream = stream
    if both_are_scattered:
        return sent
    copy = queue_copy(
        context, stream, <size_t>buffer.address, buffer.size, sent.layout, sent,
        comm_view.comm.is_on_stream,
    )
    return parse_message((copy, buffer.count, sent.datatype), False, True)


cdef Message copy_on_host(Message message, gc_stream view_stream):
    cdef Buffer *buffer = &message.buffer
    cdef Fault fault
    cdef int result
    if buffer.memory.kind == MEMORY_PINNED and view_stream != NULL:
        wait_for_stream(view_stream, context_at(<gc_address><size_t>buffer.address))
    copy = PyBytes_FromStringAndSize(NULL, buffer.size)
    cdef char *target = PyBytes_AS_STRING(copy)
    if buffer.layout == LAYOUT_BYTES:
        with nogil:
            memcpy(target, buffer.address, buffer.size)
        return parse_message((copy, buffer.count, message.datatype), False, False)
    with nogil:
        result = peek_on_host(buffer, target, buffer.size, &fault)
    if result < 0:
        raise MPI.Exception(fault.code)
    return parse_message((copy, MPI.BYTE), False, False)


cdef struct Span:
    uintptr_t low, high


cdef inline Span span_of(Message message) noexcept:
    """Empty for a derived datatype on the host, where an overlap is for MPI to deal with."""
    cdef const Buffer *buffer = &message.buffer
    cdef uintptr_t address = <uintptr_t>buffer.address
    cdef Description array = <Description>message.owner
    if buffer.scattered != NULL:
        return Span(address + buffer.scattered.low, address + buffer.scattered.high)
    if buffer.layout == LAYOUT_BYTES:
        return Span(address, address + buffer.size)
    return Span(address + array.low, address + array.high) if is_view(array) else Span(0, 0)


cdef inline bint may_overlap(Message sent, Message received) noexcept:
    cdef Span read = span_of(sent), written = span_of(received)
    return sent is received or read.low < written.high and written.low < read.high


cdef inline bint travels_as_its_array(Message message) noexcept:
    if message.owner is None:
        return False
    if is_view(<Description>message.owner):
        return True
    return message.buffer.scattered == NULL and message.buffer.layout == LAYOUT_BYTES


cdef object exchange(
    comm, request, sendbuf, int dest, int send_tag, recvbuf, int source, int tag, status,
):
    cdef CommView comm_view = comm_view_of(comm)
    cdef Message sent, received = None, copy
    if dest == mpi.proc_null or source == mpi.proc_null:
        return comm_view.exchange(request, sendbuf, dest, send_tag, recvbuf, source, tag, status)
    cdef bint sending_is_why = True
    try:
        copy = sent = received = parse_message(sendbuf, sendbuf is recvbuf, comm_view.is_ordered)
        if sendbuf is not recvbuf:
            sending_is_why = False
            received = parse_message(recvbuf, True, comm_view.is_ordered)
            sending_is_why = True
            if travels_as_its_array(sent) and travels_as_its_array(received):
                refuse_mixed_orders(<Description>sent.owner, <Description>received.owner)
        if sent.buffer.size and received.buffer.size and may_overlap(sent, received):
            if is_on_device(&sent.buffer.memory):
                copy = copy_on_device(sent, received, comm_view)
            else:
                copy = copy_on_host(sent, comm_view.stream)
    except DriverError as error:
        if sending_is_why:
            comm_view.fail_exchange(error, dest, send_tag, source, tag)
        raise
    cdef bint must_drain = copy is not sent and is_on_device(&sent.buffer.memory) and is_overdrawn()
    pending = comm_view.exchange(request, copy, dest, send_tag, received, source, tag, status)
    if must_drain and request is None and comm_view.stream and not comm_view.comm.is_on_stream:
        wait_for_stream(comm_view.stream, context_of_data(&sent.buffer))
    return pending


cdef object start_exchange(comm, sendbuf, int dest, int send_tag, recvbuf, int source, int tag):
    request = new_request()
    pending = exchange(comm, request, sendbuf, dest, send_tag, recvbuf, source, tag, None)
    set_pending(request, pending)
    return request


class PointToPoint:
    # A standard send is a correct ready send, and stays correct when it has to wait for a stream.

    def Send(self, buf, int dest, int tag=0):
        """Blocking send."""
        comm_view_of(self).send(buf, dest, tag, STANDARD)

    def Bsend(self, buf, int dest, int tag=0):
        """Blocking send in buffered mode."""
        comm_view_of(self).send(buf, dest, tag, BUFFERED)

    def Ssend(self, buf, int dest, int tag=0):
        """Blocking send in synchronous mode."""
        comm_view_of(self).send(buf, dest, tag, SYNCHRONOUS)

    def Rsend(self, buf, int dest, int tag=0):
        """Blocking send in ready mode."""
        comm_view_of(self).send(buf, dest, tag, STANDARD)

    def Recv(self, buf, int source=MPI.ANY_SOURCE, int tag=MPI.ANY_TAG, status=None):
        """Blocking receive."""
        comm_view_of(self).receive(buf, source, tag, status)

    def Isend(self, buf, int dest, int tag=0):
        """Nonblocking send."""
        return isend(self, buf, dest, tag, STANDARD)

    def Ibsend(self, buf, int dest, int tag=0):
        """Nonblocking send in buffered mode."""
        return isend(self, buf, dest, tag, BUFFERED)

    def Issend(self, buf, int dest, int tag=0):
        """Nonblocking send in synchronous mode."""
        return isend(self, buf, dest, tag, SYNCHRONOUS)

    def Irsend(self, buf, int dest, int tag=0):
        """Nonblocking send in ready mode."""
        return isend(self, buf, dest, tag, STANDARD)

    def Irecv(self, buf, int source=MPI.ANY_SOURCE, int tag=MPI.ANY_TAG):
        """Nonblocking receive."""
        request = new_request()
        set_pending(request, comm_view_of(self).ireceive(request, buf, source, tag))
        return request

    def Probe(self, int source=MPI.ANY_SOURCE, int tag=MPI.ANY_TAG, status=None):
        """Blocking test for a message."""
        return comm_view_of(self).probe(source, tag, status, True, False)

    def Iprobe(self, int source=MPI.ANY_SOURCE, int tag=MPI.ANY_TAG, status=None):
        """Nonblocking test for a message."""
        return comm_view_of(self).probe(source, tag, status, False, False)

    def Mprobe(self, int source=MPI.ANY_SOURCE, int tag=MPI.ANY_TAG, status=None):
        """Blocking test for a matched message."""
        return matched_probe(comm_view_of(self), source, tag, status, True)

    def Improbe(self, int source=MPI.ANY_SOURCE, int tag=MPI.ANY_TAG, status=None):
        """Nonblocking test for a matched message."""
        return matched_probe(comm_view_of(self), source, tag, status, False)

    def Send_init(self, buf, int dest, int tag=0):
        """Create a persistent request for a standard send."""
        return persistent(self, buf, dest, tag, <int>STANDARD)

    def Bsend_init(self, buf, int dest, int tag=0):
        """Create a persistent request for a send in buffered mode."""
        return persistent(self, buf, dest, tag, <int>BUFFERED)

    def Ssend_init(self, buf, int dest, int tag=0):
        """Create a persistent request for a send in synchronous mode."""
        return persistent(self, buf, dest, tag, <int>SYNCHRONOUS)

    def Rsend_init(self, buf, int dest, int tag=0):
        """Create a persistent request for a send in ready mode."""
        return persistent(self, buf, dest, tag, <int>STANDARD)

    def Recv_init(self, buf, int source=MPI.ANY_SOURCE, int tag=MPI.ANY_TAG):
        """Create a persistent request for a receive."""
        return persistent(self, buf, source, tag, None)

    def Sendrecv(
        self, sendbuf, int dest, int sendtag=0, recvbuf=None, int source=MPI.ANY_SOURCE,
        int recvtag=MPI.ANY_TAG, status=None,
    ):
        """Send and receive a message."""
        exchange(self, None, sendbuf, dest, sendtag, recvbuf, source, recvtag, status)

    def Isendrecv(
        self, sendbuf, int dest, int sendtag=0, recvbuf=None, int source=MPI.ANY_SOURCE,
        int recvtag=MPI.ANY_TAG,
    ):
        """Nonblocking send and receive."""
        return start_exchange(self, sendbuf, dest, sendtag, recvbuf, source, recvtag)

    def Sendrecv_replace(
        self, buf, int dest, int sendtag=0, int source=MPI.ANY_SOURCE, int recvtag=MPI.ANY_TAG,
        status=None,
    ):
        """Send and receive a message."""
        exchange(self, None, buf, dest, sendtag, buf, source, recvtag, status)

    def Isendrecv_replace(
        self, buf, int dest, int sendtag=0, int source=MPI.ANY_SOURCE, int recvtag=MPI.ANY_TAG
    ):
        """Nonblocking send and receive."""
        return start_exchange(self, buf, dest, sendtag, buf, source, recvtag)
