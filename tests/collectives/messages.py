"""Random ways to describe a collective's buffer. Imports MPI, so it is for ranks only.

Lengths here are in elements. Each count is a multiple of the case's `granule`, so that one rank
may use a derived type of that many elements where another uses the basic type.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
from mpi4py import MPI

GUARD = 5


@dataclass
class Unit:
    """A datatype, and where its elements are."""

    datatype: MPI.Datatype
    offsets: list
    extent: int
    name: str = "basic"

    def places(self, start, count):
        """Of the elements of `count` units, in the order of travel."""
        return (start + self.extent * np.arange(count)[:, None] + self.offsets).ravel()


@dataclass
class Message:
    length: int  # of the region
    select: Callable  # the array, from the region
    spec: Callable  # the argument, from the array and its address
    text: str
    start: int = 0  # of the first unit in the array
    blocks: Sequence = ()  # for each, its elements' places in the array


class Messages:
    def __init__(self, dtype, granule):
        self.dtype, self.granule = np.dtype(dtype), granule
        self.basic = Unit(MPI.Datatype.fromcode(self.dtype.char), [0], 1)
        self._made = []

    def free(self):
        while self._made:
            self._made.pop().Free()

    def _keep(self, datatype):
        self._made.append(datatype.Commit())
        return datatype

    def derived(self, random):
        basic, n = self.basic.datatype, self.granule
        name = random.choice(["contiguous", "vector", "indexed", "subarray"])
        if name == "contiguous":
            return Unit(self._keep(basic.Create_contiguous(n)), list(range(n)), n, name)
        if name == "vector":
            datatype = self._keep(basic.Create_vector(n, 1, 2))
            return Unit(datatype, list(range(0, 2 * n, 2)), 2 * n - 1, name)
        if name == "subarray":
            datatype = self._keep(basic.Create_subarray([n, 2], [n, 1], [0, 1]))
            return Unit(datatype, list(range(1, 2 * n, 2)), 2 * n, name)
        offsets = random.sample(range(n + 2), n)
        inner = self._keep(basic.Create_indexed_block(1, offsets))
        datatype = self._keep(inner.Create_resized(0, (n + 2) * self.dtype.itemsize))
        return Unit(datatype, offsets, n + 2, name)

    def any_unit(self, random):
        return self.derived(random) if random.random() < 0.3 else self.basic

    def _array(self, random, length, may_be_view):
        """The region's length, how to select `length` elements of it, and a description."""
        guard = GUARD + random.randrange(2)
        inner = slice(guard, -guard)
        if not may_be_view or length == 0 or random.random() < 0.65:
            return length + 2 * guard, lambda region: region[inner], "dense"
        rows = self.granule if length % self.granule == 0 else 1
        columns = length // rows
        name, shape, select = random.choice(
            [
                ("every other", [2 * length], lambda grid: grid[::2]),
                ("backwards", [length], lambda grid: grid[::-1]),
                ("rows", [rows, columns + 3], lambda grid: grid[:, 1:-2]),
                ("Fortran", [columns, rows + 1], lambda grid: grid.T[1:]),
            ]
        )
        size = int(np.prod(shape)) + 2 * guard
        return size, lambda region: select(region[inner].reshape(shape)), name

    def _message(self, random, length, forms, unit, blocks, may_be_view=True, start=0):
        form = random.choice(forms)
        size, select, name = self._array(random, length, may_be_view and unit is self.basic)
        if unit is self.basic and form and form[-1] is unit.datatype and random.random() < 0.2:
            form = (*form[:-1], self.dtype.char)
        shown = [unit.name if item is unit.datatype else item for item in form]
        text = f"{name} {shown}"
        places = [unit.places(start + first * unit.extent, units) for first, units in blocks]
        return Message(size, select, lambda a, _: [a, *form] if form else a, text, start, places)

    def equal(self, random, count, blocks=1, unit=None):
        """`blocks` of `count` elements each, end to end."""
        unit = unit or self.any_unit(random)
        units, datatype = count // len(unit.offsets), unit.datatype
        length = blocks * units * unit.extent
        spans = [(block * units, units) for block in range(blocks)]
        if blocks == 0:  # given a receive count of 0, Open MPI 5.0.11 sends nothing
            return self._message(random, 0, [(units, datatype)], unit, spans)
        if random.random() < 0.2:
            skipped = random.randrange(1, 3)
            forms = [(units, skipped, datatype), ((units, skipped), datatype)]
            start = skipped * unit.extent
            return self._message(random, length + start, forms, unit, spans, False, start)
        forms = [(datatype,), (units, datatype)]
        if unit is self.basic:
            forms += [(), (), (units,)]
        return self._message(random, length, forms, unit, spans)

    def _places(self, random, lengths):
        """Starts in any order, with gaps; and the length of it all."""
        starts, end = [0] * len(lengths), 0
        for block in random.sample(range(len(lengths)), len(lengths)):
            starts[block] = end + random.randrange(3)
            end = starts[block] + lengths[block]
        return starts, end

    def varying(self, random, counts, unit=None):
        unit = unit or self.any_unit(random)
        units, datatype = [count // len(unit.offsets) for count in counts], unit.datatype
        if random.random() < 0.5:
            starts, end = self._places(random, units)
            forms = [(units, starts, datatype), ((units, starts), datatype)]
            forms += [(np.array(units, "i"), np.array(starts, "i"), datatype)]
            if unit is self.basic:
                forms += [((units, starts),)]
            spans = zip(starts, units, strict=True)
            return self._message(random, end * unit.extent, forms, unit, spans, may_be_view=False)
        forms = [(units, datatype), (units, None, datatype), ((units, None), datatype)]
        if unit is self.basic:
            forms += [(units,)]
        if len(set(units)) == 1:
            forms += [(datatype,), (units[0], datatype), (units[0], units[0], datatype)]
        spans = zip(accumulate(units, initial=0), units, strict=False)
        return self._message(random, sum(units) * unit.extent, forms, unit, spans)

    def typed(self, random, counts):
        """For the w forms: a type for each block, and displacements in bytes."""
        kinds = [self.any_unit(random) for _ in counts]
        units = [count // len(unit.offsets) for count, unit in zip(counts, kinds, strict=True)]
        lengths = [n * unit.extent for n, unit in zip(units, kinds, strict=True)]
        starts, end = self._places(random, lengths)
        blocks = list(map(Unit.places, kinds, starts, units))
        starts = [start * self.dtype.itemsize for start in starts]
        types = [unit.datatype for unit in kinds]
        size, select, _ = self._array(random, end, may_be_view=False)
        form = random.choice(["four", "three", "two"])
        if form == "two":
            types = [
                self._keep(datatype.Create_hindexed([n], [start]))
                for datatype, n, start in zip(types, units, starts, strict=True)
            ]
        rest = {"four": (units, starts), "three": ((units, starts),), "two": ()}[form]
        text = f"{form} items {units} {starts} {[unit.name for unit in kinds]}"
        return Message(size, select, lambda array, _: [array, *rest, types], text, blocks=blocks)

    def absolute(self, random, counts):
        """The same from `MPI.BOTTOM`, for the one call whose displacements can hold an address."""
        starts, end = self._places(random, counts)
        size, select, _ = self._array(random, end, may_be_view=False)

        def spec(_, address):
            places = [address + start * self.dtype.itemsize for start in starts]
            return [MPI.BOTTOM, counts, places, [self.basic.datatype] * len(counts)]

        blocks = list(map(self.basic.places, starts, counts))
        return Message(size, select, spec, f"BOTTOM {counts} {starts}", blocks=blocks)
