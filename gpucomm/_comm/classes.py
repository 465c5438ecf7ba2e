"""The communicator classes, and `wrap`."""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar, overload

from mpi4py import MPI

from gpucomm._base.errors import GpucommError
from gpucomm._collectives.duplicating import await_idups, must_hold_back, start_held_barrier
from gpucomm._collectives.team import await_turn
from gpucomm._comm import agreement, family
from gpucomm._comm.buffered import Buffered
from gpucomm._comm.collectives import Collectives, NeighborCollectives
from gpucomm._comm.entry import entry
from gpucomm._comm.exchanges import Exchanges
from gpucomm._comm.object_collectives import NeighborObjectCollectives, ObjectCollectives
from gpucomm._comm.objects import Objects
from gpucomm._comm.point_to_point import PointToPoint, endpoint_of
from gpucomm._comm.policies import apply_policies
from gpucomm._comm.request import Request
from gpucomm._comm.views import (
    adopt,
    allocate,
    await_handle,
    endpoint_for_copy,
    forget_if_freed,
    live_endpoint,
    new_view,
)
from gpucomm._driver.streams import stream_handle
from gpucomm._mpi import flaws
from gpucomm._mpi.table import clear_comm
from gpucomm._transport.endpoint import Endpoint

AnyComm = TypeVar("AnyComm", bound="Comm")
View = TypeVar("View", bound="Intracomm")


class Comm(MPI.Comm):
    """The base of every wrapped communicator."""

    __module__ = "gpucomm"
    __slots__ = ("_endpoint",)
    _endpoint: Endpoint
    # For each of mpi4py's classes, the one that communicators made from this one get.
    _kin: ClassVar[dict[type[MPI.Comm], type["Comm"]]]

    def __new__(cls: type[AnyComm], comm: MPI.Comm | None = None) -> AnyComm:
        await_handle(comm)
        if not isinstance(comm, MPI.Comm) or not comm or issubclass(cls, MPI.Intercomm):
            return allocate(cls, comm)
        if (endpoint := endpoint_for_copy(comm)) is not None:
            return new_view(cls, comm, endpoint)
        # Calling a class is local, so it cannot wrap a handle that is not wrapped yet.
        return allocate(_unwrapped_form(cls) if issubclass(cls, PointToPoint) else cls, comm)

    def _duplicate(self: AnyComm, plain: Callable[..., AnyComm], *arguments: Any) -> AnyComm:
        parent = live_endpoint(self)
        if parent is not None:
            await_idups(parent)
        comm = plain(self, *arguments)
        if parent is not None:
            adopt(comm, agreement.duplicate_endpoint(parent, comm))
        return comm

    def _start_duplicating(
        self: AnyComm, plain: Callable[..., tuple[AnyComm, MPI.Request]], info: MPI.Info | None
    ) -> tuple[AnyComm, MPI.Request]:
        parent = live_endpoint(self)
        if parent is None:
            return plain(self, info)
        if must_hold_back(parent, info):
            comm, making = allocate(type(self), None), None
        else:
            comm, making = plain(self, info)
        endpoint, request = agreement.start_duplicating_endpoint(parent, comm, making, info)
        adopt(comm, endpoint)
        return comm, request

    def Clone(self: AnyComm) -> AnyComm:
        """Clone an existing communicator."""
        return self._duplicate(MPI.Comm.Clone)

    def Dup(self: AnyComm, info: MPI.Info | None = None) -> AnyComm:
        """Duplicate a communicator."""
        return self._duplicate(MPI.Comm.Dup, info)

    def Dup_with_info(self: AnyComm, info: MPI.Info) -> AnyComm:
        """Duplicate a communicator with hints."""
        return self._duplicate(MPI.Comm.Dup_with_info, info)

    def Idup(self: AnyComm, info: MPI.Info | None = None) -> tuple[AnyComm, MPI.Request]:
        """Nonblocking duplicate a communicator."""
        return self._start_duplicating(MPI.Comm.Idup, info)

    def Idup_with_info(self: AnyComm, info: MPI.Info) -> tuple[AnyComm, MPI.Request]:
        """Nonblocking duplicate a communicator with hints."""
        return self._start_duplicating(MPI.Comm.Idup_with_info, info)

    def Ibarrier(self) -> MPI.Request:
        """Nonblocking Barrier."""
        endpoint = getattr(self, "_endpoint", None)
        if endpoint is None or not must_hold_back(endpoint, None):
            return MPI.Comm.Ibarrier(self)
        request = Request()
        request._pending = start_held_barrier(request, endpoint)
        return request

    def Barrier_init(self, info: MPI.Info = MPI.INFO_NULL) -> MPI.Prequest:
        """Persistent Barrier."""
        if (endpoint := live_endpoint(self)) is not None:
            await_idups(endpoint)
        return MPI.Comm.Barrier_init(self, info)

    def _release(self, plain: Callable[[MPI.Comm], None]) -> None:
        endpoint = live_endpoint(self)
        if endpoint is not None:
            endpoint.flush()
            await_idups(endpoint)  # what one holds back is yet to be posted on this handle
            if not endpoint.has_devices:
                await_turn(endpoint)
            elif flaws.FREE_BREAKS_POSTED_RECEIVES and plain is MPI.Comm.Free:
                endpoint.anchor_receives()
        plain(self)
        if endpoint is not None:
            endpoint.close()
            family.unregister(endpoint)
            for member in list(endpoint.family.members.values()):
                clear_comm(member)
            endpoint.raise_late_failure()

    def Free(self) -> None:
        """Free a communicator, and with it every view of it."""
        self._release(MPI.Comm.Free)

    def Disconnect(self) -> None:
        """Disconnect from a communicator."""
        self._release(MPI.Comm.Disconnect)

    def free(self) -> None:
        """Call `Free` if not null or predefined."""
        if self not in (MPI.COMM_WORLD, MPI.COMM_SELF):
            forget_if_freed(self)
            MPI.Comm.free(self)


class Intercomm(Comm, MPI.Intercomm):
    """Carries host buffers, and refuses device buffers."""

    __module__ = "gpucomm"
    __slots__ = ()

    if TYPE_CHECKING:

        def Merge(self, high: bool = False) -> "Intracomm": ...


class Intracomm(
    PointToPoint, Collectives, Objects, ObjectCollectives, Exchanges, Buffered, Comm, MPI.Intracomm
):
    """An `mpi4py.MPI.Intracomm` whose messages and collectives take device buffers."""

    __module__ = "gpucomm"
    __slots__ = ()

    def nosync(self: View) -> View:
        """A view that waits for no array's stream, for a caller that has synchronised already.

        On an `on_stream` view, calls stay ordered inside that view's stream.
        """
        return new_view(type(self), self, endpoint_of(self).nosync())

    def on_stream(self: View, stream: Any) -> View:
        """A view whose calls are ordered inside `stream`: a handle, or any framework's stream."""
        return new_view(
            type(self), self, endpoint_of(self).on_stream(stream_handle(stream), stream)
        )

    if TYPE_CHECKING:

        def Create(self, group: MPI.Group) -> "Intracomm": ...
        def Create_group(self, group: MPI.Group, tag: int = 0) -> "Intracomm": ...
        def Split(self, color: int = 0, key: int = 0) -> "Intracomm": ...
        def Split_type(
            self, split_type: int, key: int = 0, info: MPI.Info = ...
        ) -> "Intracomm": ...
        def Create_cart(
            self, dims: Sequence[int], periods: Sequence[bool] | None = None, reorder: bool = False
        ) -> "Cartcomm": ...
        def Create_graph(
            self, index: Sequence[int], edges: Sequence[int], reorder: bool = False
        ) -> "Graphcomm": ...
        def Create_dist_graph(
            self,
            sources: Sequence[int],
            degrees: Sequence[int],
            destinations: Sequence[int],
            weights: Sequence[int] | None = None,
            info: MPI.Info = ...,
            reorder: bool = False,
        ) -> "Distgraphcomm": ...
        def Create_dist_graph_adjacent(
            self,
            sources: Sequence[int],
            destinations: Sequence[int],
            sourceweights: Sequence[int] | None = None,
            destweights: Sequence[int] | None = None,
            info: MPI.Info = ...,
            reorder: bool = False,
        ) -> "Distgraphcomm": ...
        def Create_intercomm(
            self, local_leader: int, peer_comm: MPI.Intracomm, remote_leader: int, tag: int = 0
        ) -> Intercomm: ...


class Topocomm(Intracomm, NeighborCollectives, NeighborObjectCollectives, MPI.Topocomm):
    __module__ = "gpucomm"
    __slots__ = ()


class Cartcomm(Topocomm, MPI.Cartcomm):
    __module__ = "gpucomm"
    __slots__ = ()

    if TYPE_CHECKING:

        def Sub(self, remain_dims: Sequence[bool]) -> "Cartcomm": ...


class Graphcomm(Topocomm, MPI.Graphcomm):
    __module__ = "gpucomm"
    __slots__ = ()


class Distgraphcomm(Topocomm, MPI.Distgraphcomm):
    __module__ = "gpucomm"
    __slots__ = ()


class _Unwrapped(Intracomm):
    """On a handle that is not wrapped: carries host buffers only, until `wrap` is called on it."""

    __slots__ = ()


# Each of mpi4py's classes before its bases.
Comm._kin = {
    MPI.Cartcomm: Cartcomm,
    MPI.Graphcomm: Graphcomm,
    MPI.Distgraphcomm: Distgraphcomm,
    MPI.Topocomm: Topocomm,
    MPI.Intracomm: Intracomm,
    MPI.Intercomm: Intercomm,
    MPI.Comm: Comm,
}
_TOPOLOGIES = {MPI.CART: Cartcomm, MPI.GRAPH: Graphcomm, MPI.DIST_GRAPH: Distgraphcomm}
_unwrapped_forms: dict[type, type] = {}


def _unwrapped_form(kind: type[Comm]) -> Any:
    """A subclass with `_Unwrapped` just before `Intracomm`, so that a user's overrides stay."""
    if issubclass(kind, _Unwrapped):
        return kind
    if kind not in _unwrapped_forms:
        bases = (_Unwrapped,) if kind is Intracomm else (kind, _Unwrapped)
        members = {"__slots__": (), "__module__": kind.__module__}
        _unwrapped_forms[kind] = type(kind.__name__, bases, members)
    return _unwrapped_forms[kind]


@overload
def wrap(comm: MPI.Cartcomm) -> Cartcomm: ...
@overload
def wrap(comm: MPI.Graphcomm) -> Graphcomm: ...
@overload
def wrap(comm: MPI.Distgraphcomm) -> Distgraphcomm: ...
@overload
def wrap(comm: MPI.Topocomm) -> Topocomm: ...
@overload
def wrap(comm: MPI.Intracomm) -> Intracomm: ...
@overload
def wrap(comm: MPI.Intercomm) -> Intercomm: ...
@overload
def wrap(comm: MPI.Comm) -> Comm: ...
@functools.partial(entry, is_watched=True)
def wrap(comm: MPI.Comm) -> Comm:
    """The same communicator, with methods that take device buffers. Collective."""
    if not isinstance(comm, MPI.Comm):
        raise TypeError(f"wrap takes an mpi4py communicator, not {type(comm).__name__}")
    if MPI.Is_finalized():
        raise GpucommError("wrap needs MPI to be running, but it has been finalised")
    if not MPI.Is_initialized():
        raise GpucommError("wrap needs MPI to be running: call MPI.Init_thread() first")
    endpoint = live_endpoint(comm)
    if not comm:
        raise MPI.Exception(MPI.ERR_COMM)
    if comm.Is_inter():
        agreement.note_that_all_ranks_wrap(comm)
        return Intercomm(comm)
    endpoint = endpoint or agreement.open_endpoint(comm)
    endpoint.family.add(comm)
    return new_view(_TOPOLOGIES.get(comm.Get_topology(), Intracomm), comm, endpoint)


def wrap_if_possible(comm: MPI.Comm) -> Endpoint | None:
    """Collective. For a caller that never asked for `wrap`, and so must get its host traffic."""
    if not comm or not agreement.mpi_is_running():
        return None
    try:
        return getattr(wrap(comm), "_endpoint", None)
    except agreement.ThreadLevelError:
        return None


apply_policies(Comm._kin, _Unwrapped, wrap_if_possible)
