"""The arrays of an object that goes to every rank. They travel by `Ibcast`, and so cross the
network once per node. As with a parcel, whoever unpickles the message fetches them.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from mpi4py import MPI

from gpucomm._base.errors import GpucommError, TransferError
from gpucomm._comm.collectives import Collectives
from gpucomm._comm.entry import entry
from gpucomm._comm.family import find_mailbox
from gpucomm._comm.mailbox import Mailbox
from gpucomm._objects import pickling
from gpucomm._objects.pickled_objects import ARRAYS_AT_ONCE, Call, Parcel, make_rooms


def _take_part(
    mailbox: Mailbox, root: int, sizes: list[int], memories: Sequence[object] | None
) -> Exception | None:
    """Returns the first failure. The others need this rank whatever happens, so where it has no
    usable memory it takes part with some on the host."""
    start = partial(vars(Collectives)["Ibcast"], mailbox.public)
    errors: list[Exception] = []
    numbers = [number for number, size in enumerate(sizes) if size]
    for first in range(0, len(numbers), ARRAYS_AT_ONCE):
        requests = []
        for number in numbers[first : first + ARRAYS_AT_ONCE]:
            if memories is not None:
                try:
                    requests.append(start((memories[number], MPI.BYTE), root))
                    continue
                except Exception as error:
                    errors.append(error)
            requests.append(start(np.zeros(sizes[number], np.uint8), root))
        for request in requests:
            try:
                request.Wait()
            except (GpucommError, MPI.Exception) as error:
                errors.append(error)
    root_has_failed = bytearray([bool(errors)])
    vars(Collectives)["Bcast"](mailbox.public, root_has_failed, root)
    if root_has_failed[0]:
        errors.append(TransferError(f"rank {root} could not send the device arrays of an object"))
    del errors[1:]
    return errors.pop() if errors else None  # which leaves no cycle through its traceback


def announce(mailbox: Mailbox, parcel: Parcel) -> bytes:
    """The message for the other ranks. While they open it, this one must call `broadcast`."""
    origin = (mailbox.endpoint.identity, mailbox.endpoint.rank)
    contents = (parcel.sizes, parcel.outlines, parcel.data)
    return MPI.pickle.dumps(Call(open_broadcast, (*origin, *contents)))


def broadcast(mailbox: Mailbox, parcel: Parcel) -> Exception | None:
    memories = [snapshot.memory for snapshot in parcel.snapshots]
    return _take_part(mailbox, mailbox.endpoint.rank, parcel.sizes, memories)


@entry
def open_broadcast(
    identity: bytes, root: int, sizes: list[int], outlines: bytes, data: bytes
) -> Any:
    """Pickles name this function."""
    mailbox = find_mailbox(identity)
    if mailbox is None:
        raise TransferError("this process has not wrapped the communicator of a broadcast object")
    try:
        rooms = make_rooms(outlines)
    except Exception:
        _take_part(mailbox, root, sizes, None)
        raise
    if (error := _take_part(mailbox, root, sizes, [room.memory for room in rooms])) is not None:
        raise error
    return pickling.loads(data, [room.finish() for room in rooms])
