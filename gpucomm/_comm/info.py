"""Tells libraries that a communicator takes device memory, by the info key of MPI 4.1."""

from collections.abc import Callable

from mpi4py import MPI

from gpucomm._comm.handles import state_of
from gpucomm._driver import table as driver
from gpucomm._p2p.api import CommView

_KEY = "mpi_memory_alloc_kinds"


def info_with_cuda(original: Callable[[MPI.Comm], MPI.Info], comm: MPI.Comm, /) -> MPI.Info:
    """Get_info. On a wrapped communicator every rank gets the same answer."""
    info, state = original(comm), state_of(comm)
    has_devices = state.state.has_devices if isinstance(state, CommView) else driver.library()
    kinds = (info.Get(_KEY) or "mpi,system").split(",")
    if has_devices and "cuda" not in kinds:
        info.Set(_KEY, ",".join([*kinds, "cuda"]))
    return info
