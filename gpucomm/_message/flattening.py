"""Turns an MPI datatype into a layout. What is regular in the type stays in constant space."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from gpucomm._base.errors import UnsupportedError
from gpucomm._kernels.layout import Layout
from gpucomm._message.decoding import Step, decoded, walk

_MOST_RUNS = 1 << 27  # a table of 2 GiB
_EMPTY = Layout((), ())

Numbers = NDArray[np.int64]


def layout_of(datatype: MPI.Datatype) -> Layout:
    """The bytes of one item, in the order in which they travel."""
    return walk(_layout, datatype)


def _layout(datatype: MPI.Datatype) -> Step[Layout]:
    if datatype.size == 0:
        return _EMPTY
    if datatype.is_predefined:
        return _predefined(datatype)
    with decoded(datatype) as (parts, combiner, arguments):
        if combiner == "STRUCT":
            members = zip(parts, arguments["blocklengths"], arguments["displacements"], strict=True)
            placed = []
            for part, length, offset in members:
                if length:
                    placed.append(((yield part).repeated(length, part.extent), offset))
            return _joined(placed)
        return _combined((yield parts[0]), parts[0].extent, combiner, arguments)


def runs_of(layout: Layout) -> Numbers:
    """A row of (offset, length) for every run."""
    runs = layout.blocks
    for count, stride in reversed(layout.dims):
        _check_run_count(count * len(runs))
        runs = _placed(runs, np.arange(count, dtype=np.int64) * stride)
    return runs


def _predefined(datatype: MPI.Datatype) -> Layout:
    size, span = datatype.size, datatype.true_extent
    if size == span:
        return Layout((), [(0, size)])
    # A pair type: a value, a gap and an int.
    index = MPI.INT.size
    return Layout((), [(0, size - index), (span - index, index)])


def _combined(item: Layout, extent: int, combiner: str, arguments: dict[str, Any]) -> Layout:
    unit = 1 if combiner.startswith("H") else extent
    if combiner in ("DUP", "RESIZED"):
        return item
    if combiner == "CONTIGUOUS":
        return item.repeated(arguments["count"], extent)
    if combiner in ("VECTOR", "HVECTOR"):
        block = item.repeated(arguments["blocklength"], extent)
        return block.repeated(arguments["count"], arguments["stride"] * unit)
    if combiner in ("INDEXED", "HINDEXED", "INDEXED_BLOCK", "HINDEXED_BLOCK"):
        starts = np.array(arguments["displacements"], np.int64) * unit
        lengths = arguments.get("blocklengths", arguments.get("blocklength"))
        return _indexed(item, extent, starts, np.full(len(starts), lengths, np.int64))
    if combiner == "SUBARRAY":
        return _subarray(item, extent, arguments)
    if combiner == "DARRAY":
        return _distributed(item, extent, arguments)
    raise UnsupportedError(f"a datatype made by {combiner} is not supported on device memory")


def _check_run_count(count: int) -> None:
    if count > _MOST_RUNS:
        raise UnsupportedError(
            f"the datatype has {count} irregular runs, and device memory allows {_MOST_RUNS}: "
            "send it in parts, or describe it with vectors or a subarray"
        )


def _placed(runs: Numbers, starts: Numbers) -> Numbers:
    """A copy of the runs at each start."""
    placed = np.tile(runs, (len(starts), 1, 1))
    placed[:, :, 0] += starts[:, None]
    return placed.reshape(-1, 2)


def _shifted(layout: Layout, offset: int) -> Layout:
    return Layout(layout.dims, layout.blocks + np.array([offset, 0])) if offset else layout


def _evenly_placed(item: Layout, starts: Numbers) -> Layout | None:
    steps = np.diff(starts)
    if (steps != steps[:1]).any():
        return None
    return _shifted(item, int(starts[0])).repeated(len(starts), int(steps[0]) if len(steps) else 0)


def _indexed(item: Layout, extent: int, starts: Numbers, lengths: Numbers) -> Layout:
    starts, lengths = starts[lengths > 0], lengths[lengths > 0]
    if (lengths == lengths[0]).all():
        regular = _evenly_placed(item.repeated(int(lengths[0]), extent), starts)
        if regular is not None:
            return regular
    if item.is_contiguous and item.size == extent:
        return Layout((), np.column_stack((starts + item.offset, lengths * extent)))
    runs, total = runs_of(item), int(lengths.sum())
    _check_run_count(total * len(runs))
    firsts = np.cumsum(lengths) - lengths
    places = np.repeat(starts - firsts * extent, lengths) + np.arange(total) * extent
    return Layout((), _placed(runs, places))


def _joined(members: Sequence[tuple[Layout, int]]) -> Layout:
    """The layouts one after another, each at its offset."""
    members = [(layout, offset) for layout, offset in members if layout.size]
    if not members:
        return _EMPTY
    first = members[0][0]
    dims, blocks = first.dims, first.blocks
    if all(other.dims == dims and np.array_equal(other.blocks, blocks) for other, _ in members):
        regular = _evenly_placed(first, np.array([offset for _, offset in members], np.int64))
        if regular is not None:
            return regular
    pieces, count = [], 0
    for layout, offset in members:
        pieces.append(runs_of(layout) + np.array([offset, 0]))
        count += len(pieces[-1])
        _check_run_count(count)
    return Layout((), np.concatenate(pieces))


def _axes_inside_out(arguments: dict[str, Any], rank: int) -> range:
    return range(rank) if arguments["order"] == MPI.ORDER_FORTRAN else range(rank - 1, -1, -1)


def _subarray(layout: Layout, stride: int, arguments: dict[str, Any]) -> Layout:
    offset = 0
    for axis in _axes_inside_out(arguments, len(arguments["sizes"])):
        layout = layout.repeated(arguments["subsizes"][axis], stride)
        offset += arguments["starts"][axis] * stride
        stride *= arguments["sizes"][axis]
    return _shifted(layout, offset)


def _distributed(layout: Layout, stride: int, arguments: dict[str, Any]) -> Layout:
    # The process grid is in C order, whatever the array's.
    coordinates = np.unravel_index(arguments["rank"], arguments["psizes"])
    for axis in _axes_inside_out(arguments, len(coordinates)):
        length, processes = arguments["gsizes"][axis], arguments["psizes"][axis]
        distribution, block = arguments["distribs"][axis], arguments["dargs"][axis]
        if distribution == MPI.DISTRIBUTE_NONE or block == MPI.DISTRIBUTE_DFLT_DARG:
            block = 1 if distribution == MPI.DISTRIBUTE_CYCLIC else -(-length // processes)
        # Every distribution deals blocks out in turn; the last may be short.
        first, period = int(coordinates[axis]) * block, processes * block
        whole = max((length - first - block) // period + 1, 0)
        last = first + whole * period
        layout = _joined(
            [
                (layout.repeated(block, stride).repeated(whole, period * stride), first * stride),
                (layout.repeated(max(length - last, 0), stride), last * stride),
            ]
        )
        stride *= length
    return layout
