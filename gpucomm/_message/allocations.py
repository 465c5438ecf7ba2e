"""Finds the allocations under a datatype whose blocks may lie anywhere."""

import numpy as np

from gpucomm._arrays.api import Description, describe_address
from gpucomm._base.errors import BufferValueError, UnsupportedError
from gpucomm._kernels.layout import Layout

_ADDRESS_LIMIT = 2**63 - 1


def device_allocations(layout: Layout, address: int) -> list[Description]:
    """One description for each allocation that the layout touches. All are device memory."""
    if not 0 < address + layout.low < address + layout.high <= _ADDRESS_LIMIT:
        raise BufferValueError("the datatype reaches outside the address space")
    search = _Search()
    search.visit(layout, address)
    return [memory for _, _, memory in search.found]


class _Search:
    def __init__(self) -> None:
        self.found: list[tuple[int, int, Description]] = []

    def visit(self, layout: Layout, address: int) -> None:
        if address + layout.high <= self._end_of_allocation(address + layout.low):
            return
        if layout.dims:
            (count, stride), *inner_dims = layout.dims
            inner = Layout(inner_dims, layout.blocks)
            for index in range(count):
                self.visit(inner, address + index * stride)
            return
        starts, lengths = layout.blocks.T
        starts, ends = starts + address, starts + lengths + address
        while len(starts):
            # Neighbouring allocations can look like one run, so what sticks out is kept.
            end = self._end_of_allocation(int(starts.min()))
            starts, ends = np.maximum(starts[ends > end], end), ends[ends > end]

    def _end_of_allocation(self, address: int) -> int:
        for base, end, _ in self.found:
            if base <= address < end:
                return end
        memory = describe_address(address)
        if not memory.on_device or memory.allocation is None:
            raise UnsupportedError(
                f"the datatype has blocks in device memory, but {address:#x} is host memory or "
                "past an allocation: send host and device blocks as separate messages"
            )
        base, size = memory.allocation
        end = base + size if size else _ADDRESS_LIMIT  # the driver may not know the range
        self.found.append((base, end, memory))
        return end
