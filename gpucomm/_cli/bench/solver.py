"""``gpucomm bench solver``: a kernel, a halo exchange and a dot product's sum, step after step."""

import argparse
from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np

import gpucomm
from gpucomm._base.errors import TransferError
from gpucomm._cli import job, machine
from gpucomm._cli.bench import nccl, raw, targets
from gpucomm._cli.bench.measure import Ratio
from gpucomm._cli.bench.options import add_common, setting_up_buffers, sizes
from gpucomm._cli.bench.report import Report, as_json, ratio_cells, time_cells, time_headings
from gpucomm._cli.output import size_text

_ITEM = 4
_SUMMED = 2  # items
_SMALLEST_GRID = 1 << 20  # items
_STEPS_CHECKED = 3
_MEANINGS = {
    "stream": "Irecv, Isend, Waitall and Allreduce on a communicator from Dup_on_stream",
    "plain": "the same calls on the wrapped communicator",
    "staging": "by hand: copy down to pinned memory, mpi4py's calls, copy up",
    "NCCL": "a group of ncclSend and ncclRecv, and ncclAllReduce",
}


def configure(parser: argparse.ArgumentParser) -> None:
    add_common(parser, smallest="1KiB", largest="1MiB", seconds=8, what="halo", takes_arrays=False)
    job.add_ranks_option(parser)
    parser.set_defaults(run=_start)


def _start(options: argparse.Namespace) -> int:
    options.sizes = sizes(options)
    machine.require_devices()
    return job.run_on_all(partial(_compare, options), options, {})


class Solver:
    """The ranks form a ring. The kernel adds one to the grid, whose two halos come first, and the
    same places of its result are the edges. The first items of that are summed."""

    def __init__(self, group: job.RankGroup, largest: int) -> None:
        self._group, self._mpi = group, machine.load_mpi()
        rank, ranks = group.plain.rank, group.plain.size
        self._left, self._right = (rank - 1) % ranks, (rank + 1) % ranks
        self._items = max(2 * self._items_in(largest), _SMALLEST_GRID)
        self._grid, self._result, self._ones = (
            gpucomm.to_device(np.ones(self._items, np.float32), device=group.device)
            for _ in range(3)
        )
        self._total = gpucomm.empty(_SUMMED, "float32", device=group.device)
        gpucomm.cuda.set_device(group.device)
        self._pinned = [
            np.frombuffer(raw.pinned(count * _ITEM), np.float32)
            for count in (self._items, self._items, _SUMMED)
        ]
        self._stream_comm = gpucomm.wrap(group.comm).Dup_on_stream(0)
        self._checks = 0

    @staticmethod
    def _items_in(size: int) -> int:
        return max(size // _ITEM, _SUMMED)

    def communications(self, size: int, library: nccl.Nccl | str) -> dict[str, Callable[[], None]]:
        """What follows the kernel in a step, by contender."""
        self._halo = self._items_in(size)
        on_device = (self._grid, self._result, self._total)
        exchange, reduce = self._bind(self._group.plain, *self._pinned)
        grid, result, total = (each.ctypes.data for each in self._pinned)
        both = 2 * self._halo * _ITEM

        def staging() -> None:
            raw.download(result, self._result.address, both)
            exchange()
            raw.upload(self._grid.address, grid, both)
            raw.download(result, self._result.address, _SUMMED * _ITEM)
            reduce()
            raw.upload(self._total.address, total, _SUMMED * _ITEM)

        ways = {
            "stream": _in_turn(*self._bind(self._stream_comm, *on_device)),
            "plain": _in_turn(*self._bind(self._group.comm, *on_device)),
            "staging": staging,
        }
        return ways if isinstance(library, str) else ways | {"NCCL": self._bind_nccl(library)}

    def _bind(self, comm: Any, grid: Any, result: Any, total: Any) -> list[Callable[[], None]]:
        halo, left, right, wait = self._halo, self._left, self._right, self._mpi.Request.Waitall
        low, high, low_edge, high_edge = (
            array[start : start + halo] for array in (grid, result) for start in (0, halo)
        )

        def exchange() -> None:
            receives = [comm.Irecv(high, right, 0), comm.Irecv(low, left, 1)]
            wait([*receives, comm.Isend(low_edge, left, 0), comm.Isend(high_edge, right, 1)])

        return [exchange, partial(comm.Allreduce, result[:_SUMMED], total)]

    def _bind_nccl(self, library: nccl.Nccl) -> Callable[[], None]:
        grid, result, high = self._grid.address, self._result.address, self._halo * _ITEM
        sends = [(result, self._left), (result + high, self._right)]
        receives = [(grid + high, self._right), (grid, self._left)]
        return _in_turn(
            library.bind_exchange(sends, receives, self._halo),
            library.bind("Allreduce", result, self._total.address, _SUMMED),
        )

    def run(self, communicate: Callable[[], None], steps: int) -> float:
        """The slowest rank's seconds for a step, with one synchronisation after the last."""
        operands = [self._result.address], [self._grid.address, self._ones.address]
        self._group.plain.Barrier()
        start = perf_counter()
        for _ in range(steps):
            raw.queue_sum_floats(*operands, self._items * _ITEM)
            communicate()
        raw.synchronize()
        return float(self._group.plain.allreduce((perf_counter() - start) / steps, self._mpi.MAX))

    def check(self, name: str, communicate: Callable[[], None]) -> None:
        self._checks += 1
        rank, ranks = self._group.plain.rank, self._group.plain.size
        self._grid[...] = np.full(self._items, self._checks + rank, np.float32)
        self.run(communicate, _STEPS_CHECKED)
        added = self._checks + _STEPS_CHECKED
        halos = np.repeat([self._left + added, self._right + added], self._halo)
        if not (
            np.array_equal(self._grid[: halos.size].to_numpy(), halos)
            and (self._total.to_numpy() == sum(range(ranks)) + ranks * added).all()
        ):
            raise TransferError(f"wrong values on rank {rank} from '{name}'")


def _in_turn(first: Callable[[], None], second: Callable[[], None]) -> Callable[[], None]:
    def both() -> None:
        first()
        second()

    return both


def _compare(options: argparse.Namespace, group: job.RankGroup) -> None:
    report = Report("solver", options, group)
    with setting_up_buffers(options):
        solver = Solver(group, options.sizes[-1])
    library = nccl.connect(group)
    why_no_nccl = library if isinstance(library, str) else ""
    names = [name for name in _MEANINGS if name != "NCCL" or not why_no_nccl]
    report.say(_line("halo", time_headings(names), [f"vs {name}" for name in names[1:]]))
    by_size = {}
    for size in options.sizes:
        ways = solver.communications(size, library)
        timings = by_size[size] = report.measure(
            size_text(size),
            {name: partial(solver.run, way) for name, way in ways.items()},
            options.time / len(options.sizes),
        )
        for name, way in ways.items():
            solver.check(name, way)
        ratios = {f"vs {name}": Ratio(timings[name], timings["stream"]) for name in names[1:]}
        figures = [str(ratio) for ratio in ratios.values()]
        report.add_row(
            {"size": size, "seconds": as_json(timings), "ratios": ratios},
            _line(size_text(size), time_cells(timings.values()), figures),
        )
    if isinstance(library, nccl.Nccl):
        library.close()
    legend = [
        "The slowest rank's time for a step: the median, ± half the interquartile range.",
        "A step is a kernel over 4 MiB or more, a halo to and from each of two neighbours, and a",
        "sum of 8 B. The data was checked.",
        "'vs' divides a baseline's time by the stream communicator's, so above 1 that is faster.",
        *(f"  {name:<10}{_MEANINGS[name]}" for name in names),
        *([f"No NCCL column: {why_no_nccl}."] if why_no_nccl else []),
    ]
    report.finish(legend, targets.of_solver(by_size, group.testbed, why_no_nccl))


def _line(size: str, times: str, ratios: list[str]) -> str:
    return f"{size:>9}{times}{ratio_cells(ratios)}"
