"""The arrays of an object that goes to every rank. They travel by `Ibcast`, and so cross the
network once per node. As with a pickled object, whoever unpickles the message fetches them.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from mpi4py import MPI

from gpucomm._base.errors import GpucommError, TransferError
from gpucomm._base.signals import uninterrupted
from gpucomm._collectives.api import start_broadcast
from gpucomm._objects import pickling
from gpucomm._objects.pickled_objects import ARRAYS_AT_ONCE, PickledCall, PickledObject, make_rooms
from gpucomm._p2p.api import CommState, CommView, state_by_identity


def _take_part(
    state: CommState, root: int, sizes: list[int], memories: Sequence[object] | None
) -> Exception | None:
    """Returns the first failure. The others need this rank whatever happens, so where it has no
    usable memory it takes part with some on the host."""
    comm_view = CommView(state)
    errors: list[Exception] = []
    numbers = [number for number, size in enumerate(sizes) if size]
    for first in range(0, len(numbers), ARRAYS_AT_ONCE):
        requests = []
        for number in numbers[first : first + ARRAYS_AT_ONCE]:
            if memories is not None:
                try:
                    requests.append(start_broadcast(comm_view, (memories[number], MPI.BYTE), root))
                    continue
                except Exception as error:
                    errors.append(error)
            requests.append(start_broadcast(comm_view, np.zeros(sizes[number], np.uint8), root))
        for request in requests:
            try:
                request.Wait()
            except (GpucommError, MPI.Exception) as error:
                errors.append(error)
    root_has_failed = bytearray([bool(errors)])
    start_broadcast(comm_view, root_has_failed, root).Wait()
    if root_has_failed[0]:
        errors.append(TransferError(f"rank {root} could not send the device arrays of an object"))
    del errors[1:]
    return errors.pop() if errors else None  # which leaves no cycle through its traceback


def announce(state: CommState, pickled: PickledObject) -> bytes:
    """The message for the other ranks. While they open it, this one must call `broadcast`."""
    origin = (state.identity, state.rank)
    contents = (pickled.sizes, pickled.outlines, pickled.data)
    return MPI.pickle.dumps(PickledCall(open_broadcast, (*origin, *contents)))


def broadcast(state: CommState, pickled: PickledObject) -> Exception | None:
    memories = [snapshot.memory for snapshot in pickled.snapshots]
    return _take_part(state, state.rank, pickled.sizes, memories)


@uninterrupted
def open_broadcast(
    identity: bytes, root: int, sizes: list[int], outlines: bytes, data: bytes
) -> Any:
    """Pickles name this function."""
    state = state_by_identity(identity)
    if state is None:
        raise TransferError("this process has not wrapped the communicator of a broadcast object")
    try:
        rooms = make_rooms(outlines)
    except Exception:
        _take_part(state, root, sizes, None)
        raise
    if (error := _take_part(state, root, sizes, [room.memory for room in rooms])) is not None:
        raise error
    return pickling.loads(data, [room.finish() for room in rooms])
