"""Objects that hold device arrays.

The message is the pickle of a call to `load_pickled_object`, so whoever unpickles it, mpi4py's own
`waitall` included, fetches the arrays. They travel on the private communicator, from snapshots
that nobody waits for.
"""

import pickle
import struct
import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from mpi4py import MPI

from gpucomm._base import log, settings
from gpucomm._base.errors import GpucommError, TransferError
from gpucomm._base.signals import uninterrupted
from gpucomm._message.message import scrap
from gpucomm._objects import pickling, snapshots
from gpucomm._objects.array_kinds import KINDS, Kind, Room, Snapshot
from gpucomm._p2p.api import (
    CommState,
    has_room_for_snapshots,
    receive_out_of_band,
    send_out_of_band,
    state_by_identity,
)

# Each receive that is posted reserves address space.
ARRAYS_AT_ONCE = 64
_LABEL_FIELDS = struct.Struct("<16siiqi")
LABEL_SIZE = _LABEL_FIELDS.size + 4


class PickledCall(NamedTuple):
    """Unpickles as the result of the call."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return self.function, self.arguments


class OutOfBandBuffer(NamedTuple):
    spec: object
    size: int
    dest: int
    sequence_number: int


class _Label(NamedTuple):
    """Of one copy of an object's arrays. Its bytes can be found in a pickle that is not loaded."""

    identity: bytes
    source: int
    dest: int
    first: int  # sequence number
    arrays: int  # that have bytes

    def to_bytes(self) -> bytes:
        fields = _LABEL_FIELDS.pack(*self)
        return fields + zlib.crc32(fields).to_bytes(4, "little")

    @classmethod
    def from_bytes(cls, data: bytes) -> "_Label":
        return cls(*_LABEL_FIELDS.unpack_from(data))

    def redeem(self, state: CommState) -> bool:
        return state.sequence_numbers.redeem(
            self.source, range(self.first, self.first + max(self.arrays, 1))
        )


def _snapshot(kind: Kind, array: Any, view_stream: int) -> Snapshot:
    place = kind.place(array) if view_stream else None
    if place is None:
        return kind.snapshot(array)
    address, own_stream = place
    snapshots.make_wait(address, own_stream, view_stream)
    snapshot = kind.snapshot(array)
    snapshots.make_wait(address, view_stream, own_stream)
    return snapshot


class PickledObject:
    """A pickled object, and snapshots of its arrays."""

    def __init__(self, data: bytes, arrays: pickling.Arrays, view_stream: int) -> None:
        self.data = data
        self.snapshots = [_snapshot(kind, array, view_stream) for kind, array in arrays]
        self.sizes = [snapshot.size for snapshot in self.snapshots]
        # Pickled apart, so that a type which the receiver lacks fails only inside
        # `load_pickled_object`.
        self.outlines = pickle.dumps(
            [(kind.name, it.outline) for (kind, _), it in zip(arrays, self.snapshots, strict=True)]
        )
        # As a large pickle does, for the receive. Else snapshots could fill the GPU, and so there
        # must be room for the next such object too.
        self.must_wait = sum(self.sizes) > settings.INLINE_LIMIT or not has_room_for_snapshots(
            2 * self.sizes
        )

    def address(
        self, state: CommState, dests: Sequence[int]
    ) -> tuple[bytes, list[OutOfBandBuffer]]:
        """The message for those ranks, and what must be sent beside it."""
        sent = [snapshot for snapshot in self.snapshots if snapshot.size]
        origin = (state.identity, state.rank)
        labels = [
            _Label(
                *origin,
                dest,
                state.sequence_numbers.issue(dest, max(len(sent), 1)).start,
                len(sent),
            )
            for dest in dests
        ]
        contents = ([label.to_bytes() for label in labels], self.sizes, self.outlines, self.data)
        buffers = [
            OutOfBandBuffer((it.memory, MPI.BYTE), it.size, label.dest, label.first + i)
            for i, it in enumerate(sent)
            for label in labels
        ]
        # Largest first, since that is the one for which there may be no route.
        buffers.sort(key=lambda buffer: -buffer.size)
        return MPI.pickle.dumps(PickledCall(load_pickled_object, contents)), buffers


def dispatch(
    state: CommState, dest: int, data: bytes, arrays: pickling.Arrays, view_stream: int
) -> tuple[bytes, bool]:
    """Starts sending the arrays. Returns the message, and whether its send must wait."""
    pickled = PickledObject(data, arrays, view_stream)
    message, buffers = pickled.address(state, [dest])
    for number, buffer in enumerate(buffers):
        try:
            send_out_of_band(state, *buffer)
        except GpucommError as error:
            if number == 0:
                raise
            # The earlier ones are released only if the receiver gets the message.
            log.warning(f"an array of an object cannot be sent to rank {dest}: {error}")
            send_out_of_band(state, scrap(0), 0, dest, buffer.sequence_number)
    return message, pickled.must_wait


class _Transfer(NamedTuple):
    number: int
    sequence_number: int


def _fetch(state: CommState, source: int, waiting: list[_Transfer], rooms: list[Room]) -> None:
    """Takes each transfer off the end of `waiting` once its receive is posted."""
    while waiting:
        requests: list[MPI.Request] = []
        statuses: list[MPI.Status] = []
        first = waiting[-1].sequence_number
        try:
            while waiting and len(requests) < ARRAYS_AT_ONCE:
                spec, number = (
                    (rooms[waiting[-1].number].memory, MPI.BYTE),
                    waiting[-1].sequence_number,
                )
                requests.append(receive_out_of_band(state, spec, source, number))
                waiting.pop()
        finally:
            state.ask_for_out_of_band(source, first, len(requests))
            MPI.Request.Waitall(requests, statuses)
        if any(status.Get_count() == 0 for status in statuses):
            raise TransferError(f"rank {source} could not send the device arrays of an object")


def make_rooms(outlines: bytes) -> list[Room]:
    return [KINDS[name].make_room(*outline) for name, outline in pickle.loads(outlines)]


def _claim(labels: list[_Label]) -> tuple[CommState, _Label]:
    identity, source, first_dest, *_ = labels[0]
    state = None if MPI.Is_finalized() else state_by_identity(identity)
    if state is None or not state.can_fetch:
        cause = "its communicator has been freed, or is not one that this process has wrapped"
    else:
        rank = state.rank
        cause = f"they were sent to rank {first_dest}, and this is rank {rank}"
        for label in (label for label in labels if label.dest == rank):
            if label.redeem(state):
                return state, label
            cause = "the message has been unpickled before, or its receive ended without that"
    raise TransferError(f"cannot fetch the device arrays of an object from rank {source}: {cause}")


@uninterrupted
def load_pickled_object(labels: list[bytes], sizes: list[int], outlines: bytes, data: bytes) -> Any:
    """Pickles name this function."""
    state, label = _claim([_Label.from_bytes(label) for label in labels])
    hold = state.hold()  # another thread may free the communicator
    numbers = [number for number, size in enumerate(sizes) if size]
    waiting = [_Transfer(n, label.first + i) for i, n in enumerate(numbers)][::-1]
    try:
        rooms = make_rooms(outlines)
        _fetch(state, label.source, waiting, rooms)
    finally:
        for transfer in waiting:
            state.discard_out_of_band(label.source, transfer.sequence_number)
        del hold
    return pickling.loads(data, [room.finish() for room in rooms])


@uninterrupted
def abandon(state: CommState, data: bytes) -> None:
    """Lets the sender release the arrays with this label, unless they have been fetched."""
    label = _Label.from_bytes(data)
    if label.to_bytes() == data and label.dest == state.rank and label.redeem(state):
        for sequence_number in range(label.first, label.first + label.arrays):
            state.discard_out_of_band(label.source, sequence_number)
