"""Strided views and bundles: the order in which they travel, and MPI datatypes for the host."""

from collections.abc import Sequence

import numpy as np
from mpi4py import MPI

from gpucomm._base.errors import BufferValueError
from gpucomm._kernels.layout import Layout
from gpucomm._message.flattening import runs_of
from gpucomm._mpi.owned import Owned

_MOST_RUNS_COMPARED = 1 << 22
_MOST_RUNS_BUNDLED = 1 << 20
_LARGEST_COUNT = 1 << 30  # an MPI before version 4 counts in ints

Shape = tuple[int, ...]


class OwnedDatatype(Owned, MPI.Datatype):
    __slots__ = ()


def view_layout(
    shape: Sequence[int], strides: Sequence[int], itemsize: int, is_fortran: bool
) -> Layout:
    dims = [(length, stride) for length, stride in zip(shape, strides, strict=True) if length > 1]
    return Layout(dims[::-1] if is_fortran else dims, [(0, itemsize)])


def bundle_layout(offsets: Sequence[int], parts: Sequence[int | Layout]) -> Layout:
    """Each part is a contiguous array's size, or a view's layout."""
    count = sum(1 if isinstance(it, int) else it.size // int(it.blocks[0, 1]) for it in parts)
    if count > _MOST_RUNS_BUNDLED:
        raise BufferValueError(
            f"the bundle's arrays lie in {count} separate runs of bytes, and {_MOST_RUNS_BUNDLED} "
            "is the most: make the strided ones contiguous, or pass them by themselves"
        )
    runs = [
        [(offset, part)] if isinstance(part, int) else runs_of(part) + np.array([offset, 0])
        for offset, part in zip(offsets, parts, strict=True)
    ]
    return Layout((), np.concatenate(runs))


def would_scramble(first: tuple[Shape, bool], second: tuple[Shape, bool]) -> bool:
    """Whether two arrays, each a shape and whether it travels in Fortran order, have blocks of one
    shape whose elements travel in different orders."""
    (short, short_is_fortran), (long, long_is_fortran) = sorted(
        ((tuple(n for n in shape if n > 1), is_fortran) for shape, is_fortran in (first, second)),
        key=lambda array: len(array[0]),
    )
    orders_differ = len(short) > 1 and short_is_fortran != long_is_fortran
    if len(long) == len(short):
        return orders_differ and sum(a != b for a, b in zip(short, long, strict=True)) <= 1
    if long[:-1] == short:
        return orders_differ
    # In Fortran order the first axis moves fastest, so it cannot be the one that counts blocks.
    return long[1:] == short and (orders_differ or long_is_fortran)


def may_overlap(layout: Layout) -> bool:
    """Exact, but for huge views with interleaved axes, which count as True."""
    if len(layout.blocks) > 1:
        starts, lengths = layout.blocks[np.argsort(layout.blocks[:, 0])].T
        return bool((np.diff(starts) < lengths[:-1]).any())
    span = run = int(layout.blocks[0, 1])
    for count, stride in sorted(layout.dims, key=lambda dim: abs(dim[1])):
        if abs(stride) < span:
            break
        span += (count - 1) * abs(stride)
    else:
        return False
    if layout.size > layout.high - layout.low or layout.size // run > _MOST_RUNS_COMPARED:
        return True
    return bool((np.diff(np.sort(runs_of(layout)[:, 0])) < run).any())


def view_datatype(layout: Layout, size: int) -> OwnedDatatype:
    """A type for the first `size` bytes of a view or a bundle.

    It is made of bytes, so that a message of any length can end in it.
    """
    maker = _Maker()
    try:
        if len(layout.blocks) > 1:
            return OwnedDatatype(maker.runs(layout, size).Create_contiguous(1).Commit())
        item, item_size = MPI.BYTE, 1
        levels = []  # from the inside out: an item, its size, and the stride between items
        for count, stride in [(int(layout.blocks[0, 1]), 1), *reversed(layout.dims)]:
            levels.append((item, item_size, stride))
            item, item_size = maker.repeated(item, count, stride), item_size * count
        pieces, offset = [], 0
        for item, item_size, stride in reversed(levels):
            count, size = divmod(size, item_size)
            if count:
                pieces.append((maker.repeated(item, count, stride), offset))
                offset += count * stride
        return OwnedDatatype(maker.joined(pieces).Create_contiguous(1).Commit())
    finally:
        for datatype in maker.made:
            datatype.Free()


class _Maker:
    def __init__(self) -> None:
        self.made: list[MPI.Datatype] = []

    def _keep(self, datatype: MPI.Datatype) -> MPI.Datatype:
        self.made.append(datatype)
        return datatype

    def joined(self, pieces: Sequence[tuple[MPI.Datatype, int]]) -> MPI.Datatype:
        types, offsets = zip(*pieces, strict=True)
        if offsets == (0,):
            return pieces[0][0]
        return self._keep(MPI.Datatype.Create_struct([1] * len(pieces), offsets, types))

    def runs(self, layout: Layout, size: int) -> MPI.Datatype:
        offsets, lengths = [], []
        for offset, length in layout.blocks.tolist():
            for start in range(0, min(length, size), _LARGEST_COUNT):
                offsets.append(offset + start)
                lengths.append(min(length - start, size - start, _LARGEST_COUNT))
            size -= length
        return self._keep(MPI.BYTE.Create_hindexed(lengths, offsets))

    def repeated(self, item: MPI.Datatype, count: int, stride: int) -> MPI.Datatype:
        if count == 1:
            return item
        if stride == -1:  # which Open MPI takes to mean the item's extent
            group, length = self.joined([(item, 0), (item, -1)]), 2
        elif count > _LARGEST_COUNT:
            group, length = self.repeated(item, _LARGEST_COUNT, stride), _LARGEST_COUNT
        elif item == MPI.BYTE and stride == 1:
            return self._keep(item.Create_contiguous(count))
        else:
            return self._keep(item.Create_hvector(count, 1, stride))
        groups, rest = divmod(count, length)
        pieces = [(self.repeated(group, groups, length * stride), 0)]
        if rest:
            pieces.append((self.repeated(item, rest, stride), (count - rest) * stride))
        return self.joined(pieces)
