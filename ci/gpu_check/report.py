"""report.md, results.json and the summary at the end of the output."""

import dataclasses
import importlib.metadata
import importlib.util
import json
import os
import platform
import shutil
import subprocess
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gpu_check.stages import Result

FRAMEWORKS = ("cupy", "torch", "jax", "numba")
_MOST_FAILURES_SUMMARISED = 25
_LONGEST_REASON = 220
_LONGEST_DETAIL = 6000


def describe_machine(driver: str) -> dict[str, str]:
    present = [name for name in FRAMEWORKS if importlib.util.find_spec(name)]
    missing = [name for name in FRAMEWORKS if name not in present]
    emulated = "the emulator, which is no GPU: its timings say nothing about one"
    return {
        "Date": time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime()),
        "Driver": driver,
        "Hardware": emulated if driver == "emulated" else _gpus(),
        "Host": f"{platform.platform()}, {len(os.sched_getaffinity(0))} cores",
        "Python": platform.python_version(),
        "Frameworks": ", ".join(f"{name} {_version(name)}".strip() for name in present) or "none",
        "Missing frameworks, whose tests are skipped": ", ".join(missing) or "none",
    }


def _gpus() -> str:
    if shutil.which("nvidia-smi") is None:
        return "unknown: there is no nvidia-smi"
    query = ["nvidia-smi", "--query-gpu=name,memory.total,driver_version", "--format=csv,noheader"]
    try:
        lines = subprocess.check_output(query, text=True, timeout=15).splitlines()
    except subprocess.SubprocessError as error:
        return f"unknown: {error}"
    return "; ".join(", driver ".join(line.rsplit(", ", 1)) for line in lines)


def _version(module: str) -> str:
    for distribution in (module, f"{module}-cuda13x", f"{module}-cuda12x"):
        for found in importlib.metadata.distributions(name=distribution):
            return found.version
    return ""


def write(folder: Path, machine: dict[str, str], results: list[Result]) -> None:
    figures = {"machine": machine, "stages": [dataclasses.asdict(result) for result in results]}
    for name, text in (
        ("results.json", json.dumps(figures, indent=1)),
        ("report.md", "\n".join(_markdown(machine, results))),
    ):
        partial = folder / f"{name}.partial"
        partial.write_text(text + "\n")
        partial.replace(folder / name)


def remarks(result: Result) -> str:
    counts = Counter(test["outcome"] for test in result.tests.values())
    tally = ", ".join(f"{count} {outcome}" for outcome, count in sorted(counts.items()))
    return "; ".join(filter(None, [tally, result.note]))


def status_line(result: Result) -> str:
    return f"{result.name:<25}{result.status:<9}{result.seconds:4.0f} s  {remarks(result)}".strip()


def summary(machine: dict[str, str], results: list[Result]) -> Iterator[str]:
    """What matters most comes last, for readers who see only the end of the output."""
    for result in results:
        if result.name.startswith(("bench", "doctor", "probe")) and result.output:
            yield from ("", result.output.rstrip())
    failures = list(_failures(results))
    if failures:
        yield ""
    for name, test in failures[:_MOST_FAILURES_SUMMARISED]:
        reason = test.get("reason", "")[:_LONGEST_REASON]
        yield f"{test['outcome'].upper()} {name.removeprefix('tests/')}  {reason}".strip()
    if len(failures) > _MOST_FAILURES_SUMMARISED:
        yield f"... and {len(failures) - _MOST_FAILURES_SUMMARISED} more in report.md"
    yield ""
    yield from (f"{key}: {value}" for key, value in machine.items() if key != "Date")
    yield from map(status_line, results)


def _failures(results: list[Result]) -> Iterator[tuple[str, dict[str, Any]]]:
    for result in results:
        for name, test in result.tests.items():
            if test["outcome"] in ("failed", "unfinished"):
                yield name, test


def _markdown(machine: dict[str, str], results: list[Result]) -> Iterator[str]:
    yield from ("# gpucomm validation", "")
    yield from (f"- {key}: {value}" for key, value in machine.items())
    yield from ("", "| Stage | Result | Seconds | Remarks |", "|---|---|--:|---|")
    for result in results:
        yield f"| {result.name} | {result.status} | {result.seconds:.0f} | {remarks(result)} |"

    for result in results:
        tests = result.tests.items()
        if result.output:
            yield from ("", f"## {result.name}", "", "```", result.output.rstrip(), "```")
        observations = [
            f"- `{name.rpartition('::')[2]}`: {key} = {value}"
            for name, test in tests
            for key, value in test.get("observations", {}).items()
        ]
        if observations:
            yield from ("", f"## Observed in {result.name}", "", *observations)
        skips = Counter(test["reason"] for _, test in tests if test["outcome"] == "skipped")
        if skips:
            yield from ("", f"## Skipped in {result.name}", "")
            yield from (f"- {reason} ({count})" for reason, count in skips.most_common())

    for name, test in _failures(results):
        detail = test.get("detail", "It was still running when its stage ended.")
        if len(detail) > _LONGEST_DETAIL:
            half = _LONGEST_DETAIL // 2
            detail = f"{detail[:half]}\n[the rest is in results.json]\n{detail[-half:]}"
        yield from ("", f"## {test['outcome'].capitalize()}: `{name}`", "", "```", detail, "```")
