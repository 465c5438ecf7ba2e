"""Work that is only queued, and shows afterwards whether it was ordered rightly."""

import contextlib

import numpy as np

from tests.support import cuda
from tests.support.exporters import export
from tests.support.messages import BLANK_BYTE, KIB, MIB, held, unintercepted

SIZES = (8, 16 * KIB, MIB)
STALE = 0xEE
NO_DELAY = {"GPUCOMM_EMULATOR_DELAY_US": "0"}


class Queue:
    """A stream and its communicator. Leaving it checks every expectation."""

    def __init__(self, parent, stream=None):
        self.stream = stream or cuda.Stream()
        self.comm = parent.Dup_on_stream(self.stream.handle)
        self.rank, self.size = self.comm.rank, self.comm.size
        self.left, self.right = (self.rank - 1) % self.size, (self.rank + 1) % self.size
        self._allocations, self._expected = [], []
        self._record, self._recorded = cuda.Allocation(48 * MIB), 0

    def array(self, size, kind="device", step=1):
        """Allocating waits for the device, so do this before the stream is held."""
        allocation = cuda.Allocation(size * step, kind)
        allocation.write(np.full(size * step, BLANK_BYTE, np.uint8))
        self._allocations.append(allocation)
        array = export("cai", allocation.address, size, "u1", strides=(step,))
        array.start, array.span, array.step = allocation.address, size * step, step
        return array

    def fill(self, array, byte):
        self.stream.fill(array.start, byte, array.span)

    def expect(self, array, *blocks):
        """At this place in the stream it is equal blocks of those bytes. It is then overwritten."""
        with cuda.pushed(self.stream.context):
            cuda.call(
                "cuMemcpyDtoDAsync_v2",
                self._record.address + self._recorded,
                array.start,
                array.span,
                self.stream.handle,
            )
        self._expected.append((self._recorded, array.span, array.step, blocks))
        self._recorded += array.span
        self.fill(array, STALE)

    def check(self):
        self.stream.synchronize()
        for number, (offset, span, step, blocks) in enumerate(self._expected):
            found = self._record.read(offset, span)[::step].reshape(len(blocks), -1)
            assert [set(np.unique(block).tolist()) for block in found] == [
                {byte} for byte in blocks
            ], f"expectation {number}"
        self._expected, self._recorded = [], 0

    @contextlib.contextmanager
    def ahead(self):
        """No rank's stream runs until every rank's host is through."""
        plain = unintercepted(self.comm)
        self.stream.synchronize()
        plain.Barrier()
        with held(self.stream):
            yield
            plain.Barrier()
        self.check()

    def __enter__(self):
        return self

    def __exit__(self, error, *_):
        if error is None:
            self.check()
            self.comm.Barrier()
            self.comm.Free()
            for allocation in (self._record, *self._allocations):
                allocation.free()
