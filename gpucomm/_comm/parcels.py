"""Objects that hold device arrays.

The message is the pickle of a call to `open_parcel`, so whoever unpickles it, mpi4py's own
`waitall` included, fetches the arrays. They travel on the private communicator, from snapshots
that nobody waits for.
"""

import pickle
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from mpi4py import MPI

from gpucomm._base import log, settings
from gpucomm._base.errors import GpucommError, TransferError
from gpucomm._comm import pickling, snapshots
from gpucomm._comm.array_kinds import KINDS, Kind, Room, Snapshot
from gpucomm._comm.attachments import send_attachment
from gpucomm._comm.family import find_mailbox
from gpucomm._comm.mailbox import Mailbox
from gpucomm._comm.request import Request
from gpucomm._message.own_memory import scrap

# Each receive that is posted reserves address space.
ARRAYS_AT_ONCE = 64


class Call(NamedTuple):
    """Unpickles as the result of the call."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return self.function, self.arguments


class Attachment(NamedTuple):
    spec: object
    dest: int
    tag: int


def _snapshot(kind: Kind, array: Any, view_stream: int) -> Snapshot:
    place = kind.place(array) if view_stream else None
    if place is None:
        return kind.snapshot(array)
    address, own_stream = place
    snapshots.make_wait(address, own_stream, view_stream)
    snapshot = kind.snapshot(array)
    snapshots.make_wait(address, view_stream, own_stream)
    return snapshot


class Parcel:
    """A pickled object, and snapshots of its arrays."""

    def __init__(self, data: bytes, arrays: pickling.Arrays, view_stream: int) -> None:
        self.data = data
        self.snapshots = [_snapshot(kind, array, view_stream) for kind, array in arrays]
        self.sizes = [snapshot.size for snapshot in self.snapshots]
        # Pickled apart, so that a type which the receiver lacks fails only inside `open_parcel`.
        self.outlines = pickle.dumps(
            [(kind.name, it.outline) for (kind, _), it in zip(arrays, self.snapshots, strict=True)]
        )

    @property
    def is_large(self) -> bool:
        return sum(self.sizes) > settings.INLINE_LIMIT

    def address(self, mailbox: Mailbox, dests: Sequence[int]) -> tuple[bytes, list[Attachment]]:
        """The message for those ranks, and what must be sent beside it."""
        count = len(self.sizes)
        labels = [(dest, mailbox.issue(dest, count).start) for dest in dests]
        origin = (mailbox.endpoint.identity, mailbox.endpoint.rank)
        contents = (self.sizes, self.outlines, self.data)
        message = MPI.pickle.dumps(Call(open_parcel, (*origin, labels, *contents)))
        # Largest first, since that is the one for which there may be no route.
        numbers = sorted(range(count), key=lambda number: -self.sizes[number])
        return message, [
            Attachment(
                (self.snapshots[number].memory, MPI.BYTE), dest, mailbox.tag_of(first + number)
            )
            for number in numbers
            if self.sizes[number]
            for dest, first in labels
        ]


def dispatch(
    identity: bytes, dest: int, data: bytes, arrays: pickling.Arrays, view_stream: int
) -> tuple[bytes, bool]:
    """Starts sending the arrays. Returns the message, and whether they pass the inline limit."""
    mailbox = find_mailbox(identity)
    assert mailbox is not None
    parcel = Parcel(data, arrays, view_stream)
    message, attachments = parcel.address(mailbox, [dest])
    for number, attachment in enumerate(attachments):
        try:
            send_attachment(mailbox.endpoint, *attachment)
        except GpucommError as error:
            if number == 0:
                raise
            # The earlier ones are released only if the receiver gets the message.
            log.warning(f"an array of an object cannot be sent to rank {dest}: {error}")
            send_attachment(mailbox.endpoint, scrap(0), dest, attachment.tag)
    return message, parcel.is_large


class _Transfer(NamedTuple):
    number: int
    tag: int
    size: int


def _discard(mailbox: Mailbox, source: int, transfers: Sequence[_Transfer]) -> None:
    """Lets the sender release its snapshots."""
    for transfer in transfers:
        # An inline message must fit, or Open MPI overruns; a larger one is cut short by us.
        room = scrap(min(transfer.size, settings.INLINE_LIMIT))
        try:
            mailbox.endpoint.receive(room, source, transfer.tag, None)
        except (MPI.Exception, GpucommError):
            continue


def _fetch(mailbox: Mailbox, source: int, waiting: list[_Transfer], rooms: list[Room]) -> None:
    """Takes each transfer off the end of `waiting` once its receive is posted."""
    while waiting:
        requests: list[Request] = []
        statuses: list[MPI.Status] = []
        try:
            while waiting and len(requests) < ARRAYS_AT_ONCE:
                request, spec = Request(), (rooms[waiting[-1].number].memory, MPI.BYTE)
                request._pending = mailbox.endpoint.ireceive(request, spec, source, waiting[-1].tag)
                requests.append(request)
                waiting.pop()
        finally:
            Request.Waitall(requests, statuses)
        if any(status.Get_count() == 0 for status in statuses):
            raise TransferError(f"rank {source} could not send the device arrays of an object")


def make_rooms(outlines: bytes) -> list[Room]:
    return [KINDS[name].make_room(*outline) for name, outline in pickle.loads(outlines)]


def _claim(
    identity: bytes, source: int, labels: list[tuple[int, int]], count: int
) -> tuple[Mailbox, range]:
    mailbox = None if MPI.Is_finalized() else find_mailbox(identity)
    if mailbox is None:
        cause = "its communicator has been freed, or is not one that this process has wrapped"
    else:
        rank = mailbox.endpoint.rank
        cause = f"they were sent to rank {labels[0][0]}, and this is rank {rank}"
        for tickets in (range(first, first + count) for dest, first in labels if dest == rank):
            if mailbox.redeem(source, tickets):
                return mailbox, tickets
            cause = "the message has been unpickled before"
    raise TransferError(f"cannot fetch the device arrays of an object from rank {source}: {cause}")


def open_parcel(
    identity: bytes,
    source: int,
    labels: list[tuple[int, int]],
    sizes: list[int],
    outlines: bytes,
    data: bytes,
) -> Any:
    """Pickles name this function. A label is a rank, and the first ticket of one copy for it."""
    mailbox, tickets = _claim(identity, source, labels, len(sizes))
    waiting = [
        _Transfer(number, mailbox.tag_of(tickets[number]), size)
        for number, size in enumerate(sizes)
        if size
    ][::-1]
    try:
        rooms = make_rooms(outlines)
        _fetch(mailbox, source, waiting, rooms)
    finally:
        _discard(mailbox, source, waiting)
    return pickling.loads(data, [room.finish() for room in rooms])
