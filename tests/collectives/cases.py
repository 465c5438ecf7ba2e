"""Random calls of each collective, checked against plain mpi4py on host arrays. For ranks only.

What the ranks must agree on comes from `shared`, and the rest from `local`.
"""

import contextlib
import os
from random import Random

import numpy as np
from mpi4py import MPI

import gpucomm
from gpucomm._message.views import would_scramble
from gpucomm._mpi import originals
from tests.collectives.memory import ON_DEVICE, ON_HOST, Region
from tests.collectives.messages import Messages

MOVING = (
    *("Bcast", "Gather", "Gatherv", "Scatter", "Scatterv", "Allgather", "Allgatherv"),
    *("Alltoall", "Alltoallv", "Alltoallw"),
)
REDUCING = ("Reduce", "Allreduce", "Reduce_scatter", "Reduce_scatter_block", "Scan", "Exscan")
NEIGHBORLY = tuple(f"Neighbor_{name.lower()}" for name in MOVING[5:])
NAMES = MOVING + REDUCING + NEIGHBORLY
MIXES = ("device", "device", "any device", "by rank", "by buffer", "host")
FORMS = ("blocking", "nonblocking", "persistent")

# The most bytes in one block: none, and around the thresholds of `jobs.SMALL_LIMITS`.
SCALES = (0, 40, 300, 3000, 3000, 9000, 9000, 45000)
OPS = {
    "i": ("SUM", "PROD", "MAX", "MIN", "LAND", "LOR", "LXOR", "BAND", "BOR", "BXOR"),
    "f": ("SUM", "PROD", "MAX", "MIN"),
    "c": ("SUM", "PROD"),
}


def operands(generator, length, dtype, op):
    """Small numbers, so that no order of five of them rounds, overflows or gives minus zero."""
    if op == "PROD":
        choices = [2 + 1j, 3 + 2j, 4 + 1j] if dtype.kind == "c" else [1, 2, -1]
        return generator.choice(choices[: 2 if dtype.kind == "u" else 3], length).astype(dtype)
    values = generator.integers(0, 2 if op.startswith("L") or dtype.kind == "b" else 25, length)
    values -= 9 * (op in ("SUM", "MAX", "MIN") and dtype.kind != "u")
    return (values + 1j * values[::-1] if dtype.kind == "c" else values).astype(dtype)


def composition(unit):
    """Composes maps x -> ax + b, of 16 bits each: associative, and far from commutative."""

    def compose(left, right, _datatype):
        first, second = (np.frombuffer(it, np.uint32) for it in (left, right))
        starts = np.arange(0, second.size - max(unit.offsets), unit.extent)
        places = (starts[:, None] + unit.offsets).ravel()
        x, y = first[places], second[places]
        second[places] = (x >> 16) * (y >> 16) << 16 | (x * (y >> 16) + y) & 0xFFFF

    return MPI.Op.Create(compose, commute=False)


class Buffer:
    def __init__(self, message, region, framework):
        self.message, self.region, self.framework = message, region, framework
        self.view = message.select(region.model)
        self.before = None  # the region's content before the call
        self.undefined = slice(0)  # of the array in the order of travel, after the call

    def order(self):
        packed = np.array(self.view, order="K")
        return packed.shape, not packed.flags.c_contiguous

    def argument(self, stream):
        array = self.region.like(self.view, self.framework, stream)
        offset = self.view.ctypes.data - self.region.model.ctypes.data
        return self.message.spec(array, self.region.address + offset)

    @contextlib.contextmanager
    def plain_argument(self):
        packed = np.array(self.view, order="K")
        yield self.message.spec(packed, packed.ctypes.data)
        self.view[...] = packed

    def wrong_elements(self):
        model, content = self.region.model, self.region.read()
        is_wrong = (content.view(np.uint8) != model.view(np.uint8)).reshape(model.size, -1).any(1)
        places = np.array(self.message.select(np.arange(model.size)), order="K").ravel("K")
        is_wrong[places[self.undefined]] = False
        return np.flatnonzero(is_wrong)


class Case:
    def __init__(self, comm, memory, name, form, seed, mixes=None):
        self.comm, self.memory, self.name, self.form, self.seed = comm, memory, name, form, seed
        self.shared = shared = Random(f"{name} {form} {seed}")
        self.local = local = Random(f"{name} {form} {seed} {comm.rank}")
        self.values = np.random.default_rng(local.getrandbits(32))
        self.op_name = self.unit = self.common_count = None
        dtype = np.dtype(shared.choice(["i1", "i2", "i4", "i8", "f4", "f8", "c8", "c16"]))
        if name in REDUCING:
            self.op_name = "user" if shared.random() < 0.3 else shared.choice(OPS[dtype.kind])
        self.messages = Messages(
            "u4" if self.op_name == "user" else dtype, shared.choice([2, 3, 5])
        )
        self.scale, self.is_uniform = shared.choice(SCALES), shared.random() < 0.2
        self.root, self.in_place = shared.randrange(comm.size), shared.random() < 0.35
        self.mix = shared.choice(mixes or MIXES)
        self.rank_is_on_host = local.random() < 0.4
        self.view = local.choice(["plain", "plain", "nosync", "on_stream"])
        self.stream = memory.view_stream if self.view == "on_stream" else memory.own_stream
        self.request, agreed = None, shared.getstate()
        while True:
            self.arguments = self._arguments()
            self.buffers = [each for each in self.arguments if isinstance(each, Buffer)]
            if len(self.buffers) < 2 or not would_scramble(*(it.order() for it in self.buffers)):
                break
            shared.setstate(agreed)  # such a pair is refused, so this rank draws its own again

    def __str__(self):
        shown = [
            f"{it.region.kind} {it.framework} {it.message.text}" if it in self.buffers else it
            for it in self.arguments
        ]
        return (
            f"{self.form} {self.name}, seed {self.seed}, rank {self.comm.rank} of "
            f"{self.comm.size}, {self.view}, {self.messages.dtype} {self.op_name or ''}: {shown}"
        )

    # Making the arguments

    def _count(self):
        most = self.scale // (self.messages.granule * self.messages.dtype.itemsize)
        return self.messages.granule * self.shared.randint(most // 2, max(most, self.scale > 0))

    def _counts(self):
        if self.is_uniform:
            return [self._count()] * self.comm.size
        return [self._count() * (self.shared.random() > 0.2) for _ in range(self.comm.size)]

    def _buffer(self, message):
        on_host = {"host": True, "by rank": self.rank_is_on_host}.get(self.mix, False)
        if on_host or (self.mix == "by buffer" and self.local.random() < 0.4):
            kind = self.local.choice(ON_HOST)
        else:
            kind = "device" if self.mix == "device" else self.local.choice(ON_DEVICE)
        region = Region(self.memory, kind, message.length, self.messages.dtype)
        return Buffer(message, region, self.local.choice(["cai", "dlpack", "cupy", "torch"]))

    def _equal(self, count, blocks=1):
        return self._buffer(self.messages.equal(self.local, count, blocks, self.unit))

    def _blocks(self, counts):
        if self.name.endswith("v"):
            return self._buffer(self.messages.varying(self.local, counts, self.unit))
        if self.name == "Neighbor_alltoallw" and self.local.random() < 0.3:
            return self._buffer(self.messages.absolute(self.local, counts))
        if self.name.endswith("w"):
            return self._buffer(self.messages.typed(self.local, counts))
        return self._equal(self.common_count, len(counts))

    def _arguments(self):
        name, rank, size = self.name, self.comm.rank, self.comm.size
        if name in REDUCING:
            return self._reducing()
        if name == "Bcast":
            return [self._equal(self._count()), self.root]
        if name == "Allgatherv":
            # If the ranks' types differ in size, MPICH 5.0.2 aborts and Open MPI 5.0.11 hangs.
            self.unit = self.messages.any_unit(self.shared)
        self.is_uniform |= name[-1] not in "vw"
        sources, dests = self.comm.inoutedges if name in NEIGHBORLY else [range(size)] * 2
        in_place = self.in_place and name not in NEIGHBORLY
        # With a last row and column for PROC_NULL.
        counts = self._counts()
        counts.append(counts[0])
        self.common_count = counts[0]
        table = np.array(
            [counts if self.is_uniform else [*self._counts(), 2 * 3 * 5] for _ in counts]
        )
        sources, dests = (
            [size if r == MPI.PROC_NULL else r for r in it] for it in (sources, dests)
        )
        if "lltoall" in name:
            table = np.minimum(table, table.T) if in_place else table
            received = self._blocks(table[sources, rank].tolist())
            return [
                MPI.IN_PLACE if in_place else self._blocks(table[rank, dests].tolist()),
                received,
            ]
        is_rooted = name.startswith(("Gather", "Scatter"))
        has_all = rank == self.root or not is_rooted
        part = MPI.IN_PLACE if in_place and has_all else self._equal(counts[rank])
        whole = self._blocks([counts[source] for source in sources]) if has_all else None
        buffers = [whole, part] if name.startswith("Scatter") else [part, whole]
        return [*buffers, self.root] if is_rooted else buffers

    def _reducing(self):
        name, rank, size, messages = self.name, self.comm.rank, self.comm.size, self.messages
        self.unit = unit = messages.basic
        # There MPICH 5.0.2 crashes on a type with gaps at its ends, if the order matters.
        is_unsafe = name.startswith("Reduce_scatter") and size in (1, 2, 4, 8)
        if self.op_name == "user" and self.shared.random() < 0.6 and not is_unsafe:
            self.unit = unit = messages.derived(self.shared)
        self.op = composition(unit) if self.op_name == "user" else getattr(MPI, self.op_name)
        mine = total = self._count()
        blocks, rest = 1, [self.op]
        if name == "Reduce_scatter_block":
            blocks = size
        elif name == "Reduce_scatter":
            counts = self._counts()
            mine, total = counts[rank], sum(counts)
            are_gathered = not self.in_place and self.shared.random() < 0.3
            rest.insert(0, None if are_gathered else [n // len(unit.offsets) for n in counts])
        elif name == "Reduce":
            rest.append(self.root)
            if rank != self.root:
                return [self._equal(total), None, *rest]
        received = self._equal(total, blocks) if self.in_place else self._equal(mine)
        defined = 0 if name == "Exscan" and rank == 0 else mine // len(unit.offsets) * unit.extent
        received.undefined = slice(received.message.start + defined, None)
        return [MPI.IN_PLACE if self.in_place else self._equal(total, blocks), received, *rest]

    # Running it

    def fill(self):
        """Picks data for every buffer and its surroundings, and runs plain mpi4py on the models."""
        for buffer in self.buffers:
            model = buffer.region.model
            if self.op_name in (None, "user"):
                model[:] = np.frombuffer(self.values.bytes(model.nbytes), model.dtype)
            else:
                model[:] = operands(self.values, model.size, model.dtype, self.op_name)
            if self.op_name == "user":
                model |= 1 << 16  # an even factor would soon hide the operands before it
            buffer.before = model.copy()
        if self.name.startswith("Neighbor_alltoall"):
            self._exchange_models()
            return
        with contextlib.ExitStack() as stack:
            arguments = [
                stack.enter_context(it.plain_argument()) if isinstance(it, Buffer) else it
                for it in self.arguments
            ]
            if self.name == "Alltoallw" and self.comm.size == 1:
                # Where Open MPI 5.0.11 misreads the displacements of the blocking call.
                originals.Comm.Ialltoallw(self.comm, *arguments).Wait()
            elif self.name == "Allgatherv" and self.comm.size == 1:
                # The same thing, and MPICH 4.0's Allgatherv ignores the displacement there.
                originals.Comm.Gatherv(self.comm, *arguments)
            elif self.name == "Reduce" and self.in_place:
                # Where the blocking call of MPICH 4.0 crashes.
                originals.Comm.Ireduce(self.comm, *arguments).Wait()
            else:
                getattr(originals.Topocomm, self.name)(self.comm, *arguments)

    def _exchange_models(self):
        """By the standard's rule, since MPICH 4 mixes up the blocks of a repeated neighbour."""
        comm, (sent, received) = self.comm, self.buffers
        sources, dests = comm.inoutedges
        outgoing, incoming = (np.array(it.view, order="K") for it in (sent, received))
        blocks = [outgoing.ravel("K")[places] for places in sent.message.blocks]
        offers = originals.Comm.allgather(comm, list(zip(dests, blocks, strict=True)))
        for index, (source, places) in enumerate(
            zip(sources, received.message.blocks, strict=True)
        ):
            if source == MPI.PROC_NULL:
                continue
            if comm.topology == MPI.CART:  # what is sent upwards arrives from below
                _, block = offers[source][index ^ 1]
            else:
                mine = [block for dest, block in offers[source] if dest == comm.rank]
                block = mine[sources[:index].count(source)]
            incoming.ravel("K")[places] = block
        received.view[...] = incoming

    def start(self):
        comm = self.comm
        for buffer in self.buffers:
            buffer.region.upload(buffer.before, self.stream)
        if self.view == "nosync":
            self.stream.synchronize()
            comm = comm.nosync()
        elif self.view == "on_stream":
            comm = comm.on_stream(self.stream.handle)
        stream = self.memory.own_stream
        arguments = [it.argument(stream) if isinstance(it, Buffer) else it for it in self.arguments]
        if any(isinstance(it, list) and it and it[0] is MPI.BOTTOM for it in arguments):
            self.stream.synchronize()  # an address names no stream
        if self.form == "blocking":
            assert getattr(comm, self.name)(*arguments) is None
        elif self.form == "nonblocking":
            self.request = getattr(comm, f"I{self.name.lower()}")(*arguments)
            assert isinstance(self.request, gpucomm.Request)
        else:
            if self.request is None:
                self.request = getattr(comm, f"{self.name}_init")(*arguments)
            self.local.choice([self.request.Start, self._start_all])()

    def _start_all(self):
        gpucomm.Prequest.Startall([self.request])

    def wait(self):
        request, way = self.request, self.local.randrange(4)
        if request is None:
            return
        if way == 0:
            MPI.Request.Waitall([request])
        elif way == 1:
            while not request.Test():
                os.sched_yield()
        else:
            request.Wait() if way == 2 else request.wait()

    def check(self):
        self.stream.synchronize()
        for number, buffer in enumerate(self.buffers):
            wrong = buffer.wrong_elements()
            assert wrong.size == 0, (
                f"{wrong.size} of {buffer.region.model.size} elements are wrong in and around "
                f"buffer {number}, from {wrong[0]} to {wrong[-1]}: {self}"
            )

    def free(self):
        if self.form == "persistent":
            self.request.Free()
        if self.op_name == "user":
            self.op.Free()
        self.messages.free()

    @contextlib.contextmanager
    def named_on_failure(self):
        try:
            yield
        except Exception as error:
            raise AssertionError(f"in {self}") from error

    def run(self):
        with self.named_on_failure():
            for _ in range(2 if self.form == "persistent" else 1):
                self.fill()
                self.start()
                self.wait()
                self.check()
        self.free()
        self.memory.start_over()
