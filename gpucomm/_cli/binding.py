"""Gives each rank on a node a GPU of its own, by hiding the others."""

import os
import subprocess
import sys

from gpucomm._base.errors import GpucommError
from gpucomm._cli import launched

# Slurm's is last, since the ranks of an mpiexec inside an allocation inherit their daemon's.
_LOCAL_RANK_VARIABLES = (
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "MPI_LOCALRANKID",
    "MV2_COMM_WORLD_LOCAL_RANK",
    "PALS_LOCAL_RANKID",
    "FLUX_TASK_LOCAL_ID",
    "SLURM_LOCALID",
)
_COUNT_DEVICES = """
from gpucomm._cli import failure, machine
try:
    print(len(machine.require_devices()))
except failure.EXPECTED as error:
    raise SystemExit(error)
"""


def _local_rank() -> int:
    for name in _LOCAL_RANK_VARIABLES:
        if os.environ.get(name, "").isdecimal():
            return int(os.environ[name])
    if launched.in_job():
        raise GpucommError(
            f"--bind-gpu needs the rank on the node, but none of {', '.join(_LOCAL_RANK_VARIABLES)}"
            " gives it: call gpucomm.cuda.set_device in the program"
        )
    return 0


def _visible_gpus() -> list[str]:
    # In another process, since CUDA reads CUDA_VISIBLE_DEVICES once, as it starts.
    child = subprocess.run([sys.executable, "-c", _COUNT_DEVICES], capture_output=True, text=True)
    if child.returncode:
        raise GpucommError(f"--bind-gpu finds no GPU: {child.stderr}")
    count, listed = int(child.stdout.split()[-1]), os.environ.get("CUDA_VISIBLE_DEVICES")
    return listed.split(",")[:count] if listed else [str(ordinal) for ordinal in range(count)]


def bind_gpu() -> None:
    """Before CUDA starts in this process. The memory of a hidden GPU can still be opened."""
    rank, gpus = _local_rank(), _visible_gpus()
    os.environ["CUDA_VISIBLE_DEVICES"] = gpus[rank % len(gpus)].strip()
