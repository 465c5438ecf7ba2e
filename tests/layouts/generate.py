"""Random datatypes and views. None overlaps itself, so each can be received into."""

import itertools
import math
import random

import numpy as np

from tests.support.environment import has

BASICS = ("BYTE", "SHORT", "INT", "DOUBLE", "DOUBLE_INT", "SHORT_INT")


def factors(rng, number, count):
    """`count` numbers whose product is `number`."""
    result = []
    for _ in range(count - 1):
        result.append(rng.choice([n for n in range(1, number + 1) if number % n == 0]))
        number //= result[-1]
    return rng.sample([*result, number], count)


def scattered_starts(rng, lengths):
    """Starts of blocks with those lengths, in any order and on both sides of zero."""
    starts, end = [0] * len(lengths), rng.randint(-9, 3)
    for index in rng.sample(range(len(lengths)), len(lengths)):
        starts[index] = end + rng.choice([0, 0, 1, 3])
        end = starts[index] + lengths[index]
    return starts


class Types:
    """Types made with one `signature` seed hold the same elements, wherever `places` puts them.

    Gaps are multiples of `grain` bytes. Open MPI itself can send misaligned elements wrongly, so
    a type for host memory needs a grain of 8.
    """

    def __init__(self, MPI, signature, places, grain=1, basics=BASICS):
        self.MPI, self.made, self.grain, self.basics = MPI, [], grain, basics
        self.signature, self.places = random.Random(signature), random.Random(places)

    def make(self, depth):
        if depth == 0:
            return getattr(self.MPI, self.signature.choice(self.basics))
        kind = self.signature.random()
        if kind < 0.2:
            datatype = self._struct(
                [self.make(depth - 1) for _ in range(self.signature.randint(1, 3))]
            )
        elif kind < 0.3 and has("sound datatypes"):
            datatype = self._darray(self.make(depth - 1))
        else:
            datatype = self._repeat(
                self.make(depth - 1), self.signature.choice([1, 2, 3, 4, 6, 12])
            )
        self.made.append(datatype)
        if self.places.random() < 0.3 or not self._covers(datatype):
            low = min(datatype.lb, datatype.true_lb) - self.places.choice([0, 1, 8]) * self.grain
            high = max(datatype.ub, datatype.true_ub) + self.places.choice([0, 3, 16]) * self.grain
            self.made.append(datatype.Create_resized(low, high - low))
        if self.places.random() < 0.2:
            self.made.append(self.made[-1].Dup())
        return self.made[-1]

    def free(self):
        for datatype in self.made:
            datatype.Free()

    @staticmethod
    def _covers(datatype):
        return datatype.lb <= datatype.true_lb and datatype.true_ub <= datatype.ub

    def _byte_starts(self, spans):
        starts = scattered_starts(self.places, [-(-span // self.grain) for span in spans])
        return [start * self.grain for start in starts]

    def _struct(self, parts):
        lengths = [self.signature.randint(index == 0, 3) for index in range(len(parts))]
        spans = [length * part.extent for length, part in zip(lengths, parts, strict=True)]
        starts = self._byte_starts(spans)
        starts = [start - part.lb for start, part in zip(starts, parts, strict=True)]
        return self.MPI.Datatype.Create_struct(lengths, starts, parts)

    def _darray(self, item):
        MPI, rng = self.MPI, self.signature
        while True:
            axes = []
            for _ in range(rng.randint(1, 3)):
                length, processes = rng.randint(1, 8), rng.randint(1, 3)
                block = -(-length // processes) + rng.randint(0, 1)
                choices = [
                    (length, MPI.DISTRIBUTE_NONE, MPI.DISTRIBUTE_DFLT_DARG, 1),
                    (length, MPI.DISTRIBUTE_BLOCK, MPI.DISTRIBUTE_DFLT_DARG, processes),
                    (length, MPI.DISTRIBUTE_BLOCK, block, processes),
                    (length, MPI.DISTRIBUTE_CYCLIC, MPI.DISTRIBUTE_DFLT_DARG, processes),
                    (length, MPI.DISTRIBUTE_CYCLIC, rng.randint(1, 3), processes),
                ]
                axes.append(rng.choice(choices))
            size = math.prod(axis[3] for axis in axes)
            order = rng.choice([MPI.ORDER_C, MPI.ORDER_FORTRAN])
            arguments = (size, rng.randrange(size), *zip(*axes, strict=True), order)
            self.made.append(MPI.BYTE.Create_darray(*arguments))
            if self.made[-1].size:
                return self._from_zero(item).Create_darray(*arguments)

    def _from_zero(self, item):
        """MPIs differ on the bounds of an array whose element has a lower bound."""
        if item.lb:
            self.made.append(item.Create_hindexed([1], [-item.lb]))
            self.made.append(self.made[-1].Create_resized(0, item.extent))
            return self.made[-1]
        return item

    def _repeat(self, item, count):
        rng, extent = self.places, item.extent
        blocks, length = factors(rng, count, 2)
        cuts = [0, *sorted(rng.choices(range(count + 1), k=rng.randint(0, 3))), count]
        lengths = [high - low for low, high in itertools.pairwise(cuts)]
        sign = rng.choice([1, 1, -1])
        gap = rng.randint(sign < 0, 3)  # Open MPI misreads a stride of -1 byte
        kind = rng.randrange(8)
        if kind == 0:
            return item.Create_contiguous(count)
        if kind == 1:
            return item.Create_vector(blocks, length, sign * (length + gap))
        if kind == 2:
            return item.Create_hvector(blocks, length, sign * (length * extent + gap * self.grain))
        if kind == 3:
            return item.Create_indexed(lengths, scattered_starts(rng, lengths))
        if kind == 4:
            return item.Create_hindexed(lengths, self._byte_starts([n * extent for n in lengths]))
        if kind == 5:
            return item.Create_indexed_block(length, scattered_starts(rng, [length] * blocks))
        if kind == 6:
            starts = self._byte_starts([length * extent] * blocks)
            return item.Create_hindexed_block(length, starts)
        subsizes = factors(rng, count, rng.randint(1, 3))
        starts = [rng.randint(0, 1) for _ in subsizes]
        sizes = [n + start + rng.randint(0, 1) for n, start in zip(subsizes, starts, strict=True)]
        order = rng.choice([self.MPI.ORDER_C, self.MPI.ORDER_FORTRAN])
        return self._from_zero(item).Create_subarray(sizes, subsizes, starts, order)


def packed_positions(MPI, datatype, count, origin, size):
    """Where in `size` bytes MPI_Pack finds each byte, for items that start at `origin`."""
    positions = np.zeros(count * datatype.size, np.int64)
    packed = np.empty(len(positions), np.uint8)
    for shift in range(0, size.bit_length(), 8):
        digits = (np.arange(size) >> shift).astype(np.uint8)
        items = MPI.buffer.fromaddress(digits.ctypes.data + origin, count * datatype.extent)
        assert datatype.Pack(items, packed, 0, MPI.COMM_SELF) == len(packed)
        positions |= packed.astype(np.int64) << shift
    return positions


def random_view(rng, count):
    """The shape and order of an array, and an index that takes `count` elements from it."""
    shape, index, budget = [], [], 12
    for length in factors(rng, count, rng.randint(1, 5)):
        step = rng.choice([step for step in (1, 1, 2, 3) if step <= budget])
        budget //= step
        start = rng.randint(0, 1)
        last = start + (length - 1) * step
        shape.append(last + 1 + rng.randint(0, 1))
        backwards = slice(last, start - 1 if start else None, -step)
        index.append(backwards if rng.random() < 0.3 else slice(start, last + 1, step))
    if rng.random() < 0.3:
        axis = rng.randint(0, len(shape))
        shape.insert(axis, 2)
        index.insert(axis, rng.randrange(2))
    return shape, rng.choice("CF"), tuple(index)
