"""Importing this wraps COMM_WORLD and COMM_SELF, or has `Init` do so. That is collective."""

import contextlib
import sys

from mpi4py import MPI

from gpucomm._comm import classes
from gpucomm._comm.constructors import leave_unwrapped, wrap_if_possible
from gpucomm._comm.entry import entry
from gpucomm._mpi import originals


def _has_pool_of_workers() -> bool:
    """Under `python -m mpi4py.futures`, one rank runs the program while the others serve it."""
    return getattr(sys.modules.get("mpi4py.futures._core"), "SharedPool", None) is not None


def _wrap_predefined() -> None:
    (leave_unwrapped if _has_pool_of_workers() else _wrap_watched)(MPI.COMM_WORLD)
    _wrap_watched(MPI.COMM_SELF)
    if _has_pool_of_workers():  # whose own communicator is older than this import
        with contextlib.suppress(RuntimeError):
            leave_unwrapped(sys.modules["mpi4py.futures"].get_comm_workers())


def _init_thread(required: int = MPI.THREAD_MULTIPLE) -> int:
    provided = originals.functions.Init_thread(max(required, MPI.THREAD_MULTIPLE))
    _wrap_predefined()
    return provided


def _init() -> None:
    _init_thread()


_wrap_watched = entry(wrap_if_possible, like=classes.wrap, is_watched=True)
MPI.Init = entry(_init, like=MPI.Init)
MPI.Init_thread = entry(_init_thread, like=MPI.Init_thread)
_wrap_predefined()
