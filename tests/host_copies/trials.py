"""Runs a random program twice: on host buffers, which go straight to mpi4py, and on device ones."""

import math
import random

import gpucomm
from tests.layouts.generate import BASICS, Types, factors, random_view
from tests.layouts.memory import Arena

KINDS = ("device", "device", "device", "pool", "vmm", "managed", "host")


class Vectors(Types):
    """With the others, MPICH can crash in an accumulate or in Pack_external, on the host too."""

    def _struct(self, parts):
        return self._repeat(parts[0], len(parts))

    def _darray(self, item):
        return self._repeat(item, 5)

    def _repeat(self, item, count):
        blocks, length = factors(self.places, count, 2)
        return item.Create_vector(blocks, length, length + self.places.randint(0, 2))


class FromZero(Types):
    """ROMIO takes a type without gaps to start at zero."""

    def make(self, depth):
        return self._from_zero(super().make(depth))


class Predefined(Types):
    """Without the pairs, which ROMIO takes for derived types."""

    def make(self, depth):
        return getattr(self.MPI, self.signature.choice(self.basics).partition("_")[0])


class Message:
    """`spec` is for mpi4py. `content()` is all the memory around it, so the gaps too."""

    def __init__(self, arena, spec, model=None):
        self.arena, self.spec, self.model = arena, spec, model

    def content(self):
        if self.model is not None:
            self.model[...] = self.array.reshape(self.model.shape)
            return self.arena.expected.tobytes()
        if self.arena.allocation is None:
            return self.arena.like(self.arena.expected).tobytes()
        return self.arena.allocation.read().tobytes()

    @property
    def array(self):
        return self.spec[0] if isinstance(self.spec, list) else self.spec


class Trial:
    """`common` gives the same numbers on every rank, and `own` does not. Any two messages of a
    trial with the same number of items match."""

    def __init__(self, seed, rank, on_host, basics, maker):
        from mpi4py import MPI

        self.MPI, self.seed, self.rank, self.on_host = MPI, seed, rank, on_host
        self.common, self.own = random.Random(seed), random.Random(f"{seed} {rank}")
        self.basics = self.common.choice([basics, ("INT",)])
        self.maker = maker
        self.depth = self.common.randint(0, 2)
        self.messages, self.makers, self.seen = [], [], []
        self.item_size = self.datatype().size

    def datatype(self):
        self.makers.append(self.maker(self.MPI, self.seed, self.own.random(), 8, self.basics))
        datatype = self.makers[-1].make(self.depth)
        return datatype if datatype.is_predefined else datatype.Commit()

    def arena(self, size):
        kind = self.own.choice(KINDS)
        return Arena(size, "host" if self.on_host else kind, self.own.randrange(2**30))

    def message(self, items, blocks=1):
        """In any form that has the trial's type signature."""
        if self.basics == ("INT",) and self.own.random() < 0.5:
            return self.ints(items * blocks * self.item_size // 4)
        return self.typed(items, blocks)

    def typed(self, items, blocks=1):
        datatype = self.datatype()
        origin = (max(-datatype.true_lb, 0) + 15) // 16 * 16
        size = items * blocks * datatype.extent
        arena = self.arena(origin + size + max(datatype.true_ub, 0) + 16)
        memory = self.MPI.buffer.fromaddress(arena.address + origin, size)
        return self._keep(Message(arena, [memory, items, datatype]))

    def ints(self, count):
        """An array with no datatype named: contiguous, or any view."""
        shape, order, index = [count + 2], "C", slice(1, count + 1)
        if count and self.own.random() < 0.6:
            shape, _, index = random_view(self.own, count)
        arena = self.arena(math.prod(shape) * 4)
        framework = self.own.choice(["cai", "cupy", "torch", "dlpack"])
        model = arena.model(shape, "i4", order)[index]
        if arena.allocation is None:  # mpi4py takes no view
            return self._keep(Message(arena, model.flatten(), model))
        return self._keep(Message(arena, arena.like(model, framework)))

    def bytes(self, size):
        arena = self.arena(size + 3)
        return self._keep(Message(arena, arena.like(arena.expected[1 : size + 1])))

    def _keep(self, message):
        self.messages.append(message)
        return message

    def note(self, what, value):
        self.seen.append((what, value))

    def note_memory(self, what):
        for number, message in enumerate(self.messages):
            self.note(f"{what}: message {number}", message.content())

    def close(self):
        for message in self.messages:
            message.arena.free()
        for maker in self.makers:
            maker.free()


def compare(program, rank, seeds, *arguments, basics=BASICS, maker=Types):
    for seed in seeds:
        runs = [Trial(seed, rank, on_host, basics, maker) for on_host in (True, False)]
        for trial in runs:
            print(f"seed {seed}, on the host: {trial.on_host}", flush=True)  # for a crash
            program(trial, *arguments)
            trial.note_memory("the end")
            trial.close()
        for (what, expected), (_, got) in zip(*(trial.seen for trial in runs), strict=True):
            is_same = got == expected
            assert is_same, f"seed {seed}, {what}: {got!r:.200} for {expected!r:.200}"


def finish(trial, request, status=None):
    """By any of the calls that complete a request."""
    way = trial.own.randrange(3)
    if way == 0:
        request.Wait(status)
    elif way == 1:
        gpucomm.Request.Waitall([request], None if status is None else [status])
    else:
        while not request.Test(status):
            pass
