"""Arrays as programs make them, in messages and collectives, against what NumPy computes.

Each case draws a shape, a size beside a threshold and a dtype; and on each rank an order of axes,
steps, a kind of memory and how the two buffers share it. The result is elementwise, or an error.
"""

import math
from random import Random

import numpy as np
import pytest

import gpucomm
from tests.collectives.memory import Memory, Region
from tests.support.messages import KIB, RTS_SIZE

LIMITS = {
    "GPUCOMM_INLINE_LIMIT": "8K",
    "GPUCOMM_COLLECTIVE_LIMIT": "1K",
    "GPUCOMM_SEGMENT_SIZE": "32K",
    "GPUCOMM_CHUNK_SIZE": "16K",
    "GPUCOMM_BOUNCE_SIZE": "64K",
}
THRESHOLDS = (64, KIB, RTS_SIZE, 8 * KIB, 16 * KIB, 32 * KIB, 64 * KIB)
NUMBERS = ("i1", "u2", "i4", "f4", "i8", "f8", "c16")
RECORDS = ([("position", "f8", 3), ("cell", "i8")], [("tag", "u1"), ("value", "u2")])
MOVING = ("Sendrecv", "Send", "Bcast", "Gather", "Scatter", "Allgather", "Alltoall")
REDUCING = ("Allreduce", "Reduce", "Reduce_scatter_block", "Scan")


def draw_shape(random, items):
    shape = [random.randint(2, 5) for _ in range(random.randint(0, 3))]
    shape = shape if math.prod(shape) <= items else []
    shape.append(max(2, items // math.prod(shape) + random.randint(0, 1)))
    random.shuffle(shape)
    return tuple(shape)


def travels_in_fortran_order(view):
    """By the manual's rule."""
    steps = [abs(step) for step, n in zip(view.strides, view.shape, strict=True) if n > 1]
    return steps == sorted(steps) != sorted(steps, reverse=True)


class Array:
    """A view of a region. Whatever lies between its elements must stay as it is."""

    def __init__(self, case, shape, *, is_fortran=False, spare=0):
        random = case.local
        while True:
            axes = list(range(len(shape)))
            if is_fortran:
                axes.reverse()
            elif random.random() < 0.5:
                random.shuffle(axes)
            steps = [random.choice([1, 1, 1, 2, -1]) for _ in shape]
            outer = [shape[axis] * abs(steps[axis]) for axis in axes]
            self.select = lambda flat, axes=axes, steps=steps, outer=outer: (
                flat[: math.prod(outer)]
                .reshape(outer)
                .transpose(np.argsort(axes))[tuple(slice(None, None, step) for step in steps)]
            )
            blank = self.select(np.empty(math.prod(outer), "u1"))
            if is_fortran or not travels_in_fortran_order(blank):
                break
        self.region = Region(case.memory, case.kind, math.prod(outer) + spare, case.dtype)
        self.region.model.view("u1")[:] = 0x5A
        self.view = self.select(self.region.model)

    def part(self, view):
        part = object.__new__(Array)
        part.region, part.view = self.region, view
        return part


class Case:
    def __init__(self, comm, memory, seed):
        shared, self.local = Random(seed), Random(f"{seed} {comm.rank}")
        self.comm, self.memory, self.seed = comm, memory, seed
        self.name = shared.choice(MOVING + REDUCING)
        self.dtype = np.dtype(shared.choice(NUMBERS + RECORDS * (self.name in MOVING)))
        self.shape = draw_shape(shared, shared.choice(THRESHOLDS) // self.dtype.itemsize)
        self.root, self.is_blocking = shared.randrange(comm.size), shared.random() < 0.7
        self.kind = self.local.choice(["device", "device", "device", "pool", "managed", "host"])
        sends_all = self.name in ("Scatter", "Alltoall", "Reduce_scatter_block")
        receives_all = self.name in ("Gather", "Allgather", "Alltoall")
        self.sent_shape = (comm.size,) * sends_all + self.shape
        self.received_shape = (comm.size,) * receives_all + self.shape
        # Arrays in Fortran order are right with each other.
        self.is_fortran = not (sends_all or receives_all) and shared.random() < 0.15

    def values(self, rank):
        generator, count = np.random.default_rng([self.seed, rank]), math.prod(self.sent_shape)
        if self.dtype.names:
            flat = np.frombuffer(generator.bytes(count * self.dtype.itemsize), self.dtype)
        else:
            flat = generator.integers(0, 20, count).astype(self.dtype)
        return flat.reshape(self.sent_shape)

    def expected(self):
        """None where this rank receives nothing."""
        rank, name = self.comm.rank, self.name
        inputs = np.stack([self.values(source) for source in range(self.comm.size)])
        if name in ("Gather", "Reduce") and rank != self.root:
            return None
        if name in REDUCING:
            total = inputs[: rank + 1 if name == "Scan" else None].sum(0, self.dtype)
            return total[rank] if name == "Reduce_scatter_block" else total
        if name in ("Sendrecv", "Send", "Bcast"):
            return inputs[self.root if name == "Bcast" else rank - 1]
        return {"Scatter": inputs[self.root], "Alltoall": inputs.swapaxes(0, 1)}.get(
            name, [inputs] * self.comm.size
        )[rank]

    def arrays(self):
        sharing = self.local.choice(["none", "none", "exactly", "partly"])
        if self.name == "Bcast":
            return [Array(self, self.shape, is_fortran=self.is_fortran)] * 2
        # On the host an overlap is MPI's to refuse, and in separate calls it is an error.
        if sharing == "none" or self.kind == "host" or self.name == "Send":
            shapes = (self.sent_shape, self.received_shape)
            return [Array(self, shape, is_fortran=self.is_fortran) for shape in shapes]
        small, large = sorted((self.sent_shape, self.received_shape), key=len)
        whole = Array(self, large, is_fortran=self.is_fortran, spare=7)
        if sharing == "partly":
            other = whole.select(whole.region.model[self.local.randint(1, 7) :])
        else:
            other = whole.view
        if small != large:
            other = other[self.local.choice([self.comm.rank, 0])]
        if travels_in_fortran_order(other) != self.is_fortran:
            return self.arrays()
        pair = [whole.part(other), whole]
        return pair if len(self.sent_shape) <= len(self.received_shape) else pair[::-1]

    def argument(self, array):
        from mpi4py import MPI

        made = array.region.like(array.view, "cai", self.memory.own_stream)
        return [made, MPI.BYTE] if self.dtype.names and self.kind == "host" else made

    def call(self, sent, received):
        comm, name = self.comm, self.name
        after, before = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
        if name == "Send":
            gpucomm.Request.Waitall([comm.Irecv(received, before), comm.Isend(sent, after)])
            return
        arguments = {"Sendrecv": (sent, after, 0, received, before), "Bcast": (sent,)}
        method = getattr(comm, name if self.is_blocking else f"I{name.lower()}")
        rooted = {"root": self.root} if name in ("Bcast", "Gather", "Scatter", "Reduce") else {}
        request = method(*arguments.get(name, (sent, received)), **rooted)
        assert self.is_blocking or request.Wait()

    def run(self):
        sent, received = self.arrays()
        sent.view[...] = self.values(self.comm.rank)
        regions = {sent.region, received.region}
        for region in regions:
            region.upload(region.model, self.memory.own_stream)
        self.call(self.argument(sent), self.argument(received))
        self.memory.own_stream.synchronize()
        if (expected := self.expected()) is not None:
            received.view[...] = expected
        for region in regions:
            assert region.read().tobytes() == region.model.tobytes(), (
                f"seed {self.seed}, {self.name} of {self.dtype} {self.shape} on {self.kind}: "
                f"strides {sent.view.strides} and {received.view.strides}, {len(regions)} regions"
            )


@pytest.mark.compact
@pytest.mark.mpi(ranks=3, timeout=600)
@pytest.mark.parametrize(
    ("env", "seeds"),
    [
        pytest.param(LIMITS, range(250), id="low limits"),
        pytest.param({}, range(250, 300), id="default limits"),
        pytest.param(LIMITS, range(300, 4000), id="many", marks=pytest.mark.slow),
    ],
)
def test_results_are_numpys(comm, env, seeds):
    memory = Memory()
    for seed in seeds:
        Case(comm, memory, seed).run()
        memory.start_over()
