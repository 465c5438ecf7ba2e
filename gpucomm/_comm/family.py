"""The Python objects that stand for one wrapped communicator, and the list of open ones."""

import weakref

from mpi4py import MPI

from gpucomm._comm import handles
from gpucomm._comm.mailbox import Mailbox
from gpucomm._p2p.comm_view import Endpoint


class Family:
    """Shared by every view of a communicator, so that freeing one can invalidate them all."""

    def __init__(self) -> None:
        self.members: weakref.WeakValueDictionary[int, MPI.Comm] = weakref.WeakValueDictionary()
        # The scratch of its collectives in flight, from the least recently taken on.
        self.loans: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()
        self.edges: object = None  # of its topology, once a neighbour collective has needed them

    def add(self, comm: MPI.Comm) -> None:
        self.members[id(comm)] = comm


_open: dict[bytes, Mailbox] = {}
_mailboxes: weakref.WeakValueDictionary[bytes, Mailbox] = weakref.WeakValueDictionary()


def register(comm: MPI.Comm, endpoint: Endpoint) -> None:
    """From here on, every object with this handle has that endpoint."""
    # A communicator that C code frees does not pass `unregister`.
    for other in every_endpoint():
        if other.is_closed:
            unregister(other)
    _open[endpoint.identity] = _mailboxes[endpoint.identity] = Mailbox(endpoint)
    endpoint.family.add(comm)
    handles.register(comm, endpoint)


def unregister(endpoint: Endpoint) -> None:
    _open.pop(endpoint.identity, None)


def find_mailbox(identity: bytes) -> Mailbox | None:
    return _open.get(identity) or _mailboxes.get(identity)


def every_endpoint() -> list[Endpoint]:
    """One for each open communicator, whether or not the program still has an object for it."""
    return [mailbox.endpoint for mailbox in _open.copy().values()]
