from collections.abc import Callable
from typing import Any

from mpi4py import MPI

from gpucomm._p2p.api import CommState

def wrap_subset(
    parent: CommState, comm: MPI.Comm, copy: Callable[[MPI.Comm], MPI.Comm]
) -> None: ...
def split(
    original: Callable[..., Any], parent: MPI.Comm, /, color: int = 0, key: int = 0
) -> MPI.Comm: ...
def release(original: Callable[..., Any], comm: MPI.Comm, /) -> None: ...
