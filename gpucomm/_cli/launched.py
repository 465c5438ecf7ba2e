"""This process as one that a launcher has started."""

import contextlib
import os
import signal
import sys

from gpucomm._base.errors import GpucommError
from gpucomm._cli import failure
from gpucomm._mpi.loading import import_mpi

OWN_JOB = "_GPUCOMM_OWN_JOB"
_RANK_VARIABLES = (OWN_JOB, "PMI_RANK", "PMIX_RANK", "OMPI_COMM_WORLD_RANK", "PALS_RANKID")
_SECONDS_TO_JOIN = 15


def in_job() -> bool:
    srun_tasks = os.environ.get("SLURM_STEP_NUM_TASKS", "1")
    return srun_tasks != "1" or any(name in os.environ for name in _RANK_VARIABLES)


def end_job() -> None:
    """For a rank that has failed and said why. Most launchers let the others wait in MPI_Init."""
    if not in_job() or failure.command() == "info":
        return
    failure.pause_before_abort()
    # The others may never start MPI. Death by a signal is what ends an mpiexec's job then.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(_SECONDS_TO_JOIN)
    with contextlib.suppress(GpucommError):  # with no MPI here, nobody waits in it
        mpi = import_mpi()
        if not mpi.Is_initialized():
            mpi.Init()
        if not mpi.Is_finalized():
            mpi.COMM_WORLD.Abort(1)
    signal.alarm(0)


def end_job_if_uncaught() -> None:
    """For `atexit`. Python keeps the exception that has ended the program."""
    if hasattr(sys, "last_value"):
        end_job()
