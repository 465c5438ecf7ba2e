from mpi4py import MPI

from gpucomm._transport.endpoint import Endpoint, Pending

def attach_when_made(
    request: MPI.Request, parent: Endpoint, child: Endpoint, comm: MPI.Comm, making: MPI.Request
) -> Pending: ...
