"""The Python objects that stand for one wrapped communicator, and the list of open ones."""

import threading
import weakref

from mpi4py import MPI

from gpucomm._base.errors import GpucommError
from gpucomm._comm.mailbox import Mailbox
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
_open: dict[bytes, Mailbox] = {}
_mailboxes: weakref.WeakValueDictionary[bytes, Mailbox] = weakref.WeakValueDictionary()


def family_of(identity: bytes) -> Family:
    created = Family()
    with _lock:
        return _families.setdefault(identity, created)


def find_endpoint(comm: MPI.Comm) -> Endpoint:
    """For an object that has no endpoint yet, such as one that mpi4py's own `Dup` made."""
    if not comm:
        raise MPI.Exception(MPI.ERR_COMM)
    endpoint = existing_endpoint(comm, family_of)
    if endpoint is None:
        raise GpucommError("this communicator is not wrapped: call gpucomm.wrap on every rank")
    endpoint.family.add(comm)
    return endpoint


def register(endpoint: Endpoint) -> None:
    """For a communicator's first endpoint; a later one changes nothing."""
    if endpoint.identity in _mailboxes:
        return
    # A communicator that is freed through its plain handle does not pass `unregister`.
    for other in every_endpoint():
        if other.is_closed:
            unregister(other)
    _open[endpoint.identity] = _mailboxes[endpoint.identity] = Mailbox(endpoint)


def unregister(endpoint: Endpoint) -> None:
    _open.pop(endpoint.identity, None)


def find_mailbox(identity: bytes) -> Mailbox | None:
    return _open.get(identity) or _mailboxes.get(identity)


def first_endpoint(endpoint: Endpoint) -> Endpoint:
    """That of the open communicator itself, where `endpoint` may be a view's."""
    return _open[endpoint.identity].public


def every_endpoint() -> list[Endpoint]:
    """One for each open communicator, whether or not the program still has an object for it."""
    return [mailbox.endpoint for mailbox in _open.copy().values()]
