# Its methods are for mpi4py's communicators, and have their signatures.
class PointToPoint: ...

# Its methods are for mpi4py's communicators, and have their signatures.
