"""Notices a launcher that belongs to another MPI than the one that mpi4py loads."""

import os

from gpucomm._base.errors import GpucommError
from gpucomm._cli import launch, machine
from gpucomm._cli.doctor.findings import Finding

# The variables that hold a job's size and a process's rank, and who sets them. An mpiexec may
# run inside a Slurm step, so Slurm comes last.
_LAUNCHERS = (
    ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "Open MPI's mpiexec"),
    ("PMI_SIZE", "PMI_RANK", "a PMI launcher (MPICH's mpiexec is one)"),
    ("SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "Slurm's srun"),
)


def _launcher() -> tuple[int, int, str]:
    for size, rank, name in _LAUNCHERS:
        if os.environ.get(size, "").isdecimal() and os.environ.get(rank, "").isdecimal():
            return int(os.environ[size]), int(os.environ[rank]), name
    return 1, 0, "an unknown launcher"


def is_first_process() -> bool:
    return _launcher()[1] == 0


def cure() -> str:
    try:
        own = f" ({launch.find_mpiexec()} is the likeliest)"
    except GpucommError:
        own = ""
    return (
        f"start the job with the mpiexec of {machine.mpi_name()}{own}, or set MPI4PY_LIBMPI to "
        "the library of the launcher's MPI; with srun, pick --mpi=pmix for Open MPI and "
        "--mpi=pmi2 for MPICH"
    )


def suspicion() -> Finding | None:
    """Before MPI starts, since MPICH aborts there under Open MPI's launcher unless it has PMIx."""
    if "OMPI_COMM_WORLD_SIZE" not in os.environ or not machine.mpi_name().startswith("MPICH"):
        return None
    cause = f"Open MPI's mpiexec started this job, but mpi4py loads {machine.mpi_name()}"
    return Finding("launcher", f"the launcher belongs to another MPI: {cause}", cure())


def mismatch(world_size: int) -> Finding | None:
    """Under most foreign launchers, each process becomes a job of its own."""
    started, _, name = _launcher()
    if world_size > 1 or started == 1:
        return None
    cause = f"{name} started {started} processes, but {machine.mpi_name()} sees each one alone"
    return Finding("launcher", f"the launcher belongs to another MPI: {cause}", cure())
