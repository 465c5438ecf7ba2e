"""``gpucomm doctor``: tries every route between every pair of ranks, and explains the outcome."""

import argparse
import dataclasses
import subprocess
import sys
import time
from typing import TYPE_CHECKING, Any

import gpucomm
from gpucomm._base import settings
from gpucomm._base.errors import GpucommError
from gpucomm._cli import failure, job, launch, launched, machine, output
from gpucomm._cli.bench import arrays
from gpucomm._cli.bench.options import seconds_above_zero
from gpucomm._cli.doctor import cures, launcher, summary, surroundings
from gpucomm._cli.doctor.findings import FAILED, Attempt, Finding, Link, Rank
from gpucomm._cli.doctor.watchdog import Watchdog

if TYPE_CHECKING:
    from mpi4py import MPI

# Those of a job besides its rounds, and one for the launcher.
_OTHER_STEPS = 8
_WRAP_CURE = (
    "give every rank the same gpucomm and the same settings (srun --export=ALL; Open MPI's "
    "mpiexec -x NAME)"
)
_HANG_CURE = (
    "if the machine is only slow, raise --timeout; else check that the ranks can reach each other "
    "with a plain MPI program, and run again with GPUCOMM_LOG=debug"
)


def configure(parser: argparse.ArgumentParser) -> None:
    job.add_ranks_option(parser)
    arrays.add_option(parser)
    parser.add_argument(
        "--timeout",
        type=seconds_above_zero,
        default=60,
        metavar="SECONDS",
        help="after how long one step counts as hung (%(default)s)",
    )
    output.add_json_option(parser)
    parser.set_defaults(run=lambda options: _Examination(options).run())


class _Examination:
    def __init__(self, options: argparse.Namespace) -> None:
        self._options = options
        self._dog = Watchdog(options.timeout, self._report_hang)
        self._leads = launcher.is_first_process()
        self._software: dict[str, Any] = {}
        self._ranks: list[Rank] = []
        self._links: list[Link] = []
        self._services: dict[str, list[Attempt]] = {}

    def run(self) -> int:
        try:
            self._dog.begin("starting the driver and MPI")
            arrays.require(self._options.array)
            self._software = machine.describe_software()
            return self._join_job() if launched.in_job() else self._start_job()
        finally:
            self._dog.end()

    def _start_job(self) -> int:
        try:
            ranks = job.ranks_to_start(self._options)
        except GpucommError:
            ranks = self._options.ranks or 2  # they will say why they have no GPU
        self._dog.end()
        patience = (ranks + _OTHER_STEPS) * self._options.timeout + 10
        command = ["-m", "gpucomm", *self._options.arguments]
        try:
            environment = job.own_job_environment()
            return launch.run_ranks(ranks, command, environment=environment, timeout=patience)
        except subprocess.TimeoutExpired:
            text = f"{launch.find_mpiexec()} did not finish in {patience:g} s"
            return self._conclude(Finding("hang", text, launcher.cure()))

    def _join_job(self) -> int:
        if suspicion := launcher.suspicion():
            # Any rank may be the first to abort, so each of them speaks.
            sys.stderr.write(f"gpucomm: if MPI fails now, {suspicion.text}; {suspicion.cure}\n")
            self._write_json([suspicion])
            failure.pause_before_abort()
        mpi = machine.load_mpi()
        mpi.Init_thread(mpi.THREAD_MULTIPLE)
        world = mpi.COMM_WORLD
        with job.aborting_on_error(world):
            obstacle = launcher.mismatch(world.size) or self._meet(world)
            if obstacle is None:
                self._try_every_pair(world)
                self._try_services(world)
            status = self._conclude(obstacle)
        self._dog.begin("ending MPI")
        mpi.Finalize()
        return status

    def _meet(self, world: "MPI.Intracomm") -> Finding | None:
        """Returns what keeps the ranks from exchanging any message, if anything does."""
        self._leads = world.rank == 0
        self._dog.begin("finding each rank's GPU")
        self._ranks = world.allgather(surroundings.describe(world))
        has_driver = self._software["cuda"] is not None
        self._say(
            "gpucomm doctor",
            machine.driver_line(self._software) if has_driver else "Driver: none",
            f"MPI: {self._software['mpi']}, through mpi4py {self._software['mpi4py']}",
            *summary.rank_lines(self._ranks),
            "",
        )
        self._dog.begin("wrapping a communicator")
        try:
            gpucomm.wrap(world.Dup())
        except GpucommError as error:  # it raises on every rank or on none
            return Finding(FAILED, f"wrap failed: {error}", _WRAP_CURE)
        return None

    def _try_every_pair(self, world: "MPI.Intracomm") -> None:
        from gpucomm._cli.doctor.probe import Prober  # it needs MPI

        self._dog.begin("setting up buffers and a communicator for each route")
        prober = Prober(world, self._ranks, self._options.array, self._dog)
        # In each round every rank has one partner, and it meets each rank once, itself included.
        for number in range(world.size):
            step = f"round {number + 1} of {world.size}"
            self._dog.begin(step)
            if self._leads and job.has_terminal():
                print(step, end="\r", flush=True)
            low, high = sorted((world.rank, (number - world.rank) % world.size))
            links = [prober.examine(*ends) for ends in dict.fromkeys([(low, high), (high, low)])]
            self._dog.doing = f"waiting for the other ranks' {step}"
            sent = next(link for link in links if link.source == world.rank)
            self._links += world.gather(sent) or []
            world.Barrier()
        self._links.sort(key=lambda link: (link.source, link.dest))
        if self._leads:
            self._say(*summary.route_lines(self._links, world.size), "")

    def _try_services(self, world: "MPI.Intracomm") -> None:
        from gpucomm._cli.doctor import services  # it needs MPI

        # They would fail for the same cause, and bury it.
        if world.bcast(any(finding.is_problem for finding in self._findings())):
            return
        trials = {"collective": services.try_collective, "sharing": services.try_sharing}
        for name, trial in trials.items():
            self._dog.begin(f"the trial of {name}")
            self._services[name] = world.allgather(trial(world, self._ranks))
        self._say(*summary.service_lines(self._services), "")

    def _findings(self) -> list[Finding]:
        return [
            *cures.of_ranks(self._ranks),
            *cures.of_links(self._links, self._ranks),
            *cures.of_services(self._services, self._ranks),
        ]

    def _conclude(self, interruption: Finding | None) -> int:
        """Reports what is known so far, and returns the exit status, which rank 0 gives."""
        if not self._leads:
            return 0  # a launcher may end the job at the first failure, before rank 0 has spoken
        findings = self._findings() + ([interruption] if interruption else [])
        for finding in sorted(findings, key=lambda finding: finding.is_problem):
            self._say(*summary.finding_lines(finding), "")
        self._say(summary.verdict(findings))
        self._write_json(findings)
        return int(any(finding.is_problem for finding in findings))

    def _report_hang(self, text: str) -> None:
        if self._leads:
            self._conclude(Finding("hang", text, _HANG_CURE))
            return
        if not text.startswith("waiting"):
            sys.stderr.write(f"gpucomm: {text}\n")
        time.sleep(3)  # rank 0 is to report before the job ends

    def _say(self, *lines: str) -> None:
        if self._leads:
            output.say(*(line.rstrip(" ") for line in lines))

    def _write_json(self, findings: list[Finding]) -> None:
        results = {
            "ok": not any(finding.is_problem for finding in findings),
            **self._software,
            "array": self._options.array,
            "settings": {setting.name: setting.text for setting in settings.TABLE},
            "ranks": list(map(dataclasses.asdict, self._ranks)),
            "links": list(map(dataclasses.asdict, self._links)),
            **{name: list(map(dataclasses.asdict, it)) for name, it in self._services.items()},
            "findings": [dataclasses.asdict(f) | {"is_problem": f.is_problem} for f in findings],
        }
        output.write_json(self._options.json, results)
