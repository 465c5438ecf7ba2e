"""Starts MPI ranks on this machine."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO

from gpucomm._base.errors import GpucommError

# Open MPI refuses root, and more ranks than cores, and binds each rank's threads to one core.
# Other launchers ignore these.
_OPEN_MPI_DEFAULTS = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
}


def find_mpiexec() -> str:
    """The launcher of the MPI that mpi4py will load, sought in the order that mpi4py follows."""
    folders = [sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)]
    library = Path(os.environ.get("MPI4PY_LIBMPI", "").split(os.pathsep)[0])
    if library.is_absolute():
        folders.insert(0, str((library if library.is_dir() else library.parent).parent / "bin"))
    launcher = shutil.which("mpiexec", path=os.pathsep.join(folders))
    if launcher is None:
        raise GpucommError("no mpiexec was found: load your MPI, or run 'pip install mpich'")
    return launcher


@contextlib.contextmanager
def started_ranks(
    count: int,
    arguments: Sequence[str],
    *,
    environment: Mapping[str, str] | None = None,
    output: IO[bytes] | None = None,
    launcher: Sequence[str] | None = None,
) -> Iterator["subprocess.Popen[bytes]"]:
    """``python *arguments`` on `count` ranks, ended on leaving. `environment` adds to ours.

    A `launcher` is a command that decides the count by itself.
    """
    job = subprocess.Popen(
        [*(launcher or [find_mpiexec(), "-n", str(count)]), sys.executable, *arguments],
        env={**_OPEN_MPI_DEFAULTS, **os.environ, **(environment or {})},
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=output,
    )
    try:
        yield job
    finally:
        # Launchers pass SIGTERM on to their ranks; SIGKILL alone would orphan them.
        for ending in (signal.SIGTERM, signal.SIGKILL):
            job.send_signal(ending)
            with contextlib.suppress(subprocess.TimeoutExpired):
                job.wait(5)


def run_ranks(
    count: int,
    arguments: Sequence[str],
    *,
    environment: Mapping[str, str] | None = None,
    timeout: float | None = None,
) -> int:
    """The job's exit status. Raises `subprocess.TimeoutExpired` after ending the job."""
    with started_ranks(count, arguments, environment=environment) as job:
        return job.wait(timeout)
