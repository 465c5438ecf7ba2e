"""Parses the command line. A new command or benchmark is one more row of a table here."""

import argparse
import os
import pkgutil
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from gpucomm._base.text import printable
from gpucomm._cli import failure, launched, machine

# The name, the help, and where the function is that adds the options and sets the default `run`.
# `run(options)` returns the exit status. No command's module may start MPI when it is imported.
Row = tuple[str, str, str]

BENCHMARKS: list[Row] = [
    ("p2p", "messages, beside hand-written staging and a raw device copy", "bench.p2p:configure"),
    (
        "staged",
        "the staged route, beside each of its three legs alone",
        "bench.p2p:configure_staged",
    ),
    ("vmm", "messages from VMM memory, beside cudaMalloc's", "bench.vmm:configure"),
    ("collectives", "collectives, beside hand-written staging", "bench.collectives:configure"),
    ("solver", "a solver's step, with the host ahead of its GPU", "bench.solver:configure"),
    ("host", "host traffic and driver calls, beside plain mpi4py", "bench.host:configure"),
    ("halo", "the faces of a cube as views, beside packing them by hand", "bench.halo:configure"),
    ("share", "sharing arrays, beside torch.multiprocessing", "bench.share:configure"),
    ("sweep", "find the best thresholds for this machine", "bench.sweep:configure"),
]
COMMANDS: list[Row] = [
    ("run", "run an mpi4py program unchanged, with device buffers", "run:configure"),
    ("info", "show the driver, the devices, the MPI and the settings", "info:configure"),
    ("doctor", "try every route between every pair of ranks", "doctor.command:configure"),
    ("demo", "send device arrays between two ranks and check them", "demo:configure"),
    ("bench", "measure speed", "main:_add_benchmarks"),
]


class _Parser(argparse.ArgumentParser):
    configure = ""

    def parse_known_args(self, *arguments: Any, **keywords: Any) -> Any:
        # Only the chosen command is imported, so that `run` loads nothing ahead of its program.
        if self.configure:
            pkgutil.resolve_name(f"gpucomm._cli.{self.configure}")(self)
        return super().parse_known_args(*arguments, **keywords)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {printable(message)} (see '{self.prog} --help')\n")


def _add_commands(parser: _Parser, rows: list[Row]) -> None:
    commands = parser.add_subparsers(required=True, metavar="|".join(row[0] for row in rows))
    for name, summary, configure in rows:
        commands.add_parser(name, help=summary, description=summary).configure = configure


def _add_benchmarks(parser: _Parser) -> None:
    _add_commands(parser, BENCHMARKS)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="gpucomm", description="GPU-aware messaging for mpi4py, on any MPI.")
    parser.add_argument("--version", action="version", version=f"gpucomm {machine.version()}")
    _add_commands(parser, COMMANDS)
    arguments = sys.argv[1:] if arguments is None else arguments
    options = parser.parse_args(arguments)
    options.arguments = list(arguments)
    try:
        status: int = options.run(options)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as in `gpucomm info | head`; the flush at exit would fail too
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except failure.EXPECTED as error:
        failure.report(type(error), error, None)
        if not isinstance(error, failure.RefusalError):
            launched.end_job()
        return 1
    return status
