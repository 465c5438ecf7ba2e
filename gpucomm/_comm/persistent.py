"""Persistent requests.

Where MPI can carry the transfer alone, the handle is MPI's own persistent request. Otherwise each
`Start` puts an ordinary request's handle in its place, and in between the handle is null. That is
why mpi4py's own `Prequest.Startall` raises for those.
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from mpi4py import MPI

from gpucomm._comm.request import Request, copy_handle, keep_in_copies
from gpucomm._message.views import OwnedDatatype
from gpucomm._transport.endpoint import BUFFERED_MODE, STANDARD_MODE, SYNCHRONOUS_MODE, Endpoint

_NATIVE_INITS = {
    STANDARD_MODE: MPI.Comm.Send_init,
    SYNCHRONOUS_MODE: MPI.Comm.Ssend_init,
    BUFFERED_MODE: MPI.Comm.Bsend_init,
}
# Started again, a large buffered send of Open MPI 4 delivers stale bytes.
_RESTARTS_BUFFERED_SENDS = MPI.get_vendor()[0] != "Open MPI" or MPI.get_vendor()[1] >= (5,)


@dataclass(frozen=True)
class _Plan:
    # Starts the request. Returns what that must keep alive until it completes.
    start: Callable[["Prequest"], object]
    kept: object  # for as long as MPI may use it
    native: MPI.Request  # null if MPI cannot carry it alone


class Prequest(Request, MPI.Prequest):
    __module__ = "gpucomm"
    __slots__ = ("_plan",)
    _plan: _Plan | None

    def __new__(cls, request: MPI.Request | None = None) -> "Prequest":
        self = super().__new__(cls, request)
        self._plan = getattr(request, "_plan", None)
        return self

    def _runs_as_ordinary_request(self, plan: _Plan) -> bool:
        return MPI.Request.__bool__(self) and self.handle != plan.native.handle

    def _completed(self) -> None:
        self._pending = None
        if (plan := self._plan) is not None:
            copy_handle(self, plan.native)
            keep_in_copies(self, plan)

    def __bool__(self) -> bool:
        return self._plan is not None or MPI.Request.__bool__(self)

    def __eq__(self, other: object) -> bool:
        if self._plan is not None and not MPI.Request.__bool__(self):
            return self is other
        return MPI.Request.__eq__(self, other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def Start(self) -> None:
        """Initiate a communication with a persistent request."""
        plan = self._plan
        if plan is None:
            MPI.Prequest.Start(self)
            return
        if self._runs_as_ordinary_request(plan):
            raise MPI.Exception(MPI.ERR_REQUEST)
        self._completed()
        self._pending = pending = plan.start(self)
        if pending is not None:
            keep_in_copies(self, (plan, pending))

    @classmethod
    def Startall(cls, requests: Sequence[MPI.Prequest]) -> None:
        """Start a collection of persistent requests."""
        for request in requests:
            if not isinstance(request, MPI.Prequest):
                raise TypeError(f"expected an MPI.Prequest, got {type(request).__name__}")
        for request in requests:
            request.Start()

    def Free(self) -> None:
        """Free a communication request."""
        plan = self._plan
        if plan is None or self._runs_as_ordinary_request(plan):
            Request.Free(self)
        if plan is not None:
            plan.native.free()
            copy_handle(self, MPI.REQUEST_NULL)
            # A transfer that MPI is still carrying needs its buffer.
            self._pending, self._plan = plan.kept, None
            keep_in_copies(self, None)

    def free(self) -> None:
        """Call `Free` if not null."""
        if self and MPI.Is_initialized() and not MPI.Is_finalized():
            self.Free()


def persistent_request(
    comm: MPI.Comm, endpoint: Endpoint, spec: object, peer: int, tag: int, mode: int | None
) -> Prequest:
    retained, plain_spec = endpoint.retain(spec, peer, tag, mode is not None)
    native = MPI.Request()
    if plain_spec is not None and (mode != BUFFERED_MODE or _RESTARTS_BUFFERED_SENDS):
        init = MPI.Comm.Recv_init if mode is None else _NATIVE_INITS[mode]
        native = init(comm, plain_spec, peer, tag)

    def start(request: Prequest) -> object:
        endpoint.raise_late_failure()
        if native and endpoint.start_native(request, peer, tag, mode is not None):
            return None
        if mode is None:
            return endpoint.ireceive(request, retained, peer, tag)
        return endpoint.isend(request, retained, peer, tag, mode)

    return _planned(_Plan(start, retained, native))


def persistent_collective(start: Callable[[Prequest], object], kept: object) -> Prequest:
    return _planned(_Plan(start, kept, MPI.Request()))


def _planned(plan: _Plan) -> Prequest:
    request = Prequest()
    request._plan = plan
    request._completed()
    return request


def lasting_blocks(spec: object, held: list[MPI.Datatype]) -> object:
    """A collective's buffer argument, whatever becomes of its lists, counts and datatypes."""

    def lasting(item: object) -> object:
        if isinstance(item, MPI.Datatype):
            if not item or not item.handle or item.is_predefined:
                return item
            # MPI keeps a type for as long as another is made from it.
            held.append(OwnedDatatype(item.Create_contiguous(1)))
            return MPI.Datatype(item)
        if isinstance(item, tuple):
            return tuple(map(lasting, item))
        if hasattr(item, "tolist"):  # a tensor's copy would share its memory
            return item.tolist()
        return list(map(lasting, item)) if isinstance(item, list) else copy.copy(item)

    return (spec[0], *map(lasting, spec[1:])) if isinstance(spec, (list, tuple)) and spec else spec
