"""The collective calls on objects, with mpi4py's signatures.

Where no rank has a driver they are mpi4py's own.
"""

from collections.abc import Callable, Sequence
from operator import index
from typing import Any

import mpi4py
from mpi4py import MPI

from gpucomm._collectives.api import await_idups
from gpucomm._comm.collectives import neighbors_of
from gpucomm._comm.handles import comm_view_of
from gpucomm._comm.low_thread_level import barrier_if_needed
from gpucomm._mpi import originals
from gpucomm._objects.api import (
    Combiner,
    ObjectCollective,
    collectives,
    fold,
    reductions,
    running_totals,
)

# Otherwise mpi4py gathers the operands, and applies the operation from left to right.
_FAST_REDUCE = getattr(mpi4py.rc, "fast_reduce", True) not in (False, "no")


def _begin(comm: MPI.Comm, name: str, root: int = 0) -> ObjectCollective | None:
    comm_view = comm_view_of(comm)
    await_idups(comm_view)  # a first reduction duplicates the communicator
    if not comm_view.state.has_devices:
        return None
    collective = ObjectCollective(comm_view, name)
    if not 0 <= index(root) < collective.size:
        comm.Call_errhandler(MPI.ERR_ROOT)
        raise MPI.Exception(MPI.ERR_ROOT)
    return collective


def _bcast(collective: ObjectCollective, comm: MPI.Comm, obj: Any, root: int) -> Any:
    if collective.rank == root:
        return collective.open_own(collectives.bcast(comm, collective.pack_for_all(obj), root))
    return collective.open(collectives.bcast(comm, None, root))


def _gather(collective: ObjectCollective, comm: MPI.Comm, obj: Any, root: int) -> list[Any]:
    message, count = (
        collective.pack(obj, (root,)),
        collective.size if collective.rank == root else 0,
    )
    return collective.open_each(collectives.gather(comm, message, root, count))


def _scatter(collective: ObjectCollective, comm: MPI.Comm, objects: Any, root: int) -> Any:
    messages = (
        collective.pack_each(objects, range(collective.size)) if collective.rank == root else []
    )
    return collective.open(collectives.scatter(comm, messages, root))


def _allgather(collective: ObjectCollective, comm: MPI.Comm, obj: Any) -> list[Any]:
    rank = collective.rank
    messages = collectives.allgather(comm, collective.pack_for_all(obj), collective.size)
    before, own = collective.open_each(messages[:rank]), collective.open_own(messages[rank])
    return [*before, own, *collective.open_each(messages[rank + 1 :])]


def _scan(
    collective: ObjectCollective, comm: MPI.Intracomm, obj: Any, op: Combiner, is_inclusive: bool
) -> Any:
    if _FAST_REDUCE:
        return reductions.scan(collective, *MPI._commctx_intra(comm), obj, op, is_inclusive)
    totals = running_totals(collective, op, _gather(collective, comm, obj, 0))
    barrier_if_needed(comm)
    return _scatter(collective, comm, totals if is_inclusive else [None, *totals[:-1]], 0)


def _among_neighbors(comm: MPI.Comm, name: str, pack: Callable[..., Any], obj: Any) -> list[Any]:
    if (collective := _begin(comm, name)) is None:
        return list(getattr(originals.Topocomm, name)(comm, obj))
    sources, dests = neighbors_of(comm)
    with collective:
        arrived = getattr(collectives, name)(comm, pack(collective, obj, dests), len(sources))
        return collective.open_each(arrived)


class ObjectCollectives:
    def bcast(self: Any, obj: Any, root: int = 0) -> Any:
        """Broadcast."""
        if (collective := _begin(self, "bcast", root)) is None:
            return originals.Comm.bcast(self, obj, root)
        with collective:
            return _bcast(collective, self, obj, root)

    def gather(self: Any, sendobj: Any, root: int = 0) -> list[Any] | None:
        """Gather."""
        if (collective := _begin(self, "gather", root)) is None:
            return originals.Comm.gather(self, sendobj, root)
        with collective:
            return _gather(collective, self, sendobj, root) or None

    def scatter(self: Any, sendobj: Sequence[Any] | None, root: int = 0) -> Any:
        """Scatter."""
        if (collective := _begin(self, "scatter", root)) is None:
            return originals.Comm.scatter(self, sendobj, root)
        with collective:
            return _scatter(collective, self, sendobj, root)

    def allgather(self: Any, sendobj: Any) -> list[Any]:
        """Gather to All."""
        if (collective := _begin(self, "allgather")) is None:
            return originals.Comm.allgather(self, sendobj)
        with collective:
            return _allgather(collective, self, sendobj)

    def alltoall(self: Any, sendobj: Sequence[Any]) -> list[Any]:
        """All to All Scatter/Gather."""
        if (collective := _begin(self, "alltoall")) is None:
            return originals.Comm.alltoall(self, sendobj)
        with collective:
            messages = collective.pack_each(sendobj, range(collective.size))
            return collective.open_each(collectives.alltoall(self, messages))

    def reduce(self: Any, sendobj: Any, op: Combiner = MPI.SUM, root: int = 0) -> Any:
        """Reduce to Root."""
        if (collective := _begin(self, "reduce", root)) is None:
            return originals.Comm.reduce(self, sendobj, op, root)
        with collective:
            if not _FAST_REDUCE:
                return fold(collective, op, _gather(collective, self, sendobj, root) or [None])
            return reductions.reduce(collective, *MPI._commctx_intra(self), sendobj, op, root)

    def allreduce(self: Any, sendobj: Any, op: Combiner = MPI.SUM) -> Any:
        """Reduce to All."""
        if (collective := _begin(self, "allreduce")) is None:
            return originals.Comm.allreduce(self, sendobj, op)
        with collective:
            if not _FAST_REDUCE:
                return fold(collective, op, _allgather(collective, self, sendobj))
            duplicate, tag = MPI._commctx_intra(self)
            total = reductions.reduce(collective, duplicate, tag, sendobj, op, 0)
            barrier_if_needed(self)
            return _bcast(collective, duplicate, total, 0)

    def scan(self: Any, sendobj: Any, op: Combiner = MPI.SUM) -> Any:
        """Inclusive Scan."""
        if (collective := _begin(self, "scan")) is None:
            return originals.Intracomm.scan(self, sendobj, op)
        with collective:
            return _scan(collective, self, sendobj, op, is_inclusive=True)

    def exscan(self: Any, sendobj: Any, op: Combiner = MPI.SUM) -> Any:
        """Exclusive Scan."""
        if (collective := _begin(self, "exscan")) is None:
            return originals.Intracomm.exscan(self, sendobj, op)
        with collective:
            return _scan(collective, self, sendobj, op, is_inclusive=False)

    def neighbor_allgather(self: Any, sendobj: Any) -> list[Any]:
        """Neighbor Gather to All."""
        return _among_neighbors(self, "neighbor_allgather", ObjectCollective.pack, sendobj)

    def neighbor_alltoall(self: Any, sendobj: list[Any]) -> list[Any]:
        """Neighbor All to All."""
        return _among_neighbors(self, "neighbor_alltoall", ObjectCollective.pack_each, sendobj)
