"""Each collective four ways: gpucomm's, staged by hand, NCCL's, and the MPI's own on device memory.

Elements are float32, and a size is that of each rank's receive buffer. Every buffer and view is
made before the clock starts.
"""

from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np

import gpucomm
from gpucomm._base.errors import TransferError
from gpucomm._cli import machine
from gpucomm._cli.bench import arrays, driver_calls, raw
from gpucomm._cli.bench.nccl import Nccl
from gpucomm._cli.job import RankGroup
from gpucomm._cli.output import size_text

_ITEM = 4
# Values stay below about twice this, so a sum over a thousand ranks is exact in any order.
_PERIOD = 4093
# What is counted, by the start of the driver's symbols.
COSTS = {
    "GPU operations": ("cuLaunch", "cuMemcpy", "cuMemset"),
    "host copies": ("cuMemcpyDtoH", "cuMemcpyHtoD"),
    "allocations": ("cuMemAlloc", "cuMemHostRegister", "cuIpcOpenMem"),
    "driver calls": ("cu",),
}


class Memory:
    """One rank's buffers, allocated once for the largest size."""

    def __init__(self, group: RankGroup, kind: str, largest: int) -> None:
        count = max(largest // _ITEM, group.plain.size)
        self.source, self.target = (
            arrays.allocate_as(kind, (count,), "float32", group.device) for _ in range(2)
        )
        gpucomm.cuda.set_device(group.device)
        self.outgoing, self.incoming = (
            np.frombuffer(raw.pinned(count * _ITEM), np.float32) for _ in range(2)
        )
        self.pattern = np.resize(np.arange(_PERIOD, dtype=np.float32) * 1009 % _PERIOD, count)
        self.loads = 0


class Collective:
    """The loops of one operation at one size. They suit those that take two buffers."""

    is_in_blocks = False
    sends_one_block = False

    def __init__(self, group: RankGroup, memory: Memory, size: int) -> None:
        self.group, self.memory, self.name = group, memory, type(self).__name__
        self.rank, self.ranks = group.plain.rank, group.plain.size
        blocks = self.ranks if self.is_in_blocks else 1
        self.block = max(size // _ITEM // blocks, 1)
        self.count = self.block * blocks
        self.sent = self.block if self.sends_one_block else self.count
        self.source, self.target = memory.source[: self.sent], memory.target[: self.count]
        self.outgoing, self.incoming = memory.outgoing[: self.sent], memory.incoming[: self.count]
        self.source_address = arrays.address(self.source)
        self.target_address = arrays.address(self.target)
        self.mpi = machine.load_mpi()
        self.device_source = self.message(self.source_address, self.sent)
        self.device_target = self.message(self.target_address, self.count)
        self.pinned_address = self.incoming.ctypes.data
        self.pinned_message = self.message(self.pinned_address, self.count)
        self.staged_source = self.staging_area()
        self.loops: dict[str, Callable[[int], None]] = {
            "gpucomm": self.gpucomm,
            "staging": self.staging,
            "MPI device": self.mpi_device,
        }
        self.load()

    def message(self, address: int, count: int) -> list[Any]:
        return [self.mpi.buffer.fromaddress(address, count * _ITEM), self.mpi.FLOAT]

    def gpucomm(self, repeats: int) -> None:
        call, source, target = getattr(self.group.comm, self.name), self.source, self.target
        for _ in range(repeats):
            call(source, target)

    def mpi_device(self, repeats: int) -> None:
        call, synchronize = getattr(self.group.plain, self.name), raw.synchronize
        source, target = self.device_source, self.device_target
        for _ in range(repeats):
            synchronize()  # MPI knows no streams
            call(source, target)

    def nccl(self, library: Nccl, repeats: int) -> None:
        """It waits after each call, as a blocking call of MPI's does."""
        call = library.bind(self.name, self.source_address, self.target_address, self.block)
        for _ in range(repeats):
            call()
            raw.synchronize()

    def bus_bytes(self) -> float:
        """Over the time, the bus bandwidth as nccl-tests defines it."""
        return self.count * _ITEM * (self.ranks - 1) / self.ranks

    def cost(self) -> dict[str, int]:
        """The most that any rank asks of the driver in one warm call."""
        self.group.plain.Barrier()
        driver_calls.start()
        try:
            self.gpucomm(1)
        finally:
            calls, _ = driver_calls.stop()
        counts = {
            name: sum(count for symbol, count in calls.items() if symbol.startswith(prefixes))
            for name, prefixes in COSTS.items()
        }
        everyones = self.group.plain.allgather(counts)
        return {name: max(each[name] for each in everyones) for name in COSTS}

    def staging_area(self) -> tuple[int, Any]:
        """Where the source is copied down to, and the send buffer that MPI is then given."""
        return self.outgoing.ctypes.data, self.message(self.outgoing.ctypes.data, self.sent)

    def staging(self, repeats: int) -> None:
        call, download, upload = getattr(self.group.plain, self.name), raw.download, raw.upload
        source, target, pinned = self.source_address, self.target_address, self.pinned_address
        (area, outgoing), incoming = self.staged_source, self.pinned_message
        sent, received = self.sent * _ITEM, self.count * _ITEM
        for _ in range(repeats):
            download(area, source, sent)
            call(outgoing, incoming)
            upload(target, pinned, received)

    def run(self, contender: str, repeats: int) -> float:
        """Seconds for one operation, on the slowest rank."""
        loop = self.loops[contender]
        self.group.plain.Barrier()
        start = perf_counter()
        loop(repeats)
        took = np.array(perf_counter() - start)
        self.group.plain.Allreduce(self.mpi.IN_PLACE, took, self.mpi.MAX)
        return float(took) / repeats

    def values(self, rank: int, start: int, count: int) -> Any:
        """A part of that rank's source."""
        return self.memory.pattern[start : start + count] + (1 + rank + self.memory.loads % _PERIOD)

    def expected(self) -> Any:
        raise NotImplementedError

    def load(self) -> None:
        """Fresh data, which nothing left over in a pool can match."""
        self.memory.loads += 1
        self.outgoing[:] = self.values(self.rank, 0, self.sent)
        raw.upload(self.source_address, self.outgoing.ctypes.data, self.outgoing.nbytes)
        raw.clear(self.target_address, self.incoming.nbytes)
        self.outgoing[:] = self.incoming[:] = 0

    def check(self, contender: str) -> None:
        self.load()
        self.run(contender, 1)
        raw.download(self.pinned_address, self.target_address, self.incoming.nbytes)
        if not np.array_equal(self.incoming, self.expected()):
            raise TransferError(
                f"wrong values on rank {self.rank} from {contender}'s {self.name} "
                f"at {size_text(self.incoming.nbytes)}"
            )


class Allreduce(Collective):
    def bus_bytes(self) -> float:
        return 2 * super().bus_bytes()

    def staging_area(self) -> tuple[int, Any]:
        return self.pinned_address, self.mpi.IN_PLACE

    def expected(self) -> Any:
        return self.values(0, 0, self.count) * self.ranks + sum(range(self.ranks))


class Allgather(Collective):
    is_in_blocks = sends_one_block = True

    def staging_area(self) -> tuple[int, Any]:
        return self.pinned_address + self.rank * self.block * _ITEM, self.mpi.IN_PLACE

    def expected(self) -> Any:
        return np.concatenate([self.values(rank, 0, self.block) for rank in range(self.ranks)])


class Alltoall(Collective):
    is_in_blocks = True

    def expected(self) -> Any:
        mine = partial(self.values, start=self.rank * self.block, count=self.block)
        return np.concatenate([mine(rank) for rank in range(self.ranks)])


class Bcast(Collective):
    """The root moves on each time. One that stayed could run ahead of the other ranks."""

    def gpucomm(self, repeats: int) -> None:
        call, target, ranks = self.group.comm.Bcast, self.target, self.ranks
        for turn in range(repeats):
            call(target, turn % ranks)

    def nccl(self, library: Nccl, repeats: int) -> None:
        target, ranks = self.target_address, self.ranks
        calls = [library.bind(self.name, target, target, self.count, root) for root in range(ranks)]
        for turn in range(repeats):
            calls[turn % ranks]()
            raw.synchronize()

    def bus_bytes(self) -> float:
        return self.count * _ITEM

    def mpi_device(self, repeats: int) -> None:
        call, target, ranks = self.group.plain.Bcast, self.device_target, self.ranks
        for turn in range(repeats):
            raw.synchronize()
            call(target, turn % ranks)

    def staging(self, repeats: int) -> None:
        call, download, upload = self.group.plain.Bcast, raw.download, raw.upload
        target, pinned, message = self.target_address, self.pinned_address, self.pinned_message
        size, rank, ranks = self.count * _ITEM, self.rank, self.ranks
        for turn in range(repeats):
            if turn % ranks == rank:
                download(pinned, target, size)
                call(message, rank)
            else:
                call(message, turn % ranks)
                upload(target, pinned, size)

    def load(self) -> None:
        super().load()
        if self.rank == 0:
            raw.copy(self.target_address, self.source_address, self.count * _ITEM)

    def expected(self) -> Any:
        return self.values(0, 0, self.count)


OPERATIONS = {kind.__name__: kind for kind in (Allreduce, Bcast, Allgather, Alltoall)}
