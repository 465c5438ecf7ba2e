"""Envelopes and notes. Rank 1 plays a broken peer by hand, and rank 0 must neither crash, nor hang,
nor write outside its buffer. Driver handles are the genuine ones or zeros, never altered."""

import ctypes
import time

import numpy as np
import pytest

import gpucomm
from tests.fuzz import wire
from tests.fuzz.inputs import EDGES, SCALE, inputs
from tests.support.messages import ENVELOPE, NO_OVERRUN, Buffer, swap, unintercepted

# On hardware, a copy from a made-up offset could end the context.
pytestmark = [
    pytest.mark.emulator,
    pytest.mark.mpi(timeout=60 * SCALE, env={**NO_OVERRUN, "GPUCOMM_BOUNCE_SIZE": "64K"}),
]

SIZE = 100_000
NUMBERS = (*EDGES, 3, 8, 16, 32, SIZE - 1, SIZE, SIZE, SIZE + 1)
KINDS, ROUTES = wire.enum("NoteKind"), wire.enum("Route")
Envelope, Note = wire.struct("Envelope"), wire.struct("Note")
TEXT_KINDS = [KINDS[f"NOTE_{name}"] for name in ("REFUSED", "DONE", "FAILED", "ALARM")]


class Impostor:
    """Speaks for this rank on a wrapped communicator, with plain MPI."""

    def __init__(self, comm):
        from mpi4py import MPI

        from gpucomm._comm.handles import endpoint_of

        endpoint = endpoint_of(comm)
        self.plain, self.other = unintercepted(comm), 1 - comm.rank
        self.secret = endpoint.identity
        self._private = MPI.Comm.fromhandle(endpoint.private_handle)
        self._status = MPI.Status()
        self._closing_tag = MPI.COMM_WORLD.Get_attr(MPI.TAG_UB) & ~1

    def take_envelope(self):
        content = bytearray(ENVELOPE)
        self.plain.Recv(content, self.other)
        return Envelope.from_buffer_copy(content)

    def send_envelope(self, envelope):
        content = (self.secret + bytes(envelope)[16:]).ljust(ENVELOPE, b"\0")
        return self.plain.Isend(content, self.other)

    def send(self, note):
        self._private.Send(bytes(note), self.other, wire.constant("NOTE_TAG"))

    def say(self, kind, target, origin):
        self.send(Note(kind=KINDS[f"NOTE_{kind}"], target=target, origin=origin))

    def listen(self, until):
        """The notes that arrive before the request completes. Chunks are thrown away."""
        while not until.Test():
            found = self._private.Iprobe(self.other, status=self._status)
            if found and self._status.tag != self._closing_tag:
                content = bytearray(self._status.count)
                self._private.Recv(content, self.other, self._status.tag)
                if self._status.tag == wire.constant("NOTE_TAG"):
                    yield Note.from_buffer_copy(content)
            else:
                time.sleep(1e-4)


def genuine_envelope(comm, buffer):
    """What this rank would send for the buffer. The other rank catches it, and sends it back."""
    impostor = Impostor(comm)
    request = comm.Isend(buffer.array, impostor.other)
    caught = impostor.take_envelope()
    impostor.say("SEEN", caught.sender, 1)
    impostor.say("DONE", caught.sender, 1)
    request.Wait()
    sending = impostor.send_envelope(caught)
    returned = impostor.take_envelope()
    sending.Wait()
    return returned


def any_offer(random, genuine):
    offer = type(genuine).from_buffer_copy(genuine)
    offer.route = random.choice([*ROUTES.values(), *[ROUTES["ROUTE_BOUNCE"]] * 3, -1, 64, 2**30])
    if random.random() < 0.4:
        offer.route = genuine.route
    if random.random() < 0.2:
        offer.offset = random.choice(NUMBERS)
    if random.random() < 0.1:
        offer.gpu += 1
    if random.random() < 0.1:
        offer.exported = type(offer.exported)()
    return offer


def any_note(random, target, origin, offer):
    note = Note(random.choice([*KINDS.values(), KINDS["NOTE_CHUNK"], -1, 99]), target, origin)
    note.number, note.extra = random.choice(NUMBERS), random.choice((0, *NUMBERS))
    if random.random() < 0.1:
        note.target = random.choice((*EDGES, target + 1))
    if note.kind == KINDS["NOTE_PULL"] and 0 < note.extra < 4096:
        note.extra = 4096  # tiny chunks are legal, but slow
    elif note.kind == KINDS["NOTE_OFFER"]:
        note.body.offer = any_offer(random, offer)
    elif note.kind == KINDS["NOTE_SAMPLE"]:
        note.body.sample = any_offer(random, offer).exported
    elif note.kind in TEXT_KINDS:
        text = random.choice((b"", b"%s%n", b"\xff\xfe", b"x" * len(note.body.text)))
        ctypes.memmove(note.body.text, text, len(text))
    if random.random() < 0.1:
        return bytes(note).ljust(2000, b"\0")[: random.choice((0, 1, 24, 257, 2000))]
    return note


def talk_nonsense(random, impostor, target, origin, offer):
    for _ in range(random.choice((0, 1, 2, 4, 12))):
        note = any_note(random, target, origin, offer)
        for _ in range(random.choice((1, 1, 1, 10))):
            impostor.send(note)
        time.sleep(random.choice((0, 0, 5e-4)))


def duplicates(comm, count):
    """A communicator for each input, with genuine messages on `comm` before, between and after."""
    from gpucomm._p2p import housekeeping

    if comm.rank == 1:
        housekeeping.switch_off()  # or it would take the impostor's notes
    sent, received = Buffer(SIZE, seed=comm.rank), Buffer(SIZE)
    for number in range(count + 1):
        if number % 20 == 0 or number == count:
            received.write(np.zeros(SIZE, np.uint8))
            swap(comm, sent, received)
            received.check_seed(1 - comm.rank)
        if number < count:
            duplicate = comm.Dup()
            yield number + 1, duplicate
            duplicate.Free()


@inputs(300)
def test_a_message_that_nearly_is_an_envelope_is_data(comm, random, count):
    from mpi4py import MPI

    source, status = Buffer(SIZE, seed=1), MPI.Status()
    genuine = bytes(genuine_envelope(comm, source)).ljust(ENVELOPE + 1, b"\0")
    targets = [Buffer(ENVELOPE + 1, kind) for kind in ("host", "device")]
    for _ in range(count):
        content = np.frombuffer(comm.bcast(genuine), np.uint8)[: random.randint(3359, 3361)].copy()
        if content.size == ENVELOPE:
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
    genuine = genuine_envelope(comm, source)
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
        envelope, impostor = Envelope.from_buffer_copy(genuine), Impostor(duplicate)
        envelope.sender, envelope.offer = origin, any_offer(random, genuine.offer)
        envelope.size = random.choice(NUMBERS) if random.random() < 0.3 else SIZE
        envelope.ready, envelope.in_stream = random.choices((0, 0, 1, -1), k=2)
        if random.random() < 0.05:
            ctypes.memset(envelope.failure, 0xFF, len(envelope.failure))
        finished = comm.Irecv(bytearray(), 0)
        impostor.send_envelope(envelope).Wait()
        for note in impostor.listen(finished):
            if note.kind == KINDS["NOTE_SEEN"] and note.target == origin:
                talk_nonsense(random, impostor, note.origin, origin, genuine.offer)
                impostor.say("WITHDRAWN", note.origin, origin)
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
        envelope = impostor.take_envelope()
        impostor.say("SEEN", envelope.sender, origin)
        talk_nonsense(random, impostor, envelope.sender, origin, envelope.offer)
        impostor.say("DONE", envelope.sender, origin)
        for note in impostor.listen(finished):
            if note.kind == KINDS["NOTE_CHUNK"]:
                impostor.say("TAKEN", envelope.sender, origin)
    assert comm.rank == 1 or 0 < failures < count
