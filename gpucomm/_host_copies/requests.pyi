from mpi4py import MPI

from gpucomm._host_copies.copies import HostCopy
from gpucomm._progress.api import Pending

def watch(
    request: MPI.Request,
    own: MPI.Request,
    copies: list[HostCopy],
    *,
    is_receive: bool,
    is_of_file: bool,
) -> Pending: ...
