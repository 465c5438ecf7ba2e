from typing import final

from mpi4py import MPI

from gpucomm._mpi.collectives import KINDS as KINDS

@final
class Method: ...

def neighbors_of(comm: MPI.Comm) -> tuple[list[int], list[int]]: ...

# The methods have the signatures of mpi4py's, which the communicator classes inherit.
class Collectives:
    __slots__ = ()

class NeighborCollectives:
    __slots__ = ()
