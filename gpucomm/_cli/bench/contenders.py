"""The ways of moving a message that the benchmarks compare.

Each moves rank 0's `source`: there and back if it involves MPI, otherwise on rank 0 alone. Every
buffer and view is made before the clock starts.
"""

from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter

import numpy as np

import gpucomm
from gpucomm._base.errors import TransferError
from gpucomm._cli import machine
from gpucomm._cli.bench import arrays, raw
from gpucomm._cli.bench.host_work import ping_pong
from gpucomm._cli.job import RankGroup
from gpucomm._cli.output import size_text

_SHIFTS = 4096
_COMPARED_AT_ONCE = 1 << 20


class Buffers:
    """One rank's memory, allocated once for the largest size."""

    def __init__(self, pair: RankGroup, kind: str, largest: int) -> None:
        self.pair = pair
        self.peer = 1 - pair.plain.rank
        self._target = arrays.allocate(kind, largest, pair.device)
        # Rank 1 sends back what it received.
        self._source = arrays.allocate(kind, largest, pair.device) if pair.leads else self._target
        self.source_address = arrays.address(self._source)
        self.target_address = arrays.address(self._target)
        gpucomm.cuda.set_device(pair.device)
        self._pinned = np.asarray(raw.pinned(largest))
        self.pinned_address = self._pinned.ctypes.data
        words = np.arange(1, (largest + _SHIFTS) // 8 + 2, dtype=np.uint64)
        words *= np.uint64(0x9E3779B97F4A7C15)  # odd, so no two words are the same
        self._pattern = words.view(np.uint8)
        self._shift = 0
        self.resize(largest)

    def resize(self, size: int) -> None:
        self.size = size
        self.source, self.target = self._source[:size], self._target[:size]
        self.pinned = self._pinned[:size]
        mpi = machine.load_mpi()
        self.pinned_message = [memoryview(self.pinned.data), mpi.BYTE]
        self.device_messages = [
            [mpi.buffer.fromaddress(address, size), mpi.BYTE]
            for address in (self.source_address, self.target_address)
        ]

    def check(self, contender: "Contender") -> None:
        """Run the contender on fresh data, which nothing left over in a pool can match."""
        self._shift = (self._shift + 1) % _SHIFTS
        expected = self._pattern[self._shift : self._shift + self.size]
        self.pinned[:] = expected if self.pair.leads and contender.from_host else 0
        raw.clear(self.target_address, self.size)
        if self.pair.leads:
            raw.upload(self.source_address, expected.ctypes.data, self.size)
        contender.run(self, 1)
        if contender.uses_mpi or self.pair.leads:
            if not contender.to_host:
                raw.download(self.pinned_address, self.target_address, self.size)
            for start in range(0, self.size, _COMPARED_AT_ONCE):
                part = slice(start, start + _COMPARED_AT_ONCE)
                if not np.array_equal(self.pinned[part], expected[part]):
                    raise TransferError(
                        f"wrong bytes on rank {self.pair.plain.rank} from {contender.name} "
                        f"at {size_text(self.size)}"
                    )
        self.pair.plain.Barrier()


@dataclass(frozen=True)
class Contender:
    name: str
    meaning: str
    loop: Callable[[Buffers, int], None]
    uses_mpi: bool
    from_host: bool = False
    to_host: bool = False

    def run(self, buffers: Buffers, repeats: int) -> float:
        """Seconds for one way. Only rank 0's figure means anything."""
        buffers.pair.plain.Barrier()
        start = perf_counter()
        if self.uses_mpi or buffers.pair.leads:
            self.loop(buffers, repeats)
        return (perf_counter() - start) / repeats / (2 if self.uses_mpi else 1)


def _gpucomm(buffers: Buffers, repeats: int) -> None:
    ping_pong(buffers.pair.comm, repeats, buffers.source, buffers.target)


def _mpi(buffers: Buffers, repeats: int) -> None:
    ping_pong(buffers.pair.plain, repeats, buffers.pinned_message, buffers.pinned_message)


def _staging(buffers: Buffers, repeats: int) -> None:
    send, receive, peer = buffers.pair.plain.Send, buffers.pair.plain.Recv, buffers.peer
    download, upload = raw.download, raw.upload
    source, target, size = buffers.source_address, buffers.target_address, buffers.size
    pinned, message = buffers.pinned_address, buffers.pinned_message
    for sending in (buffers.pair.leads, not buffers.pair.leads) * repeats:
        if sending:
            download(pinned, source, size)  # in the array's stream, so one wait does for both
            send(message, peer)
        else:
            receive(message, peer)
            upload(target, pinned, size)


def _mpi_device(buffers: Buffers, repeats: int) -> None:
    send, receive, peer = buffers.pair.plain.Send, buffers.pair.plain.Recv, buffers.peer
    synchronize, (source, target) = raw.synchronize, buffers.device_messages
    for sending in (buffers.pair.leads, not buffers.pair.leads) * repeats:
        if sending:
            synchronize()  # MPI knows no streams
            send(source, peer)
        else:
            receive(target, peer)


def _repeat(copy: Callable[[int, int, int], None], to: int, of: int, size: int, count: int) -> None:
    for _ in range(count):
        copy(to, of, size)


def _copy(buffers: Buffers, repeats: int) -> None:
    _repeat(raw.copy, buffers.target_address, buffers.source_address, buffers.size, repeats)


def _download(buffers: Buffers, repeats: int) -> None:
    _repeat(raw.download, buffers.pinned_address, buffers.source_address, buffers.size, repeats)


def _upload(buffers: Buffers, repeats: int) -> None:
    _repeat(raw.upload, buffers.target_address, buffers.pinned_address, buffers.size, repeats)


GPUCOMM = Contender("gpucomm", "Send and Recv of the array", _gpucomm, uses_mpi=True)
STAGING = Contender(
    "staging",
    "by hand: copy down to pinned memory, mpi4py's Send and Recv, copy up",
    _staging,
    uses_mpi=True,
)
MPI_DEVICE = Contender(
    "MPI device", "a sync, and mpi4py's Send and Recv of device memory", _mpi_device, uses_mpi=True
)
COPY = Contender("copy", "one copy within a GPU and a sync, with no message", _copy, uses_mpi=False)
DOWNLOAD = Contender(
    "download", "one copy to pinned memory and a sync", _download, uses_mpi=False, to_host=True
)
HOST_MPI = Contender(
    "MPI",
    "mpi4py's Send and Recv of pinned memory",
    _mpi,
    uses_mpi=True,
    from_host=True,
    to_host=True,
)
UPLOAD = Contender(
    "upload", "one copy from pinned memory and a sync", _upload, uses_mpi=False, from_host=True
)
