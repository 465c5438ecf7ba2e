from typing import final

from mpi4py import MPI

from gpucomm._mpi.collectives import KINDS as KINDS

@final
class Method: ...

def neighbors_of(comm: MPI.Comm) -> tuple[list[int], list[int]]: ...

# Its methods are for mpi4py's communicators, and have their signatures.
class Collectives: ...
