"""The thresholds that the sweep tunes, and the job that times one value of each."""

import argparse
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from gpucomm._cli import job, machine
from gpucomm._cli.bench import contenders
from gpucomm._cli.bench.collective_work import Allreduce, Bcast, Memory
from gpucomm._cli.bench.measure import Timing, measure
from gpucomm._cli.bench.report import as_json
from gpucomm._cli.output import size_text

RESULTS_MARK = "gpucomm trial: "
_SMALL_SIZES = (16 << 10, 64 << 10, 256 << 10, 1 << 20)

# Given the group, the kind of array, the sizes and the seconds to take: named timings.
Probe = Callable[[job.RankGroup, str, list[int], float], Iterator[tuple[str, Timing]]]


def _messages(
    route: str | None, group: job.RankGroup, kind: str, sizes: list[int], seconds: float
) -> Iterator[tuple[str, Timing]]:
    from gpucomm._comm.restricted import wrap_restricted  # it needs MPI

    takes_part = group.plain.rank in (0, group.plain.size - 1)
    ends = group.plain.Split(0 if takes_part else machine.load_mpi().UNDEFINED)
    if not takes_part:
        return
    pair = job.RankGroup(
        wrap_restricted(ends, None if route is None else [route]), group.device, {}
    )
    buffers = contenders.Buffers(pair, kind, sizes[-1])
    for size in sizes:
        buffers.resize(size)
        runs = {size_text(size): partial(contenders.GPUCOMM.run, buffers)}
        yield from measure(runs, seconds / len(sizes), agree=pair.plain.bcast).items()
        buffers.check(contenders.GPUCOMM)


def _collectives(
    group: job.RankGroup, kind: str, sizes: list[int], seconds: float
) -> Iterator[tuple[str, Timing]]:
    memory = Memory(group, kind, sizes[-1])
    for size in sizes:
        for operation in (Allreduce, Bcast):
            work = operation(group, memory, size)
            runs = {f"{work.name}, {size_text(size)}": partial(work.run, "gpucomm")}
            yield from measure(runs, seconds / len(sizes) / 2, agree=group.plain.bcast).items()
            work.check("gpucomm")


@dataclass(frozen=True)
class Threshold:
    name: str
    values: tuple[str, ...]
    probe: Probe
    work: str
    is_for_small: bool
    # Those of one pass vary in the same jobs, so none may bear on another's work. A later pass
    # has the best values of the earlier ones.
    sweep_pass: int

    def sizes(self, large: list[int]) -> list[int]:
        return list(_SMALL_SIZES) if self.is_for_small else large


_LIMITS = ("4KiB", "16KiB", "64KiB", "256KiB", "1MiB")
_staged = partial(_messages, "staged")
THRESHOLDS = (
    Threshold("GPUCOMM_INLINE_LIMIT", _LIMITS, partial(_messages, None), "Send and Recv", True, 1),
    Threshold(
        "GPUCOMM_CHUNK_SIZE",
        ("512KiB", "1MiB", "2MiB", "4MiB", "8MiB"),
        _staged,
        "the staged route",
        False,
        1,
    ),
    Threshold(
        "GPUCOMM_PIPELINE_DEPTH", ("2", "3", "4", "6", "8"), _staged, "the staged route", False, 2
    ),
    Threshold("GPUCOMM_COLLECTIVE_LIMIT", _LIMITS, _collectives, "Allreduce and Bcast", True, 2),
    Threshold(
        "GPUCOMM_SEGMENT_SIZE",
        ("4MiB", "8MiB", "16MiB", "32MiB", "64MiB"),
        _collectives,
        "Allreduce and Bcast",
        False,
        1,
    ),
)
# A large message has to be above every limit that is tried.
SMALLEST_LARGE_SIZE = 2 * _SMALL_SIZES[-1]


def run(options: argparse.Namespace, group: job.RankGroup) -> None:
    """Prints the results as one line, since the job may share no files with the sweep."""
    timings = {
        threshold.name: as_json(
            dict(
                threshold.probe(
                    group, options.array, threshold.sizes(options.sizes), options.trial["seconds"]
                )
            )
        )
        for threshold in THRESHOLDS
        if threshold.name in options.trial["timed"]
    }
    group.say(RESULTS_MARK + json.dumps({"setting": group.testbed, "timings": timings}))
