"""The snapshot that ``copy=True`` shares: the array's elements and nothing else."""

from gpucomm._arrays.api import Description, DeviceArray
from gpucomm._kernels.layout import Layout
from gpucomm._sharing.source import describe_device_array, packed_copy

# Smaller allocations share a block of this size, and an export exposes the whole block.
_BLOCK = 2 << 20


def isolated_copy(array: Description) -> Description:
    """An array with no gaps keeps its strides; any other is packed in C order."""
    if array.nbytes == 0:
        return array
    keeps_strides = not _has_gaps(array)
    if keeps_strides:
        layout = Layout((), [(array.low, array.high - array.low)])
    else:
        dims = list(zip(array.shape, array.strides, strict=True))
        layout = Layout(dims, [(0, array.element.itemsize)])
    memory = packed_copy(array, layout, -(-layout.size // _BLOCK) * _BLOCK)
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
