from mpi4py import MPI

from gpucomm._transport.endpoint import Endpoint
from gpucomm._transport.legs import Pending

def attach_when_made(
    request: MPI.Request, parent: Endpoint, child: Endpoint, comm: MPI.Comm, making: MPI.Request
) -> Pending: ...
