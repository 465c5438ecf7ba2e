from mpi4py import MPI

def neighbors_of(comm: MPI.Comm) -> tuple[list[int], list[int]]: ...

# The methods have the signatures of mpi4py's, which the communicator classes inherit.
class Collectives:
    __slots__ = ()

class NeighborCollectives:
    __slots__ = ()
