"""Views of a communicator, which check the arguments of its point-to-point calls."""

cimport cython
from cpython.object cimport PyObject
from libc.stdint cimport uintptr_t
from libc.stdlib cimport free
from libc.string cimport memcpy, memset

from gpucomm._arrays.api cimport Description, refresh_array
from gpucomm._base.threads cimport atomic_load
from gpucomm._driver.pointer cimport is_on_device
from gpucomm._driver.table cimport Fault
from gpucomm._message.message cimport hold_datatype, lasting_spec, parse_message
from gpucomm._mpi.table cimport (
    BUFFERED, STANDARD, SYNCHRONOUS, Handle, Status, bytes_in, copy_status, message_slot, mpi,
    request_slot, status_slot,
)
from gpucomm._p2p.arguments cimport involves_gpu
from gpucomm._p2p.calls cimport may_hold_rts, run_call, start_call, start_persistent
from gpucomm._p2p.eager_send cimport announce_error
from gpucomm._p2p.matching cimport ProbeResult, probe
from gpucomm._p2p.native_receives cimport is_short_receive, watch_short_receive
from gpucomm._p2p.out_of_band cimport start_out_of_band
from gpucomm._p2p.packing cimport add_scratch
from gpucomm._p2p.stream_comms cimport may_hand_over, needs_stand_in, warm_up
from gpucomm._progress.api cimport (
    Pending, new_request, out_of_band_tag, out_of_band_tags, set_pending,
)

import contextlib
import time

from mpi4py import MPI

from gpucomm._base import settings
from gpucomm._base.errors import DriverError, GpucommError
from gpucomm._message.message import scrap

STANDARD_MODE = <int>STANDARD
SYNCHRONOUS_MODE = <int>SYNCHRONOUS
BUFFERED_MODE = <int>BUFFERED


@cython.final
cdef class Match:
    """A message that a matched probe has taken. Its communicator stays usable until it is
    received."""

    def __dealloc__(self):
        free(self.probed)

    @property
    def is_received(self) -> bool:
        return self.probed == NULL

    @property
    def size(self) -> int:
        return 0 if self.probed == NULL else bytes_in(&self.probed.status)

    def copy_handle_to(self, message: MPI.Message) -> None:
        """Give `message` MPI's own handle, if this still has one, and else a null handle."""
        cdef Handle handle = MPI.MESSAGE_NULL.handle
        if self.probed != NULL and self.probed.content == NULL:
            handle = self.probed.message
        memcpy(message_slot(message), &handle, mpi.message_size)


@cython.final
@cython.internal
cdef class Retained:
    """A persistent request's device buffer."""

    cdef object spec
    cdef Message message

    cdef Message refresh(self, bint writable, bint ordered):
        if self.message is not None and refresh_array(self.message.owner, self.spec, ordered):
            self.message.buffer.stream = (<Description>self.message.owner).stream
            return self.message
        self.message = None  # which would keep memory that the array may have given up
        return parse_message(self.spec, writable, ordered)


cdef inline Status *optional_status(object status) except? NULL:
    return NULL if status is None else status_slot(status)


@cython.final
@cython.no_gc_clear
cdef class CommView:
    """A communicator's state, and how calls on it are ordered. Threads may share it."""

    def __cinit__(self, CommState state not None):
        self.state, self.comm, self.is_ordered = state, state.comm, True

    cdef CommView copy(self):
        cdef CommView view = CommView(self.state)
        view.is_private, view.is_ordered = self.is_private, self.is_ordered
        view.stream, view.stream_owner = self.stream, self.stream_owner
        return view

    def nosync(self) -> CommView:
        cdef CommView view = self.copy()
        view.is_ordered = False
        return view

    @property
    def stream_handle(self) -> int:
        """0 if it has no stream."""
        return <uintptr_t>self.stream

    def on_stream(self, handle: int, owner: object) -> CommView:
        cdef CommView view = self.copy()
        view.stream, view.stream_owner = <gc_stream><uintptr_t>handle, owner
        return view

    def bind_to_stream(self, handle: int, owner: object) -> None:
        """Makes a new communicator a stream communicator. This must be its handle's own view."""
        self.stream, self.stream_owner = <gc_stream><uintptr_t>handle, owner
        self.comm.is_on_stream = self.comm.has_devices
        if self.comm.is_on_stream:
            warm_up(self.stream)

    cdef int check_open(self) except -1:
        if atomic_load(&self.comm.closed):
            raise MPI.Exception(MPI.ERR_COMM)
        return 0

    cdef Message plan(self, Call *call, object spec, int peer, int tag, bint is_send):
        cdef Message message = None
        memset(call, 0, sizeof(Call))
        call.status = mpi.empty_status
        call.args.comm = self.comm
        call.args.mpi_comm = self.comm.private_comm if self.is_private else self.comm.mpi_comm
        call.args.peer = peer
        call.args.tag = out_of_band_tag(tag) if self.is_private else tag
        call.args.view_stream, call.stream_owner = self.stream, <PyObject *>self.stream_owner
        call.args.buffer.datatype = mpi.byte
        if peer != mpi.proc_null:  # for which mpi4py does not look at the buffer either
            if type(spec) is Message:
                message = <Message>spec
            elif type(spec) is Retained:
                message = (<Retained>spec).refresh(not is_send, self.is_ordered)
            else:
                message = parse_message(spec, not is_send, self.is_ordered)
            call.args.buffer = message.buffer
            if self.comm.is_on_stream and not self.is_private:
                call.args.may_hand_over = may_hand_over(&call.args, is_send)
            if message.buffer.scattered != NULL or is_send and needs_stand_in(&call.args):
                message = add_scratch(&call.args, message)
        return message

    cdef Message plan_send(self, Call *call, object spec, int dest, int tag, SendMode mode):
        self.check_open()
        # Checked here because MPI may see this send only later.
        if dest != mpi.proc_null and not 0 <= dest < self.comm.size:
            raise MPI.Exception(MPI.ERR_RANK)
        if not 0 <= tag <= mpi.largest_tag:
            raise MPI.Exception(MPI.ERR_TAG)
        message = self.plan(call, spec, dest, tag, True)
        call.args.mode = mode
        return message

    cpdef send(self, object spec, int dest, int tag, SendMode mode):
        cdef Call call
        run_call(&call, plan_or_announce(self, &call, spec, dest, tag, mode), NULL, None, NULL)

    cpdef isend(self, object request, object spec, int dest, int tag, SendMode mode):
        cdef Call call
        message = plan_or_announce(self, &call, spec, dest, tag, mode)
        return start_call(request, &call, message, NULL, None)

    cpdef receive(self, object spec, int source, int tag, object status, Match match=None):
        cdef Call call
        cdef Status *slot = optional_status(status)
        message = plan_receive(self, &call, spec, source, tag, match)
        try:
            run_call(NULL, None, &call, message, slot)
        finally:
            if match is not None:
                match.probed = call.probed

    cpdef ireceive(self, object request, object spec, int source, int tag, Match match=None):
        cdef Call call
        message = plan_receive(self, &call, spec, source, tag, match)
        try:
            return start_call(request, NULL, None, &call, message)
        finally:
            if match is not None:
                match.probed = call.probed

    cpdef exchange(
        self, object request, object send_spec, int dest, int send_tag, object receive_spec,
        int source, int receive_tag, object status,
    ):
        """Sendrecv, or with a request Isendrecv."""
        cdef Call send, receive
        cdef Status *slot = optional_status(status)
        send.is_announced = False
        try:
            sent = plan_or_announce(self, &send, send_spec, dest, send_tag, STANDARD)
            received = plan_receive(self, &receive, receive_spec, source, receive_tag, None)
            if request is not None:
                return start_call(request, &send, sent, &receive, received)
            run_call(&send, sent, &receive, received, slot)
        except GpucommError:
            if send.is_announced:
                discard_message(self, source, receive_tag)
            raise

    def fail_exchange(self, error, int dest, int send_tag, int source, int receive_tag) -> None:
        """For one whose send the driver has failed before `exchange` could be called."""
        cdef Call call
        self.plan_send(&call, [None, 0, MPI.BYTE], dest, send_tag, STANDARD)
        if dest != mpi.proc_null and announce_error(&call.args, error):
            discard_message(self, source, receive_tag)

    def probe(
        self, int source, int tag, status: MPI.Status | None, bint blocking, bint take
    ) -> Match | bool:
        """False if there is no such message. Otherwise True, or with `take` the message."""
        cdef Status *slot = optional_status(status)
        cdef ProbeResult result
        cdef Match match
        cdef Fault fault
        cdef int outcome
        self.check_open()
        with nogil:
            outcome = probe(self.comm, source, tag, blocking, take, &result, &fault)
        if outcome < 0:
            raise MPI.Exception(fault.code)
        if result.found:
            copy_status(slot, &result.status)
        if result.taken == NULL:
            return result.found
        match = Match.__new__(Match)
        match.hold, match.probed, match.source = self.state.hold(), result.taken, source
        return match

    def retain(self, spec: object, int peer, int tag, bint is_send) -> tuple[object, ...]:
        """For a persistent request: what to pass as `spec` at each start; if MPI can carry it
        alone, the same buffer in a form for mpi4py; and what else to keep until it is freed."""
        cdef Call call
        cdef Message message
        cdef Retained retained
        if is_send:
            message = self.plan_send(&call, spec, peer, tag, STANDARD)
        else:
            message = plan_receive(self, &call, spec, peer, tag, None)
        if message is None:
            return None, [None, 0, MPI.BYTE], None
        if is_on_device(&message.buffer.memory):
            retained = Retained.__new__(Retained)
            retained.spec = lasting_spec(spec)
            retained.message = message if call.args.scratch == 0 else message.owner[0]
            return retained, None, None
        hold_datatype(message)
        if involves_gpu(&call.args) or not is_send and may_hold_rts(&call.args):
            return message, None, None
        memory = MPI.buffer.fromaddress(<uintptr_t>message.buffer.address, 0)
        watch = None
        if not is_send and is_short_receive(&call.args):
            watch = watch_short_receive(&call.args, None)
        return message, [memory, message.buffer.count, message.datatype], watch

    def start_native(self, request: MPI.Prequest, int peer, int tag, bint is_send) -> bool:
        """Start MPI's own persistent request, unless it would overtake another message."""
        cdef Call call
        cdef Handle *slot = <Handle *>request_slot(request)
        cdef int code = 0
        cdef bint started
        self.plan(&call, None, mpi.proc_null, tag, is_send)
        call.args.peer = peer
        with nogil:
            started = start_persistent(&call.args, is_send, slot, &code)
        if code != 0:
            raise MPI.Exception(code)
        return started


cdef Message plan_or_announce(
    CommView comm_view, Call *call, spec, int dest, int tag, SendMode mode,
):
    try:
        return comm_view.plan_send(call, spec, dest, tag, mode)
    except DriverError as error:
        call.is_announced = announce_error(&call.args, error)
        raise


cdef Message plan_receive(CommView comm_view, Call *call, spec, int source, int tag, Match match):
    if match is None:
        if not comm_view.is_private:
            comm_view.check_open()
        return comm_view.plan(call, spec, source, tag, False)
    if match.probed == NULL:
        raise MPI.Exception(MPI.ERR_REQUEST)
    message = comm_view.plan(call, spec, match.source, tag, False)
    call.probed, match.probed = match.probed, NULL
    return message


cdef CommView private_view(CommState state):
    """Its tag names one message at a time, since its sends may overtake each other."""
    cdef CommView view = CommView(state)
    view.is_private = True
    return view


def send_out_of_band(
    CommState state not None, spec, size_t size, int dest, sequence_number,
) -> Pending:
    """If this raises, nothing is sent. Nobody need wait for the result.

    Synchronous, so that an array which is never fetched keeps the private communicator from being
    freed: the next communicator with its context id would receive it.
    """
    cdef Call call
    tag = sequence_number % out_of_band_tags()
    message = private_view(state).plan_send(&call, spec, dest, tag, SYNCHRONOUS)
    return start_out_of_band(&call, message, size)


def receive_out_of_band(CommState state not None, spec, int source, sequence_number) -> MPI.Request:
    request, tag = new_request(), sequence_number % out_of_band_tags()
    set_pending(request, private_view(state).ireceive(request, spec, source, tag))
    return request


cdef object discard_message(CommView comm_view, int source, int tag):
    """The receive of an exchange that counts as made, though its send could not start.

    Left behind, it would hang its sender or meet a later receive. But it may be an answer that
    never comes, so the wait is limited. It lands on the host, since the driver may be broken.
    Returns the message that holds it, or None.
    """
    deadline = time.monotonic() + settings.ANSWER_TIMEOUT
    with contextlib.suppress(GpucommError, MPI.Exception, MemoryError):
        while source != MPI.PROC_NULL and time.monotonic() < deadline:
            match = comm_view.probe(source, tag, None, False, True)
            if not isinstance(match, bool):
                room = scrap(match.size)
                comm_view.receive(room, source, tag, None, match)
                return room
            time.sleep(0.001)
    return None
