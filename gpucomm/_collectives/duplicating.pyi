from mpi4py import MPI

from gpucomm._p2p.api import CommState, CommView
from gpucomm._progress.api import Pending

def must_hold_back(comm_view: CommView, info: MPI.Info | None) -> bool: ...
def await_idups(comm_view: CommView) -> None: ...
def attach_when_made(
    request: MPI.Request,
    parent: CommView,
    child: CommState,
    mpi_comm: MPI.Comm,
    making: MPI.Request | None,
    info: MPI.Info | None,
) -> Pending: ...
def start_held_barrier(request: MPI.Request, comm_view: CommView) -> Pending: ...
def await_earlier_collectives(comm_view: CommView) -> None: ...
