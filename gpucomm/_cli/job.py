"""Runs a command's body on the ranks of the job it is in, or on ranks that it starts."""

import argparse
import contextlib
import functools
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import gpucomm
from gpucomm._base.errors import GpucommError
from gpucomm._cli import failure, launch, machine, output
from gpucomm._cli.launched import OWN_JOB, in_job

if TYPE_CHECKING:
    from mpi4py import MPI


@dataclass(frozen=True)
class RankGroup:
    """One rank's view of the ranks that take part."""

    comm: "MPI.Intracomm"  # wrapped
    device: int
    testbed: dict[str, Any]  # the hardware and the software, for `machine.testbed_lines`

    @functools.cached_property
    def plain(self) -> "MPI.Intracomm":
        """The same handle, with mpi4py's original methods."""
        from gpucomm._mpi import originals  # it needs MPI

        return originals.Intracomm(self.comm)

    @property
    def leads(self) -> bool:
        return self.plain.rank == 0

    def say(self, *lines: str) -> None:
        if self.leads:
            output.say(*lines)


def has_terminal() -> bool:
    """Whether the output goes to one. A rank sees only what leads to its launcher."""
    return os.environ.get(OWN_JOB) == "terminal" if in_job() else sys.stdout.isatty()


def add_ranks_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-n",
        "--ranks",
        type=_rank_count,
        metavar="N",
        help="ranks to start, outside a job (one for each GPU, and two at least)",
    )


def _rank_count(text: str) -> int:
    if not text.isdecimal() or not 2 <= int(text) <= 1024:
        raise argparse.ArgumentTypeError("expected a whole number from 2 to 1024")
    return int(text)


def ranks_to_start(options: argparse.Namespace) -> int:
    """Raises where there is no GPU."""
    gpus = len(machine.require_devices())
    return options.ranks or max(gpus, 2)


def own_job_environment() -> dict[str, str]:
    return {OWN_JOB: "terminal" if sys.stdout.isatty() else "file"}


def run_on_pair(
    body: Callable[[RankGroup], None], options: argparse.Namespace, settings: Mapping[str, str]
) -> int:
    """Returns the exit status. `settings` are environment variables that the ranks must have."""
    return _run(body, options, settings, None)


def run_on_all(
    body: Callable[[RankGroup], None], options: argparse.Namespace, settings: Mapping[str, str]
) -> int:
    """The same on every rank, for a command that has the `--ranks` option."""
    return _run(body, options, settings, ranks_to_start(options))


def _run(
    body: Callable[[RankGroup], None],
    options: argparse.Namespace,
    settings: Mapping[str, str],
    ranks: int | None,
) -> int:
    command = ["-m", "gpucomm", *options.arguments]
    if not in_job():
        machine.load_mpi()  # so that its absence is reported once
        environment = {**settings, **own_job_environment()}
        return launch.run_ranks(ranks or 2, command, environment=environment)
    if any(os.environ.get(name) != value for name, value in settings.items()):
        # Settings are read at import. MPI has not started, so the launcher cannot tell.
        os.execve(sys.executable, [sys.executable, *command], {**os.environ, **settings})

    mpi = machine.load_mpi()
    mpi.Init_thread(mpi.THREAD_MULTIPLE)
    world = mpi.COMM_WORLD
    if world.size < 2:
        mpi.Finalize()
        raise GpucommError(
            "two ranks are needed and this job has one: start it with -n 2, and check that the "
            f"launcher belongs to the MPI that mpi4py loads, {machine.mpi_name()}"
        )
    with aborting_on_error(world):
        # For a pair, the first and the last rank are the likeliest to be on two nodes.
        takes_part = ranks is not None or world.rank in (0, world.size - 1)
        plain = world.Split(0 if takes_part else mpi.UNDEFINED)
        status = _take_part(body, plain) if takes_part else 0
        finished = world.Ibarrier()
        while not finished.Test():
            time.sleep(0.01)
    mpi.Finalize()
    return status


@contextlib.contextmanager
def aborting_on_error(world: "MPI.Intracomm") -> Iterator[None]:
    try:
        yield
    except Exception as error:
        failure.report(type(error), error, error.__traceback__)
        failure.pause_before_abort()
        world.Abort(1)  # other ranks may be waiting for this one


def _take_part(body: Callable[[RankGroup], None], plain: "MPI.Intracomm") -> int:
    try:
        body(_join_ranks(plain))
    except failure.RefusalError as error:
        if plain.rank == 0:
            failure.report(type(error), error, None)
        return 1
    return 0


def _join_ranks(plain: "MPI.Intracomm") -> RankGroup:
    node = plain.Split_type(machine.load_mpi().COMM_TYPE_SHARED)
    devices = machine.require_devices()
    device = devices[node.rank % len(devices)]
    testbed = machine.describe_software() | {
        "gpus": plain.allgather(device),
        "nodes": plain.allreduce(int(node.rank == 0)),
    }
    node.Free()
    return RankGroup(gpucomm.wrap(plain), device["ordinal"], testbed)


def routes_taken() -> str:
    """The routes that have carried this rank's messages since `reset_stats`."""
    return "+".join(name for name, use in gpucomm.stats()["routes"].items() if use["messages"])
