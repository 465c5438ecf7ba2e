"""Takes derived datatypes apart."""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from mpi4py import MPI

from gpucomm._base.errors import UnsupportedError

T = TypeVar("T")
# Works out something about one type. It yields a part, and is sent the same about that part.
Step = Generator[MPI.Datatype, T, T]

MAX_DEPTH = 1000
_PAGE = 4096
_LARGEST_UNIFORM_ELEMENT = 32


@contextmanager
def decoded(datatype: MPI.Datatype) -> Iterator[tuple[list[MPI.Datatype], str, dict[str, Any]]]:
    """The types that a derived one is made of, its combiner and its arguments."""
    base, combiner, arguments = datatype.decode()
    parts = arguments["datatypes"] if combiner == "STRUCT" else [base]
    try:
        yield parts, combiner, arguments
    finally:
        for part in parts:
            if not part.is_predefined:
                part.Free()


def walk(step: Callable[[MPI.Datatype], Step[T]], datatype: MPI.Datatype) -> T:
    """Recursion that does not count against Python's limit."""
    stack = [step(datatype)]
    result: Any = None
    try:
        while stack:
            try:
                part = stack[-1].send(result)
            except StopIteration as finished:
                stack.pop()
                result = finished.value
                continue
            if len(stack) > MAX_DEPTH:
                raise UnsupportedError(
                    f"the datatype is nested more than {MAX_DEPTH} deep: list its blocks in one "
                    "struct or indexed type"
                )
            stack.append(step(part))
            result = None
    finally:
        while stack:
            stack.pop().close()  # which frees the parts
    answer: T = result
    return answer


def _element_sizes(datatype: MPI.Datatype) -> Step[set[int | None]]:
    """None stands for a pair type with a gap, such as DOUBLE_INT."""
    if datatype.size == 0:
        return set()
    if datatype.is_predefined:
        return {datatype.size if datatype.size == datatype.extent else None}
    with decoded(datatype) as (parts, combiner, arguments):
        lengths = arguments["blocklengths"] if combiner == "STRUCT" else [1]
        sizes: set[int | None] = set()
        for part, length in zip(parts, lengths, strict=True):
            if length:
                sizes |= yield part
        return sizes


def is_uniform(datatype: MPI.Datatype) -> bool:
    """Whether all basic elements have one size, which is 32 or a factor of it."""
    sizes = walk(_element_sizes, datatype)
    return len(sizes) <= 1 and all(size and _LARGEST_UNIFORM_ELEMENT % size == 0 for size in sizes)


def anchors(datatype: MPI.Datatype) -> list[int]:
    """Offsets of data bytes, enough to find every allocation that one item touches.

    Each listed block counts, since it can lie anywhere. Of a regular run, the two ends do.
    """
    return walk(_anchors, datatype)


def _anchors(datatype: MPI.Datatype) -> Step[list[int]]:
    if datatype.size == 0:
        return []
    if datatype.is_predefined:
        return [0]
    with decoded(datatype) as (parts, combiner, arguments):
        if combiner in ("SUBARRAY", "DARRAY"):
            return [datatype.true_lb, datatype.true_ub - 1]
        points: list[int] = []
        offsets: set[int] = set()
        extent = parts[0].extent
        if combiner != "STRUCT":
            points = yield parts[0]
        for index, (start, length) in enumerate(_blocks(combiner, arguments, extent)):
            if length:
                if combiner == "STRUCT":
                    extent, points = parts[index].extent, (yield parts[index])
                ends = (start, start + (length - 1) * extent)
                offsets.update(end + point for end in ends for point in points)
    return _thinned(offsets)


def _blocks(combiner: str, arguments: dict[str, Any], extent: int) -> Iterable[tuple[int, int]]:
    """Each block's offset in bytes and number of items."""
    unit = extent if combiner in ("VECTOR", "INDEXED", "INDEXED_BLOCK") else 1
    if "stride" in arguments:
        last = (arguments["count"] - 1) * arguments["stride"] * unit
        return [(0, arguments["blocklength"]), (last, arguments["blocklength"])]
    if "displacements" in arguments:
        starts = [displacement * unit for displacement in arguments["displacements"]]
        lengths = arguments.get("blocklengths") or [arguments["blocklength"]] * len(starts)
        return zip(starts, lengths, strict=True)
    return [(0, arguments.get("count", 1))]


def _thinned(offsets: set[int]) -> list[int]:
    """A page's worth of offsets spans two pages at most, and its ends touch both."""
    ascending = sorted(offsets)
    highest = {offset // _PAGE: offset for offset in ascending}
    lowest = {offset // _PAGE: offset for offset in reversed(ascending)}
    return sorted({*lowest.values(), *highest.values()})
