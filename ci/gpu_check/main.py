"""Validates gpucomm on a GPU machine that has no network and may have no MPI."""

import argparse
import signal
import time
import traceback
from pathlib import Path

from gpu_check import report, wheels
from gpu_check.stages import DEFAULT_JOBS, PARTS, STAGES, Result, Stage
from gpu_check.workspace import Workspace

CHECKOUT = Path(__file__).resolve().parents[2]
_LOG_LINES_SHOWN = 20
_SECONDS_FOR_A_PART = 530


def pick_stages(text: str) -> list[Stage]:
    """`bench` also picks `bench-staged` and its like."""
    names = text.split(",")
    for name in names:
        if name not in (stage.name for stage in STAGES):
            raise argparse.ArgumentTypeError(f"there is no stage {name!r}")
    return [s for s in STAGES if s.always or s.name in names or s.name.split("-")[0] in names]


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="ci/gpu", description=__doc__)
    add = parser.add_argument
    add("outdir", nargs="?", type=Path, help="gets report.md, results.json and log.txt")
    add("--fetch", action="store_true", help="download the wheels to carry, and stop")
    add("--python", default="3.12", help="the GPU machine's Python, for --fetch (%(default)s)")
    add("--wheels", type=Path, default=CHECKOUT / ".wheels", help="where the wheels are (.wheels)")
    add("--part", choices=PARTS, help="only this part, which takes under nine minutes")
    add(
        "--stages",
        type=pick_stages,
        default=STAGES,
        help=f"a comma-separated choice of {', '.join(s.name for s in STAGES if not s.always)}",
    )
    add("-k", dest="keyword", default="", help="run only the tests that match, as in pytest")
    add(
        "--mpi",
        choices=("auto", *wheels.MPIS, "system"),
        default="auto",
        help="a carried wheel, or the machine's own MPI (auto: the first that works)",
    )
    add("--reuse-build", action="store_true", help="take the checkout's build, for a rehearsal")
    add("--jobs", type=int, default=DEFAULT_JOBS, help="tests to run at once (%(default)s)")
    add("--bench-options", default="", help="for every benchmark, as in --bench-options='--time 5'")
    add("--stage-limit", type=float, help="seconds for each picked stage, instead of its own limit")
    add(
        "--total-limit",
        type=float,
        help=f"seconds for the whole run ({_SECONDS_FOR_A_PART} for each part that it touches)",
    )
    options = parser.parse_args()
    if options.fetch == (options.outdir is not None):
        parser.error("give either an output folder or --fetch")
    if options.part is not None:
        options.stages = [s for s in options.stages if s.always or s in PARTS[options.part]]
        if all(stage.always for stage in options.stages):
            parser.error(f"none of those stages is in the part {options.part!r}")
    if options.total_limit is None:
        touched = sum(any(stage in options.stages for stage in part) for part in PARTS.values())
        options.total_limit = _SECONDS_FOR_A_PART * max(touched, 1)
    return options


def run_stage(
    stage: Stage, space: Workspace, options: argparse.Namespace, end: float, result: Result
) -> None:
    start = time.monotonic()
    limit = stage.limit if stage.always else options.stage_limit or stage.limit
    print(f"\n==== {stage.name} ====", file=space.log, flush=True)
    try:
        stage.action(space, options, min(start + limit, end), result)
    except KeyboardInterrupt:
        result.status, result.note = "failed", "interrupted"
        raise
    except Exception as error:
        traceback.print_exc(file=space.log)
        result.status, result.note = "failed", repr(error)
    finally:
        result.seconds = round(time.monotonic() - start, 1)


def run_stages(options: argparse.Namespace, log_path: Path, space: Workspace) -> int:
    end = time.monotonic() + options.total_limit
    machine = report.describe_machine(space.environment["GPUCOMM_DRIVER"])
    results = [Result(stage.name) for stage in options.stages]
    try:
        for stage, result in zip(options.stages, results, strict=True):
            if results[0].status == "failed":
                result.note = "the build failed"
                continue
            if time.monotonic() >= end:
                result.status, result.note = "failed", "no time was left for it"
                continue
            result.status = "running"
            report.write(options.outdir, machine, results)
            run_stage(stage, space, options, end, result)
            print(report.status_line(result), flush=True)
            if result.status == "failed" and not result.tests:
                space.log.flush()
                lines = log_path.read_text(errors="replace").rpartition("====\n")[2].splitlines()
                print(*(f"  | {line[:200]}" for line in lines[-_LOG_LINES_SHOWN:]), sep="\n")
    except KeyboardInterrupt:
        pass
    report.write(options.outdir, machine, results)
    print(*report.summary(machine, results), sep="\n")
    return 0 if all(result.status in ("passed", "skipped") for result in results) else 1


def main() -> int:
    options = parse_options()
    if options.fetch:
        return wheels.fetch(options.wheels, options.python)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    log_path = options.outdir / "log.txt"
    try:
        options.outdir.mkdir(parents=True, exist_ok=True)
        log_path.write_text("")
    except OSError as error:
        raise SystemExit(f"ci/gpu: cannot write to {options.outdir}: {error.strerror}") from None
    with log_path.open("a") as log:
        space = Workspace(CHECKOUT, options.wheels.resolve(), log, options.reuse_build)
        return run_stages(options, log_path, space)
