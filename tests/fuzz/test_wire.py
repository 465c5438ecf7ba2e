"""RTSs and control messages. Rank 1 plays a broken peer by hand, and rank 0 must neither crash, nor
hang, nor write outside its buffer. Driver handles are the genuine ones or zeros, never altered."""

import collections
import ctypes
import time

import numpy as np
import pytest

import gpucomm
from gpucomm._base import route_table
from tests.fuzz import wire
from tests.fuzz.inputs import EDGES, SCALE, inputs
from tests.support.messages import NO_OVERRUN, RTS_SIZE, Buffer, swap, unintercepted

# On hardware, a copy from a made-up offset could end the context.
pytestmark = [
    pytest.mark.emulator,
    pytest.mark.mpi(timeout=60 * SCALE, env={**NO_OVERRUN, "GPUCOMM_BOUNCE_SIZE": "64K"}),
]

SIZE = 100_000
NUMBERS = (*EDGES, 3, 8, 16, 32, SIZE - 1, SIZE, SIZE, SIZE + 1)
KINDS, ROUTES = (
    wire.enum("ControlKind"),
    {name: number for number, name in enumerate(route_table.NAMES)},
)
Rts, Control = wire.struct("Rts"), wire.struct("Control")
TEXT_KINDS = [KINDS[f"CONTROL_{name}"] for name in ("NACK", "FIN", "FAILED", "ERROR")]


class Impostor:
    """Speaks for this rank on a wrapped communicator, with plain MPI."""

    def __init__(self, comm):
        from mpi4py import MPI

        from gpucomm._comm.handles import comm_view_of

        comm_view = comm_view_of(comm)
        self.plain, self.other = unintercepted(comm), 1 - comm.rank
        self.secret = comm_view.state.identity
        self._private = MPI.Comm.fromhandle(comm_view.state.private_handle)
        self._status = MPI.Status()
        self._closing_tag = MPI.COMM_WORLD.Get_attr(MPI.TAG_UB) & ~1

    def take_rts(self):
        content = bytearray(RTS_SIZE)
        self.plain.Recv(content, self.other)
        return Rts.from_buffer_copy(content)

    def send_rts(self, rts):
        content = (self.secret + bytes(rts)[16:]).ljust(RTS_SIZE, b"\0")
        return self.plain.Isend(content, self.other)

    def send(self, control):
        self._private.Send(bytes(control), self.other, wire.constant("CONTROL_TAG"))

    def say(self, kind, target, origin):
        self.send(Control(kind=KINDS[f"CONTROL_{kind}"], target=target, origin=origin))

    def listen(self, until):
        """The control messages that arrive before the request completes. Chunks are thrown away."""
        while not until.Test():
            found = self._private.Iprobe(self.other, status=self._status)
            if found and self._status.tag != self._closing_tag:
                content = bytearray(self._status.count)
                self._private.Recv(content, self.other, self._status.tag)
                if self._status.tag == wire.constant("CONTROL_TAG"):
                    yield Control.from_buffer_copy(content)
            else:
                time.sleep(1e-4)


def genuine_rts(comm, buffer):
    """What this rank would send for the buffer. The other rank catches it, and sends it back."""
    impostor = Impostor(comm)
    request = comm.Isend(buffer.array, impostor.other)
    caught = impostor.take_rts()
    impostor.say("RTS_ACK", caught.sender, 1)
    impostor.say("FIN", caught.sender, 1)
    request.Wait()
    sending = impostor.send_rts(caught)
    returned = impostor.take_rts()
    sending.Wait()
    return returned


def any_key(random, genuine):
    key = type(genuine).from_buffer_copy(genuine)
    key.route = random.choice([*ROUTES.values(), *[ROUTES["bounce"]] * 3, -1, 64, 2**30])
    if random.random() < 0.4:
        key.route = genuine.route
    if random.random() < 0.2:
        key.offset = random.choice(NUMBERS)
    if random.random() < 0.1:
        key.gpu += 1
    if random.random() < 0.1:
        key.ipc_handle = type(key.ipc_handle)()
    return key


def any_control(random, target, origin, key):
    control = Control(
        random.choice([*KINDS.values(), KINDS["CONTROL_CHUNK"], -1, 99]), target, origin
    )
    control.number, control.extra = random.choice(NUMBERS), random.choice((0, *NUMBERS))
    if random.random() < 0.1:
        control.target = random.choice((*EDGES, target + 1))
    if control.kind == KINDS["CONTROL_CTS"] and 0 < control.extra < 4096:
        control.extra = 4096  # tiny chunks are legal, but slow
    elif control.kind == KINDS["CONTROL_REMOTE_KEY"]:
        control.body.key = any_key(random, key)
    elif control.kind == KINDS["CONTROL_CHECK_PATTERN"]:
        control.body.pattern = any_key(random, key).ipc_handle
    elif control.kind == KINDS["CONTROL_NACK"] and random.random() < 0.8:
        control.body.nack.reason = random.choice((0, 1, 3, 12, 13, -1))
        ctypes.memset(control.body.nack.text, ord("%"), len(control.body.nack.text))
    elif control.kind in TEXT_KINDS:
        text = random.choice((b"", b"%s%n", b"\xff\xfe", b"x" * len(control.body.text)))
        ctypes.memmove(control.body.text, text, len(text))
    if random.random() < 0.1:
        return bytes(control).ljust(2000, b"\0")[: random.choice((0, 1, 24, 257, 2000))]
    return control


def talk_nonsense(random, impostor, target, origin, key):
    for _ in range(random.choice((0, 1, 2, 4, 12))):
        control = any_control(random, target, origin, key)
        for _ in range(random.choice((1, 1, 1, 10))):
            impostor.send(control)
        time.sleep(random.choice((0, 0, 5e-4)))


# The impostor closes late, since it does not wait for the answers to its nonsense. On Open MPI one
# that came after its communicator was freed would spoil the next with that context id.
unfreed = collections.deque()


def duplicates(comm, count):
    """A communicator for each input, with genuine messages on `comm` before, between and after."""
    from gpucomm._p2p import housekeeping

    if comm.rank == 1:
        housekeeping.switch_off()  # or it would take the impostor's control messages
    sent, received = Buffer(SIZE, seed=comm.rank), Buffer(SIZE)
    for number in range(count + 1):
        if number % 20 == 0 or number == count:
            received.write(np.zeros(SIZE, np.uint8))
            swap(comm, sent, received)
            received.check_seed(1 - comm.rank)
        if number < count:
            duplicate = comm.Dup()
            yield number + 1, duplicate
            unfreed.append(duplicate)
            if comm.rank == 0 or len(unfreed) > 100:
                unfreed.popleft().Free()


@inputs(300)
def test_a_message_that_nearly_is_an_rts_is_data(comm, random, count):
    from mpi4py import MPI

    source, status = Buffer(SIZE, seed=1), MPI.Status()
    genuine = bytes(genuine_rts(comm, source)).ljust(RTS_SIZE + 1, b"\0")
    targets = [Buffer(RTS_SIZE + 1, kind) for kind in ("host", "device")]
    for _ in range(count):
        content = np.frombuffer(comm.bcast(genuine), np.uint8)[: random.randint(3359, 3361)].copy()
        if content.size == RTS_SIZE:
            content[random.randrange(16)] ^= 1 << random.randrange(8)
        target, probes = random.choice(targets), random.random() < 0.5
        if comm.rank == 0:
            comm.Send(content, 1)
            continue
        if probes:
            comm.Probe(0, status=status)
            assert status.count == content.size
        comm.Recv(target.array, 0, status=status)
        assert status.count == content.size and (target.read()[: content.size] == content).all()


@inputs(100)
def test_a_broken_sender(comm, random, count):
    from mpi4py import MPI

    source = Buffer(SIZE, seed=1)
    genuine = genuine_rts(comm, source)
    targets, failures = [Buffer(SIZE, kind) for kind in ("host", "device", "device")], 0
    for origin, duplicate in duplicates(comm, count):
        if comm.rank == 0:
            target = random.choice(targets)
            try:
                duplicate.Recv(target.array, 1)
            except (gpucomm.TransferError, gpucomm.DriverError, MPI.Exception):
                failures += 1
            target.read()  # checks the guard bytes
            comm.Send(b"", 1)
            continue
        rts, impostor = Rts.from_buffer_copy(genuine), Impostor(duplicate)
        rts.sender, rts.key = origin, any_key(random, genuine.key)
        rts.size = random.choice(NUMBERS) if random.random() < 0.3 else SIZE
        rts.ready, rts.is_in_stream, rts.may_hand_over = random.choices((0, 0, 1, -1), k=3)
        if random.random() < 0.05:
            ctypes.memset(rts.failure, 0xFF, len(rts.failure))
        finished = comm.Irecv(bytearray(), 0)
        impostor.send_rts(rts).Wait()
        for control in impostor.listen(finished):
            if control.kind == KINDS["CONTROL_RTS_ACK"] and control.target == origin:
                talk_nonsense(random, impostor, control.origin, origin, genuine.key)
                impostor.say("WITHDRAWN", control.origin, origin)
    assert comm.rank == 1 or 0 < failures < count


@inputs(100)
def test_a_broken_receiver(comm, random, count):
    sources, failures = [Buffer(SIZE, kind, seed=1) for kind in ("device", "pool")], 0
    for origin, duplicate in duplicates(comm, count):
        if comm.rank == 0:
            source = random.choice(sources)
            try:
                duplicate.Send(source.array, 1)
            except gpucomm.TransferError:
                failures += 1
            source.check_seed(1)
            comm.Send(b"", 1)
            continue
        impostor, finished = Impostor(duplicate), comm.Irecv(bytearray(), 0)
        rts = impostor.take_rts()
        impostor.say("RTS_ACK", rts.sender, origin)
        talk_nonsense(random, impostor, rts.sender, origin, rts.key)
        impostor.say("FIN", rts.sender, origin)
        for control in impostor.listen(finished):
            if control.kind == KINDS["CONTROL_CHUNK"]:
                impostor.say("CREDIT", rts.sender, origin)
    assert comm.rank == 1 or 0 < failures < count
