"""``gpucomm bench sweep``: the best thresholds for this machine.

Settings are read at import, so each trial is a job. A job tries one value of several settings.
"""

import argparse
import json
import shlex
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from gpucomm._base import settings
from gpucomm._base.errors import GpucommError
from gpucomm._cli import failure, job, launch, launched, machine
from gpucomm._cli.bench import arrays, sweep_trial
from gpucomm._cli.bench.measure import Timing, noise_of, ratio_text
from gpucomm._cli.bench.options import add_common, add_only_option, sizes
from gpucomm._cli.bench.report import Report, as_json
from gpucomm._cli.bench.sweep_trial import THRESHOLDS, Threshold
from gpucomm._cli.output import size_text, time_text

# Two jobs can agree by chance, so no difference below this counts.
_LEAST_NOISE = 0.02
# Beyond its measuring time, and with room for a launcher that queues.
_JOB_PATIENCE_SECONDS = 900


def _short_name(threshold: Threshold) -> str:
    return threshold.name.removeprefix("GPUCOMM_").lower()


def configure(parser: argparse.ArgumentParser) -> None:
    add_common(parser, smallest="8MiB", largest="128MiB", seconds=20, what="large message")
    add_only_option(parser, [_short_name(threshold) for threshold in THRESHOLDS])
    job.add_ranks_option(parser)
    parser.add_argument(
        "--launcher",
        type=shlex.split,
        metavar="COMMAND",
        help="what starts each job, as in 'srun --nodes 2' (mpiexec, on this machine)",
    )
    parser.add_argument("--trial", type=json.loads, help=argparse.SUPPRESS)
    parser.set_defaults(run=_start)


def _start(options: argparse.Namespace) -> int:
    given, least = sizes(options), sweep_trial.SMALLEST_LARGE_SIZE
    options.sizes = sorted({max(given[0], least), max(given[-1], least)})
    if options.trial is not None:
        if not launched.in_job():
            raise GpucommError("--launcher started no MPI job: give it an mpiexec or an srun")
        arrays.require(options.array)
        body = partial(sweep_trial.run, options)
        return job.run_on_all(body, options, options.trial["settings"])
    if launched.in_job():
        raise failure.RefusalError(
            "the sweep starts a job for each trial, so it cannot run inside one: run it once, and "
            "name the launcher, as in --launcher 'srun --nodes 2'"
        )
    if options.launcher and options.ranks:
        raise GpucommError("give the number of ranks inside --launcher, not with --ranks")
    if not options.launcher:  # else this may be a login node, with no GPU
        options.ranks = job.ranks_to_start(options)
        arrays.require(options.array)
        machine.load_mpi()
    _Sweep(options).run()
    return 0


@dataclass(frozen=True)
class Trial:
    value: str
    timings: dict[str, Timing]

    @property
    def seconds(self) -> float:
        return statistics.geometric_mean(timing.median for timing in self.timings.values())

    @property
    def noise(self) -> float:
        return noise_of(*self.timings.values()) / len(self.timings)


def plan(threshold: Threshold) -> list[str]:
    """The value in force comes first and last, which shows how much two jobs differ by chance."""
    (setting,) = (setting for setting in settings.TABLE if setting.name == threshold.name)
    others = [text for text in threshold.values if settings.parse_size(text) != setting.value]
    return [setting.text, *others, setting.text]


def choose(trials: list[Trial], repeat: Trial | None = None) -> dict[str, Any]:
    """The fastest value, unless its lead over the one in force is within the noise.

    The fastest of several jobs may just have been lucky, so it gets a `repeat`, and the slower
    of its two runs counts.
    """
    first, *others, last = trials
    in_force = statistics.geometric_mean([first.seconds, last.seconds])
    best = min(others, key=lambda trial: trial.seconds)
    between_jobs = abs(first.seconds - last.seconds) / in_force
    if repeat is not None:
        between_jobs = max(between_jobs, abs(best.seconds - repeat.seconds) / in_force)
        best = max(best, repeat, key=lambda trial: trial.seconds)
    noise = max(between_jobs, best.noise + max(first.noise, last.noise), _LEAST_NOISE)
    gain = 1 - best.seconds / in_force
    if gain > noise:
        remark = f"{gain:.0%} less time than {first.value}"
    elif gain > 0:
        remark = f"kept: {best.value} took {gain:.0%} less time, which is within the noise"
    elif -gain <= noise:
        remark = f"kept: {best.value} took as long, to within the noise"
    else:
        remark = f"kept: the fastest; {best.value} took {-gain:.0%} more time"
    return {
        "value": best.value if gain > noise else first.value,
        "best_other": best.value,
        "gain": gain,
        "noise": noise,
        "remark": f"{remark} (noise: {noise:.0%})",
    }


class _Sweep:
    def __init__(self, options: argparse.Namespace) -> None:
        self._options = options
        self._thresholds = [each for each in THRESHOLDS if _short_name(each) in options.only]
        self._plans = {each.name: plan(each) for each in self._thresholds}
        self._choices: dict[str, dict[str, Any]] = {}
        self._testbed: dict[str, Any] = {}  # the jobs say what the hardware is

    @cached_property
    def _report(self) -> Report:
        hardware = machine.testbed_lines(self._testbed)
        return Report("sweep", self._options, None, self._testbed, hardware)

    def run(self) -> None:
        for number in sorted({each.sweep_pass for each in self._thresholds}):
            self._run_pass([each for each in self._thresholds if each.sweep_pass == number])
        emulated = self._testbed["emulated"]
        legend = [
            "A time is the geometric mean of the medians of the setting's work, whose data was",
            "checked. The value in force runs twice, as does one that seems better. The noise is",
            "how much two such jobs differ, or the uncertainty of the medians if that is more.",
            *(
                f"  {each.name:<26}{each.work} at "
                + ", ".join(map(size_text, each.sizes(self._options.sizes)))
                for each in self._thresholds
            ),
            "",
            "# For the emulator only, not for any GPU:" if emulated else "# The best:",
            *(
                f"export {name}={shlex.quote(choice['value'])}  # {choice['remark']}"
                for name, choice in self._choices.items()
            ),
        ]
        self._report.finish(legend, best=self._choices)

    def _run_pass(self, thresholds: list[Threshold]) -> None:
        settled = {name: choice["value"] for name, choice in self._choices.items()}
        trials: dict[str, list[Trial]] = {each.name: [] for each in thresholds}
        for number in range(max(len(self._plans[name]) for name in trials)):
            values = {n: self._plans[n][number] for n in trials if number < len(self._plans[n])}
            for name, trial in self._try(settled, values).items():
                trials[name].append(trial)
        leaders = {name: choose(tried)["value"] for name, tried in trials.items()}
        rivals = {name: value for name, value in leaders.items() if value != trials[name][0].value}
        repeats = self._try(settled, rivals) if rivals else {}
        for name, tried in trials.items():
            self._choices[name] = choose(tried, repeats.get(name))
            self._add_rows(name, [*tried, repeats[name]] if name in repeats else tried)
        self._report.say("")

    def _try(self, settled: dict[str, str], values: dict[str, str]) -> dict[str, Trial]:
        results = self._run_job(settled | values, list(values))
        self._report.say(f"Tried {' '.join(map('='.join, values.items()))}")
        return {
            name: Trial(values[name], {case: Timing(**timing) for case, timing in cases.items()})
            for name, cases in results.items()
        }

    def _add_rows(self, name: str, trials: list[Trial]) -> None:
        self._report.say("", f"{name:<26}{'time':>10}{'over the best':>20}")
        best = min(trial.seconds for trial in trials)
        for trial in trials:
            row = {"work": name, "value": trial.value, "seconds": as_json(trial.timings)}
            time = f"{time_text(trial.seconds):>10} " + f"±{trial.noise:.0%}".ljust(5)
            text = f"  {trial.value:<24}{time}{ratio_text(trial.seconds / best, trial.noise):>14}"
            self._report.add_row({**row, "geometric_mean": trial.seconds}, text)

    def _run_job(self, values: dict[str, str], timed: list[str]) -> dict[str, dict[str, Any]]:
        options = self._options
        seconds = options.time / sum(map(len, self._plans.values()))
        trial = json.dumps({"settings": values, "timed": timed, "seconds": seconds})
        arguments = ["-m", "gpucomm", "bench", "sweep", f"--array={options.array}"]
        arguments += [f"--min-size={options.sizes[0]}", f"--max-size={options.sizes[-1]}"]
        with tempfile.TemporaryFile() as output:
            with launch.started_ranks(
                options.ranks,
                [*arguments, f"--trial={trial}"],
                environment=values,
                output=output,
                launcher=options.launcher,
            ) as ranks:
                try:
                    status = ranks.wait(options.time + _JOB_PATIENCE_SECONDS)
                except subprocess.TimeoutExpired:
                    status = None
            output.seek(0)
            text = output.read().decode(errors="replace")
        _, marked, rest = text.partition(sweep_trial.RESULTS_MARK)
        if status != 0 or not marked:
            sys.stderr.write(text)
            tried = " ".join(f"{name}={value}" for name, value in values.items())
            raise GpucommError(f"the job with {tried} {'hung' if status is None else 'failed'}")
        results, _ = json.JSONDecoder().raw_decode(rest)
        self._testbed = results["setting"]
        return dict(results["timings"])
