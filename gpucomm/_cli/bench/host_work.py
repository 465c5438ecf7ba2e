"""Host traffic, written once and run on both a wrapped and a plain communicator."""

import importlib
from collections.abc import Callable
from time import perf_counter
from typing import TYPE_CHECKING, Any

import numpy as np

import gpucomm
from gpucomm._base.errors import TransferError
from gpucomm._cli.job import RankGroup
from gpucomm._cli.machine import load_mpi
from gpucomm._cli.output import size_text

if TYPE_CHECKING:
    from mpi4py import MPI

Waitall = Callable[[list[Any]], object]


class Work:
    """Two ranks' buffers, and a loop over them."""

    operations = 1  # in one pass of the loop

    def __init__(self, group: RankGroup, size: int, dtype: str = "uint8") -> None:
        self.group, self.peer = group, 1 - group.plain.rank
        self.source = np.ones(max(size // np.dtype(dtype).itemsize, 1), dtype)
        self.target = np.ones_like(self.source)
        self._checks = 0

    def loop(self, comm: "MPI.Intracomm", repeats: int) -> None:
        raise NotImplementedError

    def expected(self) -> Any:
        return self.pattern(self.peer)

    def pattern(self, rank: int) -> Any:
        generator = np.random.default_rng([self._checks, rank])
        return generator.integers(1, 256, self.source.size, np.uint8).astype(self.source.dtype)

    def run(self, comm: "MPI.Intracomm", repeats: int) -> float:
        """Seconds for one operation."""
        self.group.plain.Barrier()
        start = perf_counter()
        self.loop(comm, repeats)
        return (perf_counter() - start) / repeats / self.operations

    def check(self, comm: "MPI.Intracomm") -> None:
        self._checks += 1
        self.source[:] = self.pattern(comm.rank)
        self.target[:] = 0
        self.run(comm, 1)
        if not np.array_equal(self.target, self.expected()):
            who = "mpi4py" if type(comm) is type(self.group.plain) else "gpucomm"
            size = size_text(self.source.nbytes)
            raise TransferError(f"wrong data on rank {comm.rank} from {who} at {size}")


class PingPong(Work):
    operations = 2

    def __init__(self, group: RankGroup, size: int, framework: str | None = None) -> None:
        super().__init__(group, size)
        convert = np.asarray if framework is None else importlib.import_module(framework).from_numpy
        self._arrays = convert(self.source), convert(self.target)

    def loop(self, comm: "MPI.Intracomm", repeats: int) -> None:
        ping_pong(comm, repeats, *self._arrays)


def ping_pong(comm: "MPI.Intracomm", repeats: int, outgoing: Any, incoming: Any) -> None:
    """Between ranks 0 and the last. Any others return at once."""
    send, receive, rank, last = comm.Send, comm.Recv, comm.rank, comm.size - 1
    if rank == 0:
        for _ in range(repeats):
            send(outgoing, last)
            receive(incoming, last)
    elif rank == last:
        for _ in range(repeats):
            receive(incoming, 0)
            send(outgoing, 0)


class Exchange(Work):
    """Both ranks receive and send at once."""

    def __init__(self, group: RankGroup, size: int, ours: Waitall, theirs: Waitall) -> None:
        super().__init__(group, size)
        self._ours, self._theirs = ours, theirs

    def loop(self, comm: "MPI.Intracomm", repeats: int) -> None:
        wait = self._ours if comm is self.group.comm else self._theirs
        send, receive, peer = comm.Isend, comm.Irecv, self.peer
        source, target = self.source, self.target
        for _ in range(repeats):
            wait([receive(target, peer), send(source, peer)])


class Flood(Work):
    """Each rank has `requests` in flight: it posts half as receives, and then half as sends."""

    def __init__(self, group: RankGroup, size: int, requests: int, wait: Waitall) -> None:
        super().__init__(group, size * (requests // 2))
        self.operations, self._wait = requests, wait
        self._sources = list(self.source.reshape(-1, size))
        self._targets = list(self.target.reshape(-1, size))

    def loop(self, comm: "MPI.Intracomm", repeats: int) -> None:
        send, receive, peer = comm.Isend, comm.Irecv, self.peer
        for _ in range(repeats):
            requests = [receive(target, peer) for target in self._targets]
            self.group.plain.Barrier()  # else chance decides how many messages come unexpected
            requests += [send(source, peer) for source in self._sources]
            self._wait(requests)


class Allreduce(Work):
    def __init__(self, group: RankGroup, size: int) -> None:
        super().__init__(group, size, "float64")

    def loop(self, comm: "MPI.Intracomm", repeats: int) -> None:
        allreduce, source, target = comm.Allreduce, self.source, self.target
        for _ in range(repeats):
            allreduce(source, target)

    def expected(self) -> Any:
        return self.pattern(0) + self.pattern(1)


class Split(Work):
    """The check also sends a message on a new communicator."""

    def loop(self, comm: "MPI.Intracomm", repeats: int) -> None:
        split, rank = comm.Split, comm.rank
        free = type(comm).Free
        for _ in range(repeats):
            free(split(0, rank))

    def check(self, comm: "MPI.Intracomm") -> None:
        made: Any = comm.Split(0, comm.rank)
        PingPong(self.group, self.source.nbytes).check(made)
        made.Free()


class Put(Work):
    """Into the other rank's window, with one synchronisation after the last."""

    def __init__(self, group: RankGroup, size: int) -> None:
        super().__init__(group, size)
        # MPICH 4.0 misplaces a window whose size is not a multiple of 16.
        self.window = load_mpi().Win.Allocate(size + -size % 16, comm=group.plain)

    def loop(self, comm: "MPI.Intracomm", repeats: int) -> None:
        from gpucomm._mpi import originals  # it needs MPI

        window = self.window if comm is self.group.comm else originals.Win(self.window)
        put, source, peer = window.Put, self.source, self.peer
        window.Fence()
        for _ in range(repeats):
            put(source, peer)
        window.Fence()
        self.target[:] = window.tomemory()[: source.size]


class FileWrite(Work):
    """Each rank writes a device array to a file of its own. For mpi4py it downloads it first."""

    def __init__(self, group: RankGroup, size: int, path: str) -> None:
        super().__init__(group, size)
        self._array, mpi = gpucomm.to_device(self.source, device=group.device), load_mpi()
        self.file = mpi.File.Open(mpi.COMM_SELF, path, mpi.MODE_RDWR)

    def loop(self, comm: "MPI.Intracomm", repeats: int) -> None:
        from gpucomm._mpi import originals

        for _ in range(repeats):
            if comm is self.group.comm:
                self.file.Write_at(0, self._array)
            else:
                originals.File(self.file).Write_at(0, self._array.to_numpy())

    def check(self, comm: "MPI.Intracomm") -> None:
        self._checks += 1
        self._array[...] = expected = self.pattern(comm.rank)
        self.run(comm, 1)
        self.file.Read_at(0, self.target)
        if not np.array_equal(self.target, expected):
            raise TransferError(f"wrong data in rank {comm.rank}'s file")
