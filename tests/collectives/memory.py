"""Regions of every kind of memory, cut from a few allocations since each one costs milliseconds."""

import ctypes

import numpy as np

from tests.support import cuda
from tests.support.exporters import export

ON_HOST = ("host", "pinned")
ON_DEVICE = ("device", "device", "device", "pool", "vmm", "managed")
SLAB = 16 << 20


def _host_bytes(address, size):
    return np.frombuffer((ctypes.c_uint8 * size).from_address(address), np.uint8)


class Memory:
    def __init__(self):
        self._slabs, self._used = {}, {}
        self.own_stream, self.view_stream = cuda.Stream(), cuda.Stream()

    def take(self, kind, size):
        if kind not in self._slabs:
            slab = np.empty(SLAB, np.uint8) if kind == "host" else cuda.Allocation(SLAB, kind)
            self._slabs[kind] = slab, slab.ctypes.data if kind == "host" else slab.address
        start = self._used.get(kind, 0)
        self._used[kind] = start + -(-size // 16) * 16
        assert self._used[kind] <= SLAB
        return self._slabs[kind][1] + start

    def start_over(self):
        """Once nothing uses the regions any more."""
        self._used.clear()

    def free(self):
        for kind, (slab, _) in self._slabs.items():
            if kind != "host":
                slab.free()


class Region:
    """Real memory, with a `model` on the host that says what it should hold."""

    def __init__(self, memory, kind, length, dtype):
        self.kind, self.model = kind, np.zeros(length, dtype)
        self.address = memory.take(kind, self.model.nbytes)
        self._staging = None if kind in ON_HOST else memory.take("pinned", self.model.nbytes)

    def upload(self, content, stream):
        """To a device it is only queued, so a call that ignores the stream finds old data."""
        size = self.model.nbytes
        _host_bytes(self._staging or self.address, size)[:] = content.view(np.uint8)
        if self._staging:
            cuda.call("cuMemcpyAsync", self.address, self._staging, size, stream.handle)

    def like(self, view, framework, stream):
        """The same view of the real memory as `view` is of the model."""
        offset = view.ctypes.data - self.model.ctypes.data if view.size else 0
        if self.kind in ON_HOST:
            content = _host_bytes(self.address, self.model.nbytes)
            return np.ndarray(view.shape, view.dtype, content, offset, view.strides)
        place = (self.address + offset, view.shape, view.dtype)
        return export(framework, *place, strides=view.strides, stream=stream.handle)

    def read(self):
        read = _host_bytes if self.kind in ON_HOST else cuda.read
        return read(self.address, self.model.nbytes).view(self.model.dtype)
