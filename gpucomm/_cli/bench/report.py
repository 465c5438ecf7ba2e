"""What every benchmark shows: a heading that names the hardware, progress, rows and targets."""

import argparse
import dataclasses
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import gpucomm
from gpucomm._base import settings
from gpucomm._cli import job, machine
from gpucomm._cli.bench import arrays, plot
from gpucomm._cli.bench.measure import MOST_NOISE, TimedRun, Timing, measure
from gpucomm._cli.bench.targets import Target
from gpucomm._cli.output import time_text, write_json

TIME_WIDTH = 15
_NOISE_LEGEND = (
    f"A ratio with '?' is too noisy to trust: it may be off by more than {MOST_NOISE:.0%}. "
    "Raise --time, or quieten the machine."
)


def time_cells(timings: Iterable[Timing]) -> str:
    cells = (f"{time_text(each.median)} " + f"±{each.spread:.0%}".ljust(4) for each in timings)
    return "".join(cell.rjust(TIME_WIDTH) for cell in cells)


def time_headings(names: Iterable[str]) -> str:
    """Each stands above its medians."""
    return "".join(f"{name}     ".rjust(TIME_WIDTH) for name in names)


def ratio_cells(cells: Iterable[str]) -> str:
    return "".join(cell.rjust(TIME_WIDTH) for cell in cells)


def as_json(timings: Mapping[str, Timing]) -> dict[str, Any]:
    return {name: dataclasses.asdict(timing) for name, timing in timings.items()}


class Report:
    """Every rank of a group makes the same calls, and the first one prints."""

    def __init__(
        self,
        name: str,
        options: argparse.Namespace,
        group: job.RankGroup | None,
        testbed: dict[str, Any] | None = None,
        hardware: Sequence[str] = (),
    ) -> None:
        """Without a group, `testbed` and `hardware` describe the machine."""
        self._options, self._team = options, group
        self._leads = group is None or group.leads
        self._has_terminal = job.has_terminal()
        self._fallbacks: Counter[str] = Counter()
        self._has_marks = False
        self._rows: list[dict[str, Any]] = []
        self._results: dict[str, Any] = {"benchmark": name}
        title = f"gpucomm bench {name}"
        if "array" in options:
            self._results["array"] = options.array
            title += f", on {arrays.KINDS[options.array]}"
        if group is not None:
            testbed, hardware = group.testbed, machine.testbed_lines(group.testbed)
        self._results |= {"heading": [title, *hardware], **(testbed or {})}
        self.say(title, *hardware, "")

    def say(self, *lines: str) -> None:
        if self._leads:
            self.show_progress("")
            print(*(line.rstrip() for line in lines), sep="\n", flush=True)

    def show_progress(self, label: str, fraction: float | None = None) -> None:
        """On a terminal, a line that the next one replaces. Elsewhere the rows are the progress."""
        if self._leads and self._has_terminal:
            text = "" if fraction is None else f"{label}: measuring, {fraction:.0%}"
            print(f"\r{text:<70}\r", end="", flush=True)

    def measure(
        self, label: str, contenders: Mapping[str, TimedRun], seconds: float
    ) -> dict[str, Timing]:
        return measure(
            contenders,
            seconds,
            agree=float if self._team is None else self._team.plain.bcast,
            progress=partial(self.show_progress, label),
        )

    def add_row(self, row: dict[str, Any], text: str) -> None:
        """The statistics start afresh, so that `job.routes_taken` describes one row."""
        self._fallbacks.update(gpucomm.stats()["fallbacks"])
        gpucomm.reset_stats()
        noise = {name: ratio.noise for name, ratio in row.get("ratios", {}).items()}
        self._rows.append(row | {"noise": noise} if noise else row)
        self._has_marks |= "?" in text
        self.say(text)

    def finish(
        self,
        legend: Sequence[str],
        targets: Sequence[Target] = (),
        *,
        lists_targets: bool = True,
        **more: Any,
    ) -> None:
        """`more` goes into the JSON."""
        fallbacks = self._fallbacks
        if self._team is not None:
            fallbacks = self._team.plain.allreduce(fallbacks)
        if self._has_marks or any(target.noise > MOST_NOISE for target in targets):
            legend = [*legend, _NOISE_LEGEND]
        self.say("", *legend, *(f"Fallback: {reason}" for reason in fallbacks))
        if targets and lists_targets:
            self.say("", "Targets:", *(target.line() for target in targets))
        if self._leads:
            results = self._results | {
                "settings": {setting.name: setting.text for setting in settings.TABLE},
                "fallbacks": fallbacks,
                "rows": self._rows,
                "targets": [target.as_json() for target in targets],
            }
            write_json(self._options.json, results | more)
            plot.draw(self._options.plot, results)
