"""The snapshot that ``copy=True`` shares: the array's elements and nothing else."""

import math

import numpy as np
from numpy.typing import NDArray

from gpucomm._memory import allocation
from gpucomm._memory.description import Description
from gpucomm._memory.device_array import DeviceArray
from gpucomm._sharing.source import describe_device_array, gather

# Smaller allocations share a block of this size, and an export exposes the whole block.
_BLOCK = 2 << 20
# Starting one device copy takes about as long as bringing this many bytes to the host.
_BYTES_PER_COPY = 32 << 10


def isolated_copy(array: Description) -> Description:
    """An array with no gaps keeps its strides; any other is packed in C order."""
    if array.nbytes == 0:
        return array
    assert array.device is not None
    keeps_strides = not _has_gaps(array)
    size = array.high - array.low if keeps_strides else array.nbytes
    capacity = -(-size // _BLOCK) * _BLOCK
    memory = allocation.Allocation(capacity, array.device)
    if keeps_strides:
        gather(array, np.array([array.low], np.int64), size, memory.address, capacity)
    else:
        _pack(array, memory.address, capacity)
    copy = DeviceArray._wrap(
        memory.address - array.low if keeps_strides else memory.address,
        array.shape,
        array.strides if keeps_strides else None,
        array.element,
        memory.device,
        array.readonly,
        memory,
    )
    return describe_device_array(copy)


def _has_gaps(array: Description) -> bool:
    covered = array.element.itemsize
    for step, length in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if length > 1 and step > covered:
            return True
        covered += step * (length - 1)
    return False


def _pack(array: Description, target: int, capacity: int) -> None:
    shape, strides, run = list(array.shape), list(array.strides), array.element.itemsize
    while shape[-1] == 1 or strides[-1] == run:
        run *= shape.pop()
        strides.pop()
    span = array.high - array.low
    if math.prod(shape) <= max(span // _BYTES_PER_COPY, 16):
        gather(array, _offsets(shape, strides), run, target, capacity)
        return
    gather(array, np.empty(0, np.int64), 0, target, capacity)
    scattered = np.empty(span, np.uint8)
    allocation.download(scattered.ctypes.data, array.address + array.low, span)
    packed = np.ndarray(shape, f"V{run}", scattered.data, -array.low, strides).copy()
    allocation.upload(target, packed.ctypes.data, packed.nbytes)


def _offsets(shape: list[int], strides: list[int]) -> NDArray[np.int64]:
    offsets = np.zeros(1, np.int64)
    for length, step in zip(shape, strides, strict=True):
        offsets = np.add.outer(offsets, np.arange(length, dtype=np.int64) * step).ravel()
    return offsets
