"""Wraps COMM_WORLD as the program imports `mpi4py.MPI`, and no sooner: its `mpi4py.rc` counts."""

import importlib
import sys
from types import ModuleType

import mpi4py


class _Package(ModuleType):
    def __setattr__(self, name: str, value: object) -> None:
        """The import system sets "MPI" once it has loaded that, by any form of import."""
        super().__setattr__(name, value)
        if name == "MPI":
            super().__setattr__("__class__", ModuleType)
            importlib.import_module("gpucomm._facade.world")


def install() -> None:
    mpi4py.__class__ = _Package
    if "mpi4py.MPI" in sys.modules:
        setattr(mpi4py, "MPI", sys.modules["mpi4py.MPI"])  # noqa: B010
