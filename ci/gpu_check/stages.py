"""The stages, in parts that each fit nine minutes. A new suite or benchmark is one more row."""

import argparse
import contextlib
import importlib.util
import json
import os
import shlex
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from gpu_check import wheels
from gpu_check.workspace import Workspace


@dataclass
class Result:
    name: str
    status: str = "not run"  # or running, passed, failed, skipped
    note: str = ""
    seconds: float = 0.0
    tests: dict[str, dict[str, Any]] = field(default_factory=dict)
    output: str = ""
    data: Any = None

    def conclude(self, exit_status: int | None) -> None:
        self.status = "passed" if exit_status == 0 else "failed"
        if exit_status != 0:
            self.note = "ran out of time" if exit_status is None else f"exit status {exit_status}"


# Fills in the result before the deadline.
Action = Callable[[Workspace, argparse.Namespace, float, Result], None]


@dataclass(frozen=True)
class Stage:
    name: str
    limit: int  # seconds
    action: Action
    always: bool = False


def build(space: Workspace, options: argparse.Namespace, deadline: float, result: Result) -> None:
    space.copy_source()
    # Some tests compile too.
    space.environment = space.with_path("PYTHONPATH", *map(space.unpack, wheels.BUILD_TOOLS))
    arguments = ["setup.py", "-q", "build_ext", "--inplace"]
    if options.reuse_build:
        result.note = f"{space.copy_build()} files from the checkout"
        arguments = ["-c", "import Cython.Build, setuptools"]
    result.conclude(space.python(arguments, deadline))
    for module, distribution in wheels.TEST_TOOLS.items():
        if importlib.util.find_spec(module) is None:
            space.environment = space.with_path("PYTHONPATH", space.unpack(distribution))


_TWO_RANKS = """
from mpi4py import MPI
assert MPI.COMM_WORLD.allreduce(1) == 2, "this mpiexec belongs to another MPI"
if MPI.COMM_WORLD.rank == 0:
    name, version = MPI.get_vendor()
    print(name, ".".join(map(str, version)))
"""
_LAUNCH = """
import sys
from gpucomm._cli.launch import run_ranks
raise SystemExit(run_ranks(2, sys.argv[1:]))
"""


def _on_two_ranks(*arguments: str) -> list[str]:
    return ["-c", _LAUNCH, *arguments]


def choose_mpi(
    space: Workspace, options: argparse.Namespace, deadline: float, result: Result
) -> None:
    """Settle on the first MPI that can run a job of two ranks."""
    for origin, environment in _mpi_candidates(space, options.mpi):
        patience = min(deadline, time.monotonic() + 15)
        status, vendor = space.python_output(_on_two_ranks("-c", _TWO_RANKS), patience, environment)
        if status == 0:
            space.environment = environment
            result.status, result.note = "passed", f"{vendor.strip()}, {origin}"
            return
    result.status = "failed"
    result.note = f"--mpi {options.mpi} found no MPI that works; was 'ci/gpu --fetch' run?"


def _mpi_candidates(space: Workspace, choice: str) -> Iterator[tuple[str, dict[str, str]]]:
    # The carried mpi4py loads either MPI; the machine's own may be tied to one.
    carried = space.with_path("PYTHONPATH", space.unpack("mpi4py"))
    for name in wheels.MPIS:
        if choice in (name, "auto") and (prefix := space.unpack(name)):
            library = str(next(prefix.glob("lib/libmpi.so.*")))
            path = space.with_path("PATH", prefix / "bin")["PATH"]
            yield "from the carried wheel", carried | {"PATH": path, "MPI4PY_LIBMPI": library}
    if choice in ("system", "auto"):
        yield "the machine's own", space.environment
        yield "the machine's own, with the carried mpi4py", carried


def _bench_options(line: str, given: str) -> list[str]:
    if not line.startswith("bench"):
        return []
    if not line.startswith("bench halo"):
        return shlex.split(given)
    # A cube has a side, not a range of sizes.
    sizes = argparse.ArgumentParser(add_help=False)
    sizes.add_argument("--min-size")
    sizes.add_argument("--max-size")
    return sizes.parse_known_args(shlex.split(given))[1]


def _skip_without(framework: str, space: Workspace, result: Result) -> bool:
    if importlib.util.find_spec(framework) is None:
        result.status, result.note = "skipped", f"{framework} is missing"
    elif space.environment["GPUCOMM_DRIVER"] == "emulated":
        result.status, result.note = "skipped", f"{framework} needs a real GPU"
    return result.status == "skipped"


def probe(module: str, *arguments: str, needs: tuple[str, ...] = ()) -> Action:
    """A program in tests/probes, on two ranks."""

    def run(space: Workspace, options: argparse.Namespace, deadline: float, result: Result) -> None:
        if not any(_skip_without(framework, space, result) for framework in needs):
            launch = _on_two_ranks("-m", f"tests.probes.{module}", *arguments)
            status, result.output = space.python_output(launch, deadline)
            result.conclude(status)

    return run


def command(line: str, *, needs: str | None = None) -> Action:
    """A gpucomm command that takes --json. `needs` is a framework, which needs a real GPU."""

    def run(space: Workspace, options: argparse.Namespace, deadline: float, result: Result) -> None:
        if needs and _skip_without(needs, space, result):
            return
        words = shlex.split(line) + _bench_options(line, options.bench_options)
        with tempfile.NamedTemporaryFile("r") as figures:
            arguments = ["-m", "gpucomm", *words, "--json", figures.name]
            status, result.output = space.python_output(arguments, deadline)
            result.conclude(status)
            with contextlib.suppress(ValueError):  # a command that fails may write none
                result.data = json.load(figures)

    return run


def tests(*paths: str, parallel: bool) -> Action:
    def run(space: Workspace, options: argparse.Namespace, deadline: float, result: Result) -> None:
        present = [path for path in paths if (space.tree / path).exists()]
        if not present:
            result.status, result.note = "skipped", f"there is no {' or '.join(paths)}"
            return
        plugins = ["pytest_timeout", "_hypothesis_pytestplugin", "gpu_check.pytest_events"]
        # A hang inside the driver never returns to Python, so only the thread method ends it.
        # Just before that, faulthandler puts the stacks in the log.
        patience = max((deadline - time.monotonic()) / 2, 2)
        limits = [f"--timeout={patience:.0f}", "--timeout-method=thread"]
        limits += ["-o", f"faulthandler_timeout={patience - 1:.0f}"]
        arguments = ["-m", "pytest", "-q", "--tb=short", *limits]
        arguments += ["-k", options.keyword, *present]
        if importlib.util.find_spec("xdist") or space.unpack("pytest-xdist"):
            # Even one worker helps: it is replaced when a test crashes or hangs, and the rest run.
            plugins.append("xdist.plugin")
            arguments += [f"-n{options.jobs if parallel else 1}", "--max-worker-restart=20"]
            arguments += ["--dist=loadgroup"]
        arguments += [word for plugin in plugins for word in ("-p", plugin)]
        environment = space.environment | {
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "REUSE_RANKS": "1",
        }
        with tempfile.NamedTemporaryFile("r") as events:
            arguments += [f"--events={events.name}", "--continue-on-collection-errors"]
            try:
                status = space.python(arguments, deadline, environment=environment)
            finally:
                for event in (json.loads(line) for line in events if line.endswith("\n")):
                    result.tests.setdefault(event.pop("test"), {}).update(event)
        result.conclude(status)
        if status == _NO_TESTS_COLLECTED:
            result.status, result.note = "skipped", "no test was selected"
        elif status == 0 and all(test["outcome"] == "skipped" for test in result.tests.values()):
            result.status = "skipped"

    return run


_NO_TESTS_COLLECTED = 5
# A test's job has two to four ranks, which spin while they wait.
DEFAULT_JOBS = max(len(os.sched_getaffinity(0)) // 3, 1)


def _bench_on(framework: str, name: str, line: str) -> Stage:
    return Stage(name, 60, command(f"bench {line} --array {framework}", needs=framework))


ALWAYS = (
    Stage("build", 300, build, always=True),
    Stage("mpi", 45, choose_mpi, always=True),
    Stage("info", 30, command("info"), always=True),
)
# What has had the least time on hardware comes first.
PARTS = {
    "collectives": (
        Stage("doctor", 60, command("doctor --timeout 25")),
        Stage("bench-collectives", 120, command("bench collectives --time 12")),
        Stage("probe", 30, probe("shared_gpu")),
        Stage("probe-nccl", 30, probe("nccl_on_one_gpu", "same", needs=("cupy", "torch"))),
        Stage("probe-nccl-apart", 30, probe("nccl_on_one_gpu", "apart", needs=("cupy", "torch"))),
        Stage("kernels", 120, tests("tests/kernels", parallel=True)),
        Stage("collectives", 240, tests("tests/collectives", parallel=True)),
        _bench_on("torch", "bench-collectives-torch", "collectives --only Allreduce --time 3"),
    ),
    "streams": (
        Stage("probe-events", 30, probe("ipc_events")),
        Stage("bench-solver", 90, command("bench solver --time 6")),
        Stage("stream-comms", 300, tests("tests/stream_comms", parallel=True)),
    ),
    "sharing": (
        Stage("vmm-contract", 90, tests("tests/contract/test_vmm.py", parallel=False)),
        Stage("bench-vmm", 60, command("bench vmm --time 3")),
        Stage("bench-vmm-torch", 60, command("bench vmm --source torch --time 3", needs="torch")),
        Stage("bench-vmm-jax", 60, command("bench vmm --source jax --time 3", needs="jax")),
        Stage("bench-share", 60, command("bench share --time 3")),
        _bench_on("torch", "bench-share-torch", "share --time 3"),
        Stage("vmm", 180, tests("tests/vmm", parallel=True)),
        Stage("sharing", 180, tests("tests/sharing", parallel=True)),
    ),
    "features": (
        Stage("layouts", 180, tests("tests/layouts", parallel=True)),
        Stage("bench-halo", 60, command("bench halo --time 2")),
        _bench_on("cupy", "bench-halo-cupy", "halo --time 2"),
        _bench_on("torch", "bench-halo-torch", "halo --time 2"),
        Stage("host-copies", 180, tests("tests/host_copies", parallel=True)),
        Stage("objects", 90, tests("tests/objects", parallel=True)),
        Stage("programs", 180, tests("tests/mpi4py_programs", parallel=True)),
        Stage("tools", 180, tests("tests/test_docs.py", "tests/cli", parallel=True)),
    ),
    "core": (
        Stage("bench-sweep", 150, command("bench sweep --time 12")),
        Stage("bench-host", 90, command("bench host --time 8")),
        Stage("contract", 180, tests("tests/contract", "tests/driver", parallel=False)),
        Stage(
            "frameworks", 180, tests("tests/frameworks", "tests/test_examples.py", parallel=True)
        ),
        Stage(
            "messages", 240, tests("tests/messages", "tests/buffers", "tests/faults", parallel=True)
        ),
        Stage("bench", 90, command("bench p2p --time 8")),
        Stage("bench-staged", 60, command("bench staged --time 4")),
        _bench_on("cupy", "bench-cupy", "p2p --time 5"),
        _bench_on("torch", "bench-torch", "p2p --time 5"),
    ),
}
STAGES = (*ALWAYS, *(stage for part in PARTS.values() for stage in part))
