"""Imports ``mpi4py.MPI``, or says what to install."""

from importlib import import_module
from types import ModuleType

from gpucomm._base.errors import GpucommError


class NoMpiError(GpucommError, ImportError, RuntimeError):
    """It keeps both classes that mpi4py raises, as a wheel and as a build from source."""


def import_mpi() -> ModuleType:
    try:
        return import_module("mpi4py.MPI")
    except GpucommError:  # under `gpucomm run`, this import runs gpucomm's own code too
        raise
    except (ImportError, RuntimeError) as error:
        cause = str(error).partition("\n")[0]
        raise NoMpiError(
            f"mpi4py has no MPI ({cause}): load your MPI, or run 'pip install mpich'"
        ) from error
