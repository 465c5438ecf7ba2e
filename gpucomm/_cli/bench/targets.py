"""The figures that gpucomm aims at, and whether a run reaches them."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from gpucomm._cli.bench.measure import Timing, noise_of, ratio_text
from gpucomm._cli.output import size_text

Testbed = Mapping[str, Any]
TimingsBySize = Mapping[int, Mapping[str, Timing]]


@dataclass(frozen=True)
class Target:
    work: str
    measure: str  # what the figure is
    figure: float | None  # None if this run did not measure it
    relation: Literal["at most", "at least"]
    bound: float
    noise: float = 0.0  # of the figure, as a fraction of it
    aim: float | None = None  # a further goal, which is not judged
    excuse: str = ""  # why the figure is not held against the bound

    @property
    def verdict(self) -> str:
        if self.figure is None:
            return f"not measured: {self.excuse}"
        if self.excuse:
            return f"not judged: {self.excuse}"
        shortfall = (self.figure - self.bound) * (1 if self.relation == "at most" else -1)
        if shortfall <= 0:
            return "holds"
        return "missed, within the noise" if shortfall <= self.noise * self.figure else "MISSED"

    @property
    def goal(self) -> str:
        return f"{self.relation} {self.bound:g}" + (f", aim {self.aim:g}" if self.aim else "")

    def line(self) -> str:
        figure = "" if self.figure is None else f" {ratio_text(self.figure, self.noise)}"
        return f"  {self.work}: {self.measure}{figure} (target: {self.goal}): {self.verdict}"

    def as_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self) | {"verdict": self.verdict}


def gpu_excuse(testbed: Testbed) -> str:
    return "the emulator is no GPU" if testbed["emulated"] else ""


def _speed_up(timings: Mapping[str, Timing], ours: str, *baselines: str) -> tuple[float, float]:
    """Over the slowest of the baselines; and its noise."""
    slowest = max((timings[name] for name in baselines), key=lambda timing: timing.median)
    return slowest.median / timings[ours].median, noise_of(slowest, timings[ours])


def _at_size(
    work: str,
    by_size: TimingsBySize,
    size: int,
    baselines: tuple[str, ...],
    bound: float,
    excuse: str,
    aim: float | None = None,
) -> Target:
    against = repr(baselines[0]) if len(baselines) == 1 else "the slowest leg"
    work, measure = f"{work}, {size_text(size)}", f"rate over that of {against}"
    if size not in by_size:
        return Target(work, measure, None, "at least", bound, 0, aim, "outside this run's sizes")
    figure, noise = _speed_up(by_size[size], "gpucomm", *baselines)
    return Target(work, measure, figure, "at least", bound, noise, aim, excuse)


def never_slower(
    work: str,
    cases: Mapping[str, Mapping[str, Timing]],
    ours: str,
    baseline: str,
    testbed: Testbed,
    aim: float | None = None,
    bound: float = 1,
) -> Target:
    """The worst of the cases, which are named by their keys."""
    ratios = {case: _speed_up(timings, baseline, ours) for case, timings in cases.items()}
    worst = max(ratios, key=ratios.__getitem__)
    work = f"{work}, at worst ({worst})" if len(cases) > 1 else f"{work}, {worst}"
    figure, noise = ratios[worst]
    measure = f"time over that of '{baseline}'"
    return Target(work, measure, figure, "at most", bound, noise, aim, gpu_excuse(testbed))


def _never_slower_than_staging(work: str, by_size: TimingsBySize, testbed: Testbed) -> Target:
    cases = {size_text(size): timings for size, timings in by_size.items()}
    return never_slower(work, cases, "gpucomm", "staging", testbed, bound=1.05)


def of_messages(by_size: TimingsBySize, testbed: Testbed) -> list[Target]:
    excuse = gpu_excuse(testbed) or ("the ranks are on two nodes" if testbed["nodes"] > 1 else "")
    targets = [
        _at_size("Same node", by_size, 1 << 30, ("copy",), 0.85, excuse, aim=0.95),
        _at_size("Same node", by_size, 1 << 30, ("staging",), 30, excuse),
        _never_slower_than_staging("Every size", by_size, testbed),
    ]
    if 8 in by_size:
        cases = {"8 B": by_size[8]}
        targets.append(never_slower("Smallest", cases, "gpucomm", "staging", testbed, aim=0.7))
    return targets


def of_staged_route(by_size: TimingsBySize, testbed: Testbed) -> list[Target]:
    legs = ("download", "MPI", "upload")
    return [_at_size("Staged route", by_size, 256 << 20, legs, 0.9, gpu_excuse(testbed))]


def _over_floor(by_size: TimingsBySize, testbed: Testbed, changes: float | None) -> Target:
    work, measure = "Allreduce, 256 MiB", "time over the floor plus two changes of process"
    timings = by_size.get(256 << 20)
    if timings is None or changes is None:
        excuse = "outside this run's sizes" if timings is None else "it needs two ranks on one GPU"
        return Target(work, measure, None, "at most", 1.3, excuse=excuse)
    figure = timings["gpucomm"].median / (timings["floor"].median + changes)
    noise = noise_of(timings["gpucomm"], timings["floor"])
    return Target(work, measure, figure, "at most", 1.3, noise, excuse=gpu_excuse(testbed))


def _over_nccl(name: str, by_size: TimingsBySize, testbed: Testbed, why_no_nccl: str) -> Target:
    work = f"{name}, 1 MiB and up"
    large = {size_text(size): each for size, each in by_size.items() if size >= 1 << 20}
    if large and all("NCCL" in timings for timings in large.values()):
        return never_slower(work, large, "gpucomm", "NCCL", testbed, aim=1, bound=1.25)
    excuse = why_no_nccl or ("this NCCL has no such call" if large else "outside this run's sizes")
    return Target(work, "time over that of 'NCCL'", None, "at most", 1.25, 0, 1, excuse)


def of_solver(by_size: TimingsBySize, testbed: Testbed, why_no_nccl: str) -> list[Target]:
    cases = {size_text(size): timings for size, timings in by_size.items()}
    if why_no_nccl:
        measure = "time over that of 'NCCL'"
        over_nccl = Target("A step", measure, None, "at most", 1.5, excuse=why_no_nccl)
    else:
        over_nccl = never_slower("A step", cases, "stream", "NCCL", testbed, bound=1.5)
    return [never_slower("A step", cases, "stream", "staging", testbed, bound=0.5), over_nccl]


def of_collective(
    name: str, by_size: TimingsBySize, testbed: Testbed, changes: float | None, why_no_nccl: str
) -> list[Target]:
    """`changes` is the seconds that two changes of process take, for two ranks on one GPU."""
    targets = [
        _never_slower_than_staging(name, by_size, testbed),
        _over_nccl(name, by_size, testbed, why_no_nccl),
    ]
    if name != "Allreduce":
        return targets
    over_staging = _at_size(name, by_size, 256 << 20, ("staging",), 50, gpu_excuse(testbed))
    return [_over_floor(by_size, testbed, changes), over_staging, *targets]
