"""One-sided calls with device origins and results, and the calls that complete them."""

import collections
import contextlib
import operator
import threading
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

import numpy as np
from mpi4py import MPI

from gpucomm._base.errors import UnsupportedError
from gpucomm._comm.copied.calls import Access, Call, Method, Role, on_copies
from gpucomm._comm.guards import is_refused
from gpucomm._comm.handles import state_of
from gpucomm._comm.views import is_plain
from gpucomm._mpi.internals import kept_by
from gpucomm._p2p.api import CommView
from gpucomm._progress.api import Pending

_BUFFERS = ("origin", "compare", "result")
_DEFAULT_OPS = {"Compare_and_swap": MPI.REPLACE} | dict.fromkeys(
    ("Accumulate", "Raccumulate", "Get_accumulate", "Rget_accumulate", "Fetch_and_op"), MPI.SUM
)


class _Operation(NamedTuple):
    target_rank: int
    work: Call | Pending


# By the window's handle, oldest first: those that no call has completed yet.
_open: dict[int, collections.deque[_Operation]] = {}
# Held while results are copied back, which another thread's Flush must then wait for.
_lock = threading.RLock()


def _whole_target(target: Any, count: int, datatype: MPI.Datatype) -> list[Any]:
    """What it leaves out is the origin's, as the program has named that."""
    given = [] if target is None else [*target] if isinstance(target, Sequence) else [target]
    return [*given, *(0, count, datatype)[len(given) :]]


def _has_succeeded(work: Call | Pending) -> bool:
    return isinstance(work, Pending) and work.is_finished and work.error() is None


def _access(call: Call) -> object:
    arguments, name = call.arguments, call.original.__name__
    origin = Access.FETCHED if name in ("Get", "Rget") else Access.READ
    # Beside a host origin, a result is as long as the target only if the program has made it so.
    roles = {"origin": Role(origin), "compare": Role(Access.READ), "result": Role(Access.UPDATED)}
    rank = operator.index(arguments["target_rank"])
    if rank == MPI.PROC_NULL:
        roles = dict.fromkeys(roles, Role(Access.IGNORED))
    call.copy_buffers(roles, arguments.get("op", _DEFAULT_OPS.get(name)))
    if "origin" in call.copies and name not in ("Fetch_and_op", "Compare_and_swap"):
        copy = call.copies["origin"]
        target = arguments["target"] = _whole_target(arguments.get("target"), *copy.given_items)
        if isinstance(target[2], MPI.Datatype):  # else mpi4py refuses it
            copy.written = min(copy.written, operator.index(target[1]) * target[2].size)
    request = call.make() if name.startswith("R") else call.begin()
    work = call if request is None else kept_by(request)
    if call.copies and isinstance(work, Call | Pending):
        with _lock:
            operations = _open.setdefault(call.owner.handle, collections.deque())
            # A program that waits for its requests need never flush.
            while operations and _has_succeeded(operations[0].work):
                operations.popleft()
            operations.append(_Operation(rank, work))
    return request


def _complete(call: Call) -> object:
    handle, rank = call.owner.handle, call.arguments.get("rank")
    with _lock:
        earlier = {id(it): it for it in _open.get(handle, ()) if rank in (None, it.target_rank)}
    result = call.begin()
    # One failure must not keep the other results from their buffers.
    with _lock, contextlib.ExitStack() as deliveries:
        operations = _open.get(handle, ())
        deliveries.callback(_forget, handle, earlier)
        for each in reversed(operations):
            if id(each) in earlier:
                deliveries.callback(_deliver, each.work)
    return result


def _deliver(work: Call | Pending) -> None:
    if isinstance(work, Call):
        work.end()
        return
    work.wait()
    if (error := work.error()) is not None:
        raise error


def _forget(handle: int, completed: Container[int]) -> None:
    _open[handle] = collections.deque(it for it in _open.get(handle, ()) if id(it) not in completed)
    if not _open[handle]:
        del _open[handle]


def method(original: Method) -> Method:
    return on_copies(original, _BUFFERS, _access)


def completing_method(original: Method) -> Method:
    return on_copies(original, [], _complete, _open)


def create(
    original: Method,
    cls: type[MPI.Win],
    /,
    memory: Any,
    disp_unit: int = 1,
    info: MPI.Info = MPI.INFO_NULL,
    comm: MPI.Intracomm = MPI.COMM_SELF,
) -> MPI.Win:
    """On a wrapped communicator the ranks first agree, so that none is left waiting."""
    refusals = np.array([comm.rank + 1 if is_refused(memory) else 0])
    comm_view = state_of(comm)
    if isinstance(comm_view, CommView) and comm_view.state.has_devices and not is_plain(comm):
        MPI.Comm.Allreduce(comm, MPI.IN_PLACE, refusals, MPI.MAX)
    if refusals[0]:
        raise UnsupportedError(
            f"Win.Create cannot take rank {refusals[0] - 1}'s device memory, since its MPI does "
            "not report CUDA support: make the window over host memory; origins may be on a device"
        )
    window: MPI.Win = original(cls, memory, disp_unit, info, comm)
    return window
