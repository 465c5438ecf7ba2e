"""The snapshot that ``copy=True`` shares: the arrays' elements and nothing else."""

from collections.abc import Iterator

from gpucomm._arrays.api import Description, DeviceArray
from gpucomm._kernels.layout import Layout
from gpucomm._sharing.source import context_number, copy_into_zeros, describe_device_array

# Smaller allocations share a block of this size, and an export exposes the whole block.
_BLOCK = 2 << 20
_ALIGNMENT = 512


def isolated_copies(arrays: list[Description]) -> list[Description]:
    """One allocation for each context. Arrays that overlap still do."""
    by_context: dict[int, list[Description]] = {}
    for array in arrays:
        if array.nbytes:
            by_context.setdefault(context_number(array), []).append(array)
    copies = {
        id(array): copy for group in by_context.values() for array, copy in _copy_together(group)
    }
    return [copies.get(id(array), array) for array in arrays]


def _copy_together(arrays: list[Description]) -> Iterator[tuple[Description, Description]]:
    """An array is packed in C order if it has gaps and overlaps no other; else it keeps its
    strides."""
    copies = []
    places: list[tuple[Description, int, bool]] = []  # its offset, and whether it is packed
    size = 0
    for group in _overlapping(arrays):
        size += -size % _ALIGNMENT
        distinct = {(a.address, a.shape, a.strides, a.element.itemsize): a for a in group}.values()
        if len(distinct) == 1 and _has_gaps(group[0]):
            copies.append((group[0], _elements(group[0]), size, False))
            places += [(array, size, True) for array in group]
            size += group[0].nbytes
            continue
        start = group[0].address + group[0].low
        shift = size - start + (start % _ALIGNMENT if len(distinct) > 1 else 0)
        for array in distinct:
            if _has_gaps(array):
                copies.append((array, _elements(array, once=True), array.address + shift, True))
            else:
                extent = Layout((), [(array.low, array.high - array.low)])
                copies.append((array, extent, array.address + array.low + shift, False))
        places += [(array, array.address + shift, False) for array in group]
        size = max(array.address + array.high for array in group) + shift
    memory = copy_into_zeros(copies, size + -size % _BLOCK)
    for array, offset, is_packed in places:
        copy = DeviceArray._wrap(
            memory.address + offset,
            array.shape,
            None if is_packed else array.strides,
            array.element,
            memory.device,
            array.readonly,
            memory,
        )
        yield array, describe_device_array(copy)


def _overlapping(arrays: list[Description]) -> list[list[Description]]:
    groups: list[list[Description]] = []
    end = 0
    for array in sorted(arrays, key=lambda array: array.address + array.low):
        if array.address + array.low >= end:
            groups.append([])
        groups[-1].append(array)
        end = max(end, array.address + array.high)
    return groups


def _elements(array: Description, *, once: bool = False) -> Layout:
    """With `once`, an element that is broadcast is not repeated."""
    dims = zip(array.shape, array.strides, strict=True)
    return Layout([dim for dim in dims if dim[1] or not once], [(0, array.element.itemsize)])


def _has_gaps(array: Description) -> bool:
    covered = array.element.itemsize
    for step, length in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if length > 1 and step > covered:
            return True
        covered += step * (length - 1)
    return False
