from typing import final

from mpi4py import MPI

from gpucomm._p2p.api import CommView

def start_broadcast(comm_view: CommView, buf: object, root: int) -> MPI.Request: ...

@final
class SharedScratch: ...
