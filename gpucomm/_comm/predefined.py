"""What a pickle of COMM_WORLD or COMM_SELF names, in stored format 1."""

from gpucomm._mpi.loading import import_mpi


def predefined(name: str) -> object:
    return getattr(import_mpi(), name)
