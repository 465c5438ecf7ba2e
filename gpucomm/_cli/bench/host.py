"""``gpucomm bench host``: the figures that any machine can give, each beside its target."""

import argparse
import importlib.util
import tempfile
from collections import Counter
from functools import partial
from typing import Any

import numpy as np

import gpucomm
from gpucomm._base.errors import TransferError
from gpucomm._cli import job, machine
from gpucomm._cli.bench import driver_calls, host_work
from gpucomm._cli.bench.measure import Timing, noise_of, ratio_text
from gpucomm._cli.bench.options import add_common, add_only_option, sizes
from gpucomm._cli.bench.report import TIME_WIDTH, Report, as_json, time_cells, time_headings
from gpucomm._cli.bench.targets import Target, gpu_excuse
from gpucomm._cli.output import figure_text, size_text, time_text

_PARTS = (
    "send",
    "objects",
    "torch",
    "requests",
    "allreduce",
    "put",
    "file",
    "split",
    "calls",
    "growth",
)
_TINY = 8
_REQUEST_SIZE = 8 << 10
_COUNTED_ROUND_TRIPS = 20
_MOST_CALLS = 16
_LEGEND = (
    "Times: the median, ± half the interquartile range. The data was checked.",
    "A ratio is gpucomm's time over that of mpi4py's original methods: below 1 is faster.",
    "  Send, Recv    one way; also through an object of mpi4py's class on the wrapped handle, and",
    "                on a communicator that was never wrapped",
    "  Isend, Irecv  one of each on both ranks",
    "  Write_at      of a device array; for mpi4py the time includes a download",
    "  In flight     the time per request; the ratio is gpucomm's growth from a tenth as many",
    "                requests on each rank, over mpi4py's",
    "  Driver calls  per device message, both ranks and all threads together, without completion",
    "                polls: every cuEventQuery, and a cuStreamQuery that finds its stream busy",
)


def _request_count(text: str) -> int:
    if not text.isdecimal() or not 20 <= int(text) <= 100_000 or int(text) % 20:
        raise argparse.ArgumentTypeError("expected a multiple of 20, up to 100000")
    return int(text)


def configure(parser: argparse.ArgumentParser) -> None:
    add_common(parser, smallest="8", largest="16MiB", seconds=20, takes_arrays=False)
    add_only_option(parser, _PARTS)
    parser.add_argument(
        "--in-flight",
        type=_request_count,
        default=10_000,
        metavar="N",
        help="the most requests on each rank, for growth (%(default)s)",
    )
    parser.set_defaults(run=_start)


def _start(options: argparse.Namespace) -> int:
    options.sizes = sizes(options)
    machine.require_devices()  # with no driver gpucomm asks no questions, and would look better
    return job.run_on_pair(lambda group: _Table(options, group).fill(), options, {})


def _line(work: str, size: str, times: str, figure: str, goal: str, verdict: str) -> str:
    return f"{work:<30}{size:>8}{times:>{2 * TIME_WIDTH}}{figure:>7}  {goal:<14}{verdict}"


class _Table:
    """Each of `_PARTS` is a method."""

    def __init__(self, options: argparse.Namespace, group: job.RankGroup) -> None:
        from gpucomm._mpi import originals  # it needs MPI

        self._options, self._team = options, group
        self._report = Report("host", options, group)
        self._comms = {"gpucomm": group.comm, "mpi4py": group.plain}
        self._ends = sorted({options.sizes[0], options.sizes[-1]})
        self._waits = {"gpucomm": gpucomm.Request.Waitall, "mpi4py": originals.Request.Waitall}
        self._targets: list[Target] = []
        self._notes: list[str] = []
        shares = {"send": len(options.sizes), "calls": 0, "growth": 4}
        shares |= dict.fromkeys(("torch", "requests", "put", "file", "split"), 1)
        self._seconds = options.time / max(sum(shares.get(part, 2) for part in options.only), 1)

    def fill(self) -> None:
        self._report.say(_line("work", "size", time_headings(self._comms), "ratio", "target", ""))
        for part in self._options.only:
            getattr(self, part)()
        verdicts = Counter(target.verdict.partition(":")[0] for target in self._targets)
        tally = "; ".join(f"{verdict}: {count}" for verdict, count in verdicts.items())
        self._report.finish(
            [*_LEGEND, *self._notes, "", f"Of {len(self._targets)} targets, {tally}"],
            targets=self._targets,
            lists_targets=False,
        )

    def send(self) -> None:
        for size in self._options.sizes:
            work = host_work.PingPong(self._team, size)
            self._compare("Send, Recv: NumPy", size, work, 1.0 if size <= _TINY else 1.05)

    def objects(self) -> None:
        work = host_work.PingPong(self._team, _TINY)
        copy = machine.load_mpi().Intracomm(self._team.comm)
        self._compare("Send, Recv: mpi4py's object", _TINY, work, 1.0, copy)
        self._compare("Send, Recv: never wrapped", _TINY, work, 1.05, self._team.plain.Split())

    def torch(self) -> None:
        name, bound = "Send, Recv: PyTorch CPU", 0.25
        if all(self._team.plain.allgather(importlib.util.find_spec("torch") is not None)):
            self._compare(name, _TINY, host_work.PingPong(self._team, _TINY, "torch"), bound)
        else:
            self._add(name, _TINY, {}, None, bound, excuse="PyTorch is not installed")

    def requests(self) -> None:
        work = host_work.Exchange(self._team, _REQUEST_SIZE, *self._waits.values())
        self._compare("Isend, Irecv, Waitall", _REQUEST_SIZE, work, 1.25)

    def allreduce(self) -> None:
        for size in self._ends:
            work = host_work.Allreduce(self._team, size)
            self._compare("Allreduce: NumPy", size, work, 1.05 if size >= 16 << 20 else 1.25)

    def put(self) -> None:
        work = host_work.Put(self._team, _TINY)
        self._compare("Win.Put: NumPy", _TINY, work, 1.1)
        work.window.Free()

    def file(self) -> None:
        size, excuse = 16 * self._options.sizes[-1], gpu_excuse(self._team.testbed)
        with tempfile.NamedTemporaryFile() as target:
            work = host_work.FileWrite(self._team, size, target.name)
            self._compare("File.Write_at: device", size, work, 1.1, excuse=excuse)
            work.file.Close()

    def split(self) -> None:
        self._compare("Split, Free", _TINY, host_work.Split(self._team, _TINY), 3)

    def calls(self) -> None:
        for size in self._ends:
            calls, polls = _count_calls(self._team, size)
            total, route = round(sum(calls.values()), 6), job.routes_taken()
            more: dict[str, Any] = {"route": route, "calls": calls, "polls": polls}
            self._add(f"Driver calls: {route}", size, {}, total, _MOST_CALLS, "calls", **more)
            listed = ", ".join(f"{count:.3g} {symbol}" for symbol, count in calls.items())
            self._notes.append(f"Calls at {size_text(size)}: {listed}; and {polls:.0f} polls")

    def growth(self) -> None:
        counts = (self._options.in_flight // 10, self._options.in_flight)
        name = f"In flight: {counts[1]:,}"
        # A host receive is plain MPI at the first size, and is watched by gpucomm at the second.
        for size in (_TINY, _REQUEST_SIZE):
            runs = {
                f"{who} {count}": (host_work.Flood(self._team, size, count, self._waits[who]), c)
                for count in counts
                for who, c in self._comms.items()
            }
            timings = self._time(f"{name}, {size_text(size)}", runs, 2 * self._seconds)
            few, many = ({who: timings[f"{who} {n}"] for who in self._comms} for n in counts)
            growth = {who: many[who].median / few[who].median for who in self._comms}
            ratio, noise = growth["gpucomm"] / growth["mpi4py"], noise_of(*timings.values())
            more: dict[str, Any] = {"growth": growth, "seconds_with_few": as_json(few)}
            self._add(name, size, many, ratio, 1, "growth over mpi4py's", noise, **more)
            listed = "; ".join(
                f"{who} grows {figure_text(factor)} times from {time_text(few[who].median)}"
                for who, factor in growth.items()
            )
            self._notes.append(f"In flight at {size_text(size)}: {listed}")

    def _time(
        self, label: str, runs: dict[str, tuple[Any, Any]], seconds: float
    ) -> dict[str, Timing]:
        contenders = {name: partial(work.run, comm) for name, (work, comm) in runs.items()}
        timings = self._report.measure(label, contenders, seconds)
        for work, comm in runs.values():
            work.check(comm)
        return timings

    def _compare(
        self,
        name: str,
        size: int,
        work: host_work.Work,
        bound: float,
        ours: Any = None,
        excuse: str = "",
    ) -> None:
        ours = ours or self._team.comm
        runs = {"gpucomm": (work, ours), "mpi4py": (work, type(self._team.plain)(ours))}
        timings = self._time(f"{name}, {size_text(size)}", runs, self._seconds)
        ratio = timings["gpucomm"].median / timings["mpi4py"].median
        self._add(
            name, size, timings, ratio, bound, noise=noise_of(*timings.values()), excuse=excuse
        )

    def _add(
        self,
        name: str,
        size: int,
        timings: dict[str, Timing],
        figure: float | None,
        bound: float,
        measure: str = "time over mpi4py's",
        noise: float = 0.0,
        excuse: str = "",
        **more: Any,
    ) -> None:
        work = f"{name}, {size_text(size)}"
        target = Target(work, measure, figure, "at most", bound, noise, excuse=excuse)
        self._targets.append(target)
        shown = "" if figure is None else ratio_text(figure, noise)
        times = time_cells(timings.values())
        self._report.add_row(
            {"work": name, "size": size, "seconds": as_json(timings), "figure": figure, **more},
            _line(name, size_text(size), times, shown, target.goal, target.verdict),
        )


def _count_calls(group: job.RankGroup, size: int) -> tuple[dict[str, float], float]:
    """For each message: the calls by symbol, and the polls."""
    patterns = [np.random.default_rng(rank).integers(1, 256, size, np.uint8) for rank in (0, 1)]
    source = gpucomm.to_device(patterns[group.plain.rank], device=group.device)
    warming, target = (gpucomm.to_device(0 * patterns[0], device=group.device) for _ in range(2))
    # As in any program that runs kernels, the device's context is current.
    gpucomm.cuda.set_device(group.device)
    host_work.ping_pong(group.comm, 3, source, warming)  # first use sets up pools and mappings
    group.plain.Barrier()
    gpucomm.reset_stats()
    driver_calls.start()
    try:
        group.plain.Barrier()
        host_work.ping_pong(group.comm, _COUNTED_ROUND_TRIPS, source, target)
        group.plain.Barrier()
    finally:
        calls, polls = driver_calls.stop()
    if not np.array_equal(target.to_numpy(), patterns[1 - group.plain.rank]):
        raise TransferError(f"wrong bytes on rank {group.plain.rank} at {size_text(size)}")
    messages = 2 * _COUNTED_ROUND_TRIPS
    both = group.plain.allreduce(Counter(calls))
    each = {symbol: count / messages for symbol, count in both.most_common()}
    return each, group.plain.allreduce(polls) / messages
