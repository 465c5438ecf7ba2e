"""The transport's face to Python: views of a channel, which check calls and make legs of them."""

cimport cython
from libc.stdint cimport uintptr_t
from libc.stdlib cimport free
from libc.string cimport memcpy, memset

from gpucomm._base.threads cimport atomic_add, atomic_load
from gpucomm._driver.pointer cimport is_on_device
from gpucomm._message.message cimport hold_datatype, lasting_spec, parse_message
from gpucomm._mpi.table cimport (
    BUFFERED, STANDARD, SYNCHRONOUS, Handle, Status, bytes_in, copy_status, message_slot, mpi,
    request_slot, status_slot,
)
from gpucomm._p2p.arguments cimport involves_gpu
from gpucomm._p2p.calls cimport may_hold_envelope, start_persistent
from gpucomm._p2p.failed_send cimport announce_error
from gpucomm._p2p.late_failures cimport raise_late_failure
from gpucomm._p2p.legs cimport run, start
from gpucomm._p2p.matching cimport ProbeResult, probe
from gpucomm._p2p.native_receives cimport is_short_receive, watch_short_receive
from gpucomm._p2p.packing cimport add_scratch
from gpucomm._p2p.state cimport attach_channel, close_channel, flush_held_sends, new_channel
from gpucomm._p2p.unfetched cimport discard_later
from gpucomm._progress.communicator cimport (
    attachment_tag, attachment_tags, largest_tag, release_channel,
)

from mpi4py import MPI

from gpucomm._base.errors import DriverError, GpucommError
from gpucomm._p2p.discarding import discard_message

STANDARD_MODE = <int>STANDARD
SYNCHRONOUS_MODE = <int>SYNCHRONOUS
BUFFERED_MODE = <int>BUFFERED


@cython.final
cdef class Match:
    """A message that a matched probe has taken. Its channel stays usable until it is received."""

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
cdef class Hold:
    cdef Channel *channel

    def __dealloc__(self):
        if self.channel != NULL:
            atomic_add(&self.channel.holds, -1)
            atomic_add(&self.channel.operations, -1)
            release_channel(self.channel)


cdef inline Status *optional_status(object status) except? NULL:
    return NULL if status is None else status_slot(status)


def new_endpoint(
    rank: int, has_devices: bool, secret: bytes, routes: bytes, processes: list[int], family
) -> Endpoint:
    """One on a new channel, still to be attached. `family` is what its views share."""
    cdef Endpoint endpoint = Endpoint.__new__(Endpoint)
    endpoint.channel = new_channel(rank, has_devices, secret, routes, processes)
    endpoint.is_ordered, endpoint.family = True, family
    return endpoint


@cython.final
cdef class Endpoint:
    """One view of a channel. Nothing in it changes, so threads may share it."""

    def __dealloc__(self):
        if self.channel != NULL:
            release_channel(self.channel)

    @property
    def identity(self) -> bytes:
        """The same on every rank of the communicator, and on no other communicator."""
        return self.channel.secret[:sizeof(self.channel.secret)]

    @property
    def rank(self) -> int:
        return self.channel.rank

    @property
    def is_closed(self) -> bool:
        return atomic_load(&self.channel.closed) > 0

    @property
    def is_opening(self) -> bool:
        """Not attached yet, as during Idup."""
        return atomic_load(&self.channel.closed) < 0

    @property
    def has_devices(self) -> bool:
        return self.channel.has_devices

    @property
    def routes(self) -> bytes:
        """For each rank, a bit mask of the routes that may still be tried."""
        return bytes([atomic_load(&self.channel.peers[i].routes) for i in range(self.channel.size)])

    @property
    def processes(self) -> list[int]:
        return [self.channel.peers[i].process for i in range(self.channel.size)]

    @property
    def private_handle(self) -> int:
        return self.channel.private_comm

    def count_duplicate(self) -> int:
        return atomic_add(&self.channel.duplicates, 1)

    def attach(self, comm: MPI.Comm, private_comm: MPI.Comm) -> None:
        cdef int code = attach_channel(self.channel, comm.handle, private_comm.handle)
        if code != 0:
            raise MPI.Exception(code)

    def raise_late_failure(self) -> None:
        raise_late_failure(self.channel)

    def flush(self) -> None:
        """Wait until every send so far has been handed to MPI."""
        with nogil:
            flush_held_sends(self.channel)

    def anchor_receives(self) -> None:
        """Keep MPI's communicator until the transfers on it are over. Only just before `Free`."""
        cdef Channel *channel = self.channel
        if channel.has_devices and atomic_load(&channel.operations):
            with nogil:
                channel.has_receives_anchor = 0 == mpi.receive_init(
                    NULL, 0, mpi.byte, channel.rank, 0, channel.comm, &channel.receives_anchor
                )

    def close(self) -> None:
        with nogil:
            close_channel(self.channel)

    @property
    def can_fetch(self) -> bool:
        """False once it is freed with no `hold`: what has not been fetched is then dropped."""
        return not atomic_load(&self.channel.closed) or atomic_load(&self.channel.holds) > 0

    def hold(self) -> object:
        """While the result lives, a private view can receive though the communicator is freed."""
        cdef Hold hold = Hold.__new__(Hold)
        atomic_add(&self.channel.references, 1)
        atomic_add(&self.channel.operations, 1)
        atomic_add(&self.channel.holds, 1)
        hold.channel = self.channel
        return hold

    cdef Endpoint copy(self):
        cdef Endpoint view = Endpoint.__new__(Endpoint)
        atomic_add(&self.channel.references, 1)
        view.channel, view.family = self.channel, self.family
        view.is_private, view.is_ordered = self.is_private, self.is_ordered
        view.stream, view.stream_owner = self.stream, self.stream_owner
        return view

    def nosync(self) -> Endpoint:
        cdef Endpoint view = self.copy()
        view.is_ordered = False
        return view

    def on_stream(self, handle: int, owner: object) -> Endpoint:
        cdef Endpoint view = self.copy()
        view.stream, view.stream_owner = <gc_stream><uintptr_t>handle, owner
        return view

    def private(self) -> Endpoint:
        """A view whose messages are apart from the program's. Tags up to `ticket_limit` are free;
        each must name one message at a time, since these sends may overtake each other."""
        cdef Endpoint view = self.copy()
        view.is_private = True
        return view

    def discard(self, int source, int tag) -> None:
        """Take and drop a private view's message, now or when it comes. Safe in a destructor."""
        with nogil:
            discard_later(self.channel, source, tag)

    @property
    def ticket_limit(self) -> int:
        return attachment_tags()

    cdef int check_open(self) except -1:
        if atomic_load(&self.channel.closed):
            raise MPI.Exception(MPI.ERR_COMM)
        return 0

    cdef Message plan(self, Leg *leg, object spec, int peer, int tag, bint is_send):
        cdef Message message = None
        memset(leg, 0, sizeof(Leg))
        leg.status = mpi.empty_status
        leg.call.channel = self.channel
        leg.call.comm = self.channel.private_comm if self.is_private else self.channel.comm
        leg.call.peer = peer
        leg.call.tag = attachment_tag(tag) if self.is_private else tag
        leg.call.view_stream = self.stream
        leg.call.buffer.datatype = mpi.byte
        if peer != mpi.proc_null:  # for which mpi4py does not look at the buffer either
            if type(spec) is Message:
                message = <Message>spec
            else:
                message = parse_message(spec, not is_send, self.is_ordered)
            leg.call.buffer = message.buffer
            if message.buffer.scattered != NULL:
                message = add_scratch(&leg.call, message)
        return message

    cdef Message plan_send(self, Leg *leg, object spec, int dest, int tag, SendMode mode):
        self.check_open()
        # Checked here because MPI may see this send only later.
        if dest != mpi.proc_null and not 0 <= dest < self.channel.size:
            raise MPI.Exception(MPI.ERR_RANK)
        if not 0 <= tag <= largest_tag:
            raise MPI.Exception(MPI.ERR_TAG)
        message = self.plan(leg, spec, dest, tag, True)
        leg.call.mode = mode
        return message

    cpdef send(self, object spec, int dest, int tag, SendMode mode):
        cdef Leg leg
        run(&leg, plan_or_announce(self, &leg, spec, dest, tag, mode), NULL, None, NULL)

    cpdef isend(self, object request, object spec, int dest, int tag, SendMode mode):
        cdef Leg leg
        message = plan_or_announce(self, &leg, spec, dest, tag, mode)
        return start(request, &leg, message, NULL, None)

    cpdef receive(self, object spec, int source, int tag, object status, Match match=None):
        cdef Leg leg
        cdef Status *slot = optional_status(status)
        message = plan_receive(self, &leg, spec, source, tag, match)
        try:
            run(NULL, None, &leg, message, slot)
        finally:
            if match is not None:
                match.probed = leg.probed

    cpdef ireceive(self, object request, object spec, int source, int tag, Match match=None):
        cdef Leg leg
        message = plan_receive(self, &leg, spec, source, tag, match)
        try:
            return start(request, NULL, None, &leg, message)
        finally:
            if match is not None:
                match.probed = leg.probed

    cpdef exchange(
        self, object request, object send_spec, int dest, int send_tag, object receive_spec,
        int source, int receive_tag, object status,
    ):
        """Sendrecv, or with a request Isendrecv."""
        cdef Leg send, receive
        cdef Status *slot = optional_status(status)
        send.is_announced = False
        try:
            sent = plan_or_announce(self, &send, send_spec, dest, send_tag, STANDARD)
            received = plan_receive(self, &receive, receive_spec, source, receive_tag, None)
            if request is not None:
                return start(request, &send, sent, &receive, received)
            run(&send, sent, &receive, received, slot)
        except GpucommError:
            if send.is_announced:
                discard_message(self, source, receive_tag)
            raise

    def fail_exchange(self, error, int dest, int send_tag, int source, int receive_tag) -> None:
        """For one whose send the driver has failed before `exchange` could be called."""
        cdef Leg leg
        self.plan_send(&leg, [None, 0, MPI.BYTE], dest, send_tag, STANDARD)
        if dest != mpi.proc_null and announce_error(&leg.call, error):
            discard_message(self, source, receive_tag)

    def probe(
        self, int source, int tag, status: MPI.Status | None, bint blocking, bint take
    ) -> Match | bool:
        """False if there is no such message. Otherwise True, or with `take` the message."""
        cdef Status *slot = optional_status(status)
        cdef ProbeResult result
        cdef Match match
        cdef int code
        self.check_open()
        with nogil:
            code = probe(self.channel, source, tag, blocking, take, &result)
        if code != 0:
            raise MPI.Exception(code)
        if result.found:
            copy_status(slot, &result.status)
        if result.taken == NULL:
            return result.found
        match = Match.__new__(Match)
        match.hold, match.probed, match.source = self.hold(), result.taken, source
        return match

    def retain(self, spec: object, int peer, int tag, bint is_send) -> tuple[object, ...]:
        """For a persistent request: what to pass as `spec` at each start; if MPI can carry it
        alone, the same buffer in a form for mpi4py; and what else to keep until it is freed."""
        cdef Leg leg
        cdef Message message
        if is_send:
            message = self.plan_send(&leg, spec, peer, tag, STANDARD)
        else:
            message = plan_receive(self, &leg, spec, peer, tag, None)
        if message is None:
            return None, [None, 0, MPI.BYTE], None
        if is_on_device(&message.buffer.memory):
            # Parsed anew each time, because the array's current stream may change.
            return lasting_spec(spec), None, None
        hold_datatype(message)
        if involves_gpu(&leg.call) or not is_send and may_hold_envelope(&leg.call):
            return message, None, None
        memory = MPI.buffer.fromaddress(<uintptr_t>message.buffer.address, 0)
        watch = None
        if not is_send and is_short_receive(&leg.call):
            watch = watch_short_receive(&leg.call, None)
        return message, [memory, message.buffer.count, message.datatype], watch

    def start_native(self, request: MPI.Prequest, int peer, int tag, bint is_send) -> bool:
        """Start MPI's own persistent request, unless it would overtake another message."""
        cdef Leg leg
        cdef Handle *slot = <Handle *>request_slot(request)
        cdef int code = 0
        cdef bint started
        self.plan(&leg, None, mpi.proc_null, tag, is_send)
        leg.call.peer = peer
        with nogil:
            started = start_persistent(&leg.call, is_send, slot, &code)
        if code != 0:
            raise MPI.Exception(code)
        return started


cdef Message plan_or_announce(Endpoint endpoint, Leg *leg, spec, int dest, int tag, SendMode mode):
    try:
        return endpoint.plan_send(leg, spec, dest, tag, mode)
    except DriverError as error:
        leg.is_announced = announce_error(&leg.call, error)
        raise


cdef Message plan_receive(Endpoint endpoint, Leg *leg, spec, int source, int tag, Match match):
    if match is None:
        if not endpoint.is_private:
            endpoint.check_open()
        return endpoint.plan(leg, spec, source, tag, False)
    if match.probed == NULL:
        raise MPI.Exception(MPI.ERR_REQUEST)
    message = endpoint.plan(leg, spec, match.source, tag, False)
    leg.probed, match.probed = match.probed, NULL
    return message
