"""Wraps COMM_WORLD as the program imports `mpi4py.MPI`, and no sooner: its `mpi4py.rc` counts."""

import importlib
import sys
from types import ModuleType

import mpi4py

from gpucomm._base.errors import GpucommError


class _Package(ModuleType):
    def __setattr__(self, name: str, value: object) -> None:
        """The import system sets "MPI" once it has loaded that, by any form of import."""
        super().__setattr__(name, value)
        if name == "MPI":
            super().__setattr__("__class__", ModuleType)
            importlib.import_module("gpucomm._facade.world")


def install() -> None:
    """From now on, the import of `mpi4py.MPI` wraps COMM_WORLD, as under `gpucomm run`."""
    module = sys.modules.get("mpi4py.MPI")
    if module and module.Is_initialized() and "gpucomm._facade.world" not in sys.modules:
        raise GpucommError(
            "mpi4py.MPI was imported before gpucomm.install(), so a library may already hold "
            "communicators that would not take device buffers: restart, and call it first. If no "
            "communicator has been made yet, run 'from gpucomm import MPI' on every rank instead"
        )
    wrap_on_import()


def wrap_on_import() -> None:
    mpi4py.__class__ = _Package
    if "mpi4py.MPI" in sys.modules:
        setattr(mpi4py, "MPI", sys.modules["mpi4py.MPI"])  # noqa: B010
