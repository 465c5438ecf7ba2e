# The methods have the signatures of mpi4py's, which the communicator classes inherit.
class Collectives:
    __slots__ = ()

class NeighborCollectives:
    __slots__ = ()
