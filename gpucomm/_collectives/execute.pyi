from mpi4py import MPI

from gpucomm._p2p.comm_view import CommView

def start_broadcast(comm_view: CommView, buf: object, root: int) -> MPI.Request: ...

from typing import final

@final
class SharedScratch: ...
