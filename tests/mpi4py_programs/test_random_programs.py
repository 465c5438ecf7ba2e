"""Random legal programs give the same bytes and statuses as on plain mpi4py with host arrays."""

import zlib

import numpy as np
import pytest

import gpucomm
from tests.mpi4py_programs.checks import attached_buffer
from tests.mpi4py_programs.generator import Generator
from tests.support import cuda
from tests.support.environment import has
from tests.support.messages import MIB, Buffer, pattern, routes_used

SEEDS = range(60)


class Run:
    """One rank's part of a program. With no stream it is the reference, and stays on the host."""

    def __init__(self, comm, stream):
        from mpi4py import MPI

        self.mpi, self.comm, self.stream = MPI, comm, stream
        self.seen, self.requests, self.messages, self.buffers = [], {}, {}, {}

    def execute(self, steps):
        for step in steps:
            if step.rank in (None, self.comm.rank):
                getattr(self, step.action)(step)
        self.barrier(None)
        assert not self.comm.Iprobe(), "a message is left over"
        for buffer in self.buffers.values():
            buffer.free()
        self.barrier(None)
        return self.seen

    def _buffer(self, key, size, kind, seed=None):
        kind = kind if self.stream else "host"
        stream = self.stream if kind not in ("host", "pinned") else None
        self.buffers[key] = Buffer(size, kind, seed=seed, stream=stream)
        return self.buffers[key], stream

    def _outgoing(self, letter):
        if letter.is_object:
            array = pattern(letter.size, letter.number)
            on_device = self.stream and letter.source_kind != "host"
            return {
                "number": letter.number,
                "in": [gpucomm.to_device(array) if on_device else array],
            }
        buffer, stream = self._buffer(letter, letter.size, letter.source_kind, letter.number)
        if letter.is_written_late and letter.size:
            if stream:
                stream.delay(0.002)
                stream.fill(buffer.address, letter.number, letter.size)
            else:
                buffer.write(np.full(letter.size, letter.number, np.uint8))
        return buffer.array

    def _incoming(self, letter):
        if letter.is_object:
            return bytearray(letter.size + 2000)
        return self._buffer(letter.number, letter.size + letter.spare, letter.target_kind)[0].array

    def _pattern(self, letter):
        source, tag = letter.pattern
        source = source if has("ordered wildcards") else letter.source
        return (
            self.mpi.ANY_SOURCE if source is None else source,
            self.mpi.ANY_TAG if tag is None else tag,
        )

    def _note(self, letter, status, content=None):
        # The pickle of an object is shorter when its arrays travel apart.
        count = None if letter.is_object else status.count
        assert (status.source, status.tag) == (letter.source, letter.tag)
        # Over libfabric, MPI's own probes leave this to chance.
        assert self.stream is None or not status.Is_cancelled()
        return letter.number, status.source, status.tag, count, content

    def _finish(self, step, status, result=None):
        """At once, so that a call that returns too early is caught."""
        notes = []
        if step.received and step.received.is_object:
            array = result["in"][0]
            assert isinstance(array, gpucomm.DeviceArray) == bool(
                self.stream and step.received.source_kind != "host"
            )
            array = array if isinstance(array, np.ndarray) else array.to_numpy()
            notes.append(self._note(step.received, status, (result["number"], zlib.crc32(array))))
        elif step.received:
            key = step.sent if step.call.endswith("_replace") else step.received.number
            notes.append(self._note(step.received, status, zlib.crc32(self.buffers[key].read())))
        if step.sent in self.buffers:
            self.buffers[step.sent].write(np.zeros(step.sent.size, np.uint8))
        return notes

    def _call(self, step, method, *arguments):
        if step.call.endswith("_init"):
            self.requests[step] = [method(*arguments)]
            self.requests[step][0].Start()
        elif step.call[0] in "Ii":
            self.requests[step] = [method(*arguments)]
        else:
            status = self.mpi.Status()
            result = method(*arguments, **({"status": status} if step.received else {}))
            self.seen += self._finish(step, status, result)

    def barrier(self, _step):
        self.mpi.COMM_WORLD.Barrier()

    def send(self, step):
        method, letter = getattr(self.comm, step.call), step.sent
        self._call(step, method, self._outgoing(letter), letter.dest, letter.tag)

    def receive(self, step):
        method, letter = getattr(self.comm, step.call), step.received
        target = None if step.call == "recv" else self._incoming(letter)
        self._call(step, method, target, *self._pattern(letter))

    def receive_taken(self, step):
        letter = step.received
        method = getattr(self.messages.pop(letter.number), step.call)
        self._call(step, method, *([] if letter.is_object else [self._incoming(letter)]))

    def exchange(self, step):
        array, address = self._outgoing(step.sent), (step.sent.dest, step.sent.tag)
        wanted, replaces = self._pattern(step.received), step.call.endswith("_replace")
        target = (
            [] if replaces else [None if step.sent.is_object else self._incoming(step.received)]
        )
        if self.stream or not step.call.startswith("I"):
            self._call(step, getattr(self.comm, step.call), array, *address, *target, *wanted)
        else:  # MPICH's own has no usable status, and Open MPI 4 has none at all
            send = self.comm.Isend(array.copy() if replaces else array, *address)
            self.requests[step] = [self.comm.Irecv(*(target or [array]), *wanted), send]

    def probe(self, step):
        letter, status = step.received, self.mpi.Status()
        while not (found := getattr(self.comm, step.call)(*self._pattern(letter), status)):
            pass
        self.seen.append(self._note(letter, status))
        if found is not True:
            self.messages[letter.number] = found

    def _complete_some(self, step, requests):
        """Yields the index, status and object of each request that one call completes."""
        kind = gpucomm.Request if self.stream and not step.through_mpi4py else self.mpi.Request
        status, statuses, scope = self.mpi.Status(), [], step.call[4:]
        if scope in ("all", "some"):
            result = getattr(kind, step.call)(requests, statuses)
        else:
            result = getattr(kind, step.call)(requests if scope else requests[0], status)
        nothing = [None] * len(requests)
        match step.call, result:
            case ("Wait" | "Test", True) | ("test", (True, _)) | ("wait", _):
                yield 0, status, result[1] if step.call == "test" else result
            case ("Waitall" | "Testall", True):
                yield from zip(range(len(requests)), statuses, nothing, strict=True)
            case ("waitall", objects) | ("testall", (True, objects)):
                yield from zip(range(len(requests)), statuses, objects, strict=True)
            case ("Waitany", index) | ("Testany", (index, True)):
                yield index, status, None
            case ("waitany", (index, value)) | ("testany", (index, True, value)):
                yield index, status, value
            case ("Waitsome" | "Testsome", indices):
                yield from zip(indices, statuses, nothing, strict=False)
            case ("waitsome" | "testsome", (indices, objects)):
                yield from zip(indices, statuses, objects, strict=False)

    def complete(self, step):
        waiting, notes = list(step.started), []
        while waiting:
            requests = [self.requests[started][0] for started in waiting]
            done = [(waiting[i], *rest) for i, *rest in self._complete_some(step, requests)]
            for started, status, result in done:
                request, *sends = self.requests.pop(started)
                self.mpi.Request.Waitall(sends)
                notes += self._finish(started, status, result)
                assert bool(request) == started.call.endswith("_init")
                request.free()
                waiting.remove(started)
        self.seen += sorted(notes)


@pytest.mark.mpi(ranks=3, timeout=150)
@pytest.mark.parametrize(
    ("env", "seeds"),
    [({}, SEEDS), ({"GPUCOMM_ROUTES": "staged"}, range(100, 115))],
    ids=["any route", "staged"],
)
def test_random_programs(comm, env, seeds):

    plain, stream = comm.plain().Dup(), cuda.Stream()
    for seed in seeds:
        steps = Generator(seed, comm.size).program()
        try:
            with attached_buffer(20 * MIB):
                expected = Run(plain, None).execute(steps)
            with attached_buffer(20 * MIB):
                assert Run(comm, stream).execute(steps) == expected
        except BaseException as error:
            raise AssertionError("\n".join([f"seed {seed}", *map(repr, steps)])) from error
    used = set().union(*plain.allgather(set(routes_used())))
    assert used >= ({"staged"} if env else {"host", "inline", "local", "ipc", "bounce", "staged"})


def test_the_programs_use_every_point_to_point_call():
    from gpucomm._comm.collectives import Collectives
    from gpucomm._comm.methods import COMMUNICATOR, MESSAGE, REQUEST, Policy
    from gpucomm._comm.object_collectives import ObjectCollectives

    calls = {step.call for seed in SEEDS for step in Generator(seed, 3).program()}
    tables = {**COMMUNICATOR, **MESSAGE}
    wanted = {name for name, policy in tables.items() if policy in (Policy.DEVICE, Policy.OBJECTS)}
    for mixin in (Collectives, ObjectCollectives):
        wanted -= set(vars(mixin))  # tests/collectives and tests/objects compare these
    wanted |= {name for name in REQUEST if name.lower().startswith(("wait", "test"))}
    assert {name for name in wanted - calls if not name.endswith("_buffer")} == set()
