"""The collective calls on objects, with mpi4py's signatures.

Where no rank has a driver they are mpi4py's own.
"""

from collections.abc import Callable, Sequence
from operator import index
from typing import Any

import mpi4py
from mpi4py import MPI

from gpucomm._collectives.duplicating import await_idups
from gpucomm._comm.collectives import neighbors_of
from gpucomm._comm.handles import endpoint_of
from gpucomm._mpi import originals
from gpucomm._objects import byte_collectives, reductions
from gpucomm._objects.collective import Shipment
from gpucomm._objects.reductions import Combiner, fold, running_totals

# Otherwise mpi4py gathers the operands, and applies the operation from left to right.
_FAST_REDUCE = getattr(mpi4py.rc, "fast_reduce", True) not in (False, "no")


def _begin(comm: MPI.Comm, name: str, root: int = 0) -> Shipment | None:
    endpoint = endpoint_of(comm)
    await_idups(endpoint)  # a first reduction duplicates the communicator
    if not endpoint.has_devices:
        return None
    shipment = Shipment(endpoint, name)
    if not 0 <= index(root) < shipment.size:
        comm.Call_errhandler(MPI.ERR_ROOT)
        raise MPI.Exception(MPI.ERR_ROOT)
    return shipment


def _bcast(shipment: Shipment, comm: MPI.Comm, obj: Any, root: int) -> Any:
    if shipment.rank == root:
        return shipment.open_own(byte_collectives.bcast(comm, shipment.pack_for_all(obj), root))
    return shipment.open(byte_collectives.bcast(comm, None, root))


def _gather(shipment: Shipment, comm: MPI.Comm, obj: Any, root: int) -> list[Any]:
    message, count = shipment.pack(obj, (root,)), shipment.size if shipment.rank == root else 0
    return shipment.open_each(byte_collectives.gather(comm, message, root, count))


def _scatter(shipment: Shipment, comm: MPI.Comm, objects: Any, root: int) -> Any:
    messages = shipment.pack_each(objects, range(shipment.size)) if shipment.rank == root else []
    return shipment.open(byte_collectives.scatter(comm, messages, root))


def _allgather(shipment: Shipment, comm: MPI.Comm, obj: Any) -> list[Any]:
    rank = shipment.rank
    messages = byte_collectives.allgather(comm, shipment.pack_for_all(obj), shipment.size)
    before, own = shipment.open_each(messages[:rank]), shipment.open_own(messages[rank])
    return [*before, own, *shipment.open_each(messages[rank + 1 :])]


def _scan(
    shipment: Shipment, comm: MPI.Intracomm, obj: Any, op: Combiner, is_inclusive: bool
) -> Any:
    if _FAST_REDUCE:
        return reductions.scan(shipment, *MPI._commctx_intra(comm), obj, op, is_inclusive)
    totals = running_totals(shipment, op, _gather(shipment, comm, obj, 0))
    return _scatter(shipment, comm, totals if is_inclusive else [None, *totals[:-1]], 0)


def _among_neighbors(comm: MPI.Comm, name: str, pack: Callable[..., Any], obj: Any) -> list[Any]:
    if (shipment := _begin(comm, name)) is None:
        return list(getattr(originals.Topocomm, name)(comm, obj))
    sources, dests = neighbors_of(comm)
    with shipment:
        arrived = getattr(byte_collectives, name)(comm, pack(shipment, obj, dests), len(sources))
        return shipment.open_each(arrived)


class ObjectCollectives:
    def bcast(self: Any, obj: Any, root: int = 0) -> Any:
        """Broadcast."""
        if (shipment := _begin(self, "bcast", root)) is None:
            return originals.Comm.bcast(self, obj, root)
        with shipment:
            return _bcast(shipment, self, obj, root)

    def gather(self: Any, sendobj: Any, root: int = 0) -> list[Any] | None:
        """Gather."""
        if (shipment := _begin(self, "gather", root)) is None:
            return originals.Comm.gather(self, sendobj, root)
        with shipment:
            return _gather(shipment, self, sendobj, root) or None

    def scatter(self: Any, sendobj: Sequence[Any] | None, root: int = 0) -> Any:
        """Scatter."""
        if (shipment := _begin(self, "scatter", root)) is None:
            return originals.Comm.scatter(self, sendobj, root)
        with shipment:
            return _scatter(shipment, self, sendobj, root)

    def allgather(self: Any, sendobj: Any) -> list[Any]:
        """Gather to All."""
        if (shipment := _begin(self, "allgather")) is None:
            return originals.Comm.allgather(self, sendobj)
        with shipment:
            return _allgather(shipment, self, sendobj)

    def alltoall(self: Any, sendobj: Sequence[Any]) -> list[Any]:
        """All to All Scatter/Gather."""
        if (shipment := _begin(self, "alltoall")) is None:
            return originals.Comm.alltoall(self, sendobj)
        with shipment:
            messages = shipment.pack_each(sendobj, range(shipment.size))
            return shipment.open_each(byte_collectives.alltoall(self, messages))

    def reduce(self: Any, sendobj: Any, op: Combiner = MPI.SUM, root: int = 0) -> Any:
        """Reduce to Root."""
        if (shipment := _begin(self, "reduce", root)) is None:
            return originals.Comm.reduce(self, sendobj, op, root)
        with shipment:
            if not _FAST_REDUCE:
                return fold(shipment, op, _gather(shipment, self, sendobj, root) or [None])
            return reductions.reduce(shipment, *MPI._commctx_intra(self), sendobj, op, root)

    def allreduce(self: Any, sendobj: Any, op: Combiner = MPI.SUM) -> Any:
        """Reduce to All."""
        if (shipment := _begin(self, "allreduce")) is None:
            return originals.Comm.allreduce(self, sendobj, op)
        with shipment:
            if not _FAST_REDUCE:
                return fold(shipment, op, _allgather(shipment, self, sendobj))
            duplicate, tag = MPI._commctx_intra(self)
            total = reductions.reduce(shipment, duplicate, tag, sendobj, op, 0)
            return _bcast(shipment, duplicate, total, 0)

    def scan(self: Any, sendobj: Any, op: Combiner = MPI.SUM) -> Any:
        """Inclusive Scan."""
        if (shipment := _begin(self, "scan")) is None:
            return originals.Intracomm.scan(self, sendobj, op)
        with shipment:
            return _scan(shipment, self, sendobj, op, is_inclusive=True)

    def exscan(self: Any, sendobj: Any, op: Combiner = MPI.SUM) -> Any:
        """Exclusive Scan."""
        if (shipment := _begin(self, "exscan")) is None:
            return originals.Intracomm.exscan(self, sendobj, op)
        with shipment:
            return _scan(shipment, self, sendobj, op, is_inclusive=False)

    def neighbor_allgather(self: Any, sendobj: Any) -> list[Any]:
        """Neighbor Gather to All."""
        return _among_neighbors(self, "neighbor_allgather", Shipment.pack, sendobj)

    def neighbor_alltoall(self: Any, sendobj: list[Any]) -> list[Any]:
        """Neighbor All to All."""
        return _among_neighbors(self, "neighbor_alltoall", Shipment.pack_each, sendobj)
