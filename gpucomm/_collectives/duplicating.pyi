from mpi4py import MPI

from gpucomm._p2p.comm_view import Endpoint
from gpucomm._p2p.legs import Pending

def must_hold_back(endpoint: Endpoint, info: MPI.Info | None) -> bool: ...
def await_idups(endpoint: Endpoint) -> None: ...
def attach_when_made(
    request: MPI.Request,
    parent: Endpoint,
    child: Endpoint,
    comm: MPI.Comm,
    making: MPI.Request | None,
    info: MPI.Info | None,
) -> Pending: ...
def start_held_barrier(request: MPI.Request, endpoint: Endpoint) -> Pending: ...
