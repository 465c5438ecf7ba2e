"""The Python objects that stand for one wrapped communicator."""

import threading
import weakref

from mpi4py import MPI

from gpucomm._base.errors import GpucommError
from gpucomm._transport.endpoint import Endpoint, existing_endpoint


class Family:
    """Shared by every view of a communicator, so that freeing one can invalidate them all."""

    def __init__(self) -> None:
        self.members: weakref.WeakValueDictionary[int, MPI.Comm] = weakref.WeakValueDictionary()
        # The scratch of its collectives in flight, from the least recently taken on.
        self.loans: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()
        self.edges: object = None  # of its topology, once a neighbour collective has needed them

    def add(self, comm: MPI.Comm) -> None:
        self.members[id(comm)] = comm


_families: weakref.WeakValueDictionary[bytes, Family] = weakref.WeakValueDictionary()
_lock = threading.Lock()


def family_of(identity: bytes) -> Family:
    created = Family()
    with _lock:
        return _families.setdefault(identity, created)


def find_endpoint(comm: MPI.Comm) -> Endpoint:
    """For an object that was made by calling the class, and so has no endpoint yet."""
    if not comm:
        raise MPI.Exception(MPI.ERR_COMM)
    endpoint = existing_endpoint(comm, family_of)
    if endpoint is None:
        raise GpucommError("this communicator is not wrapped: call gpucomm.wrap on every rank")
    endpoint.family.add(comm)
    return endpoint
