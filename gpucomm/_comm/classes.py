"""The communicator classes, and `wrap`."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar, overload

from mpi4py import MPI

from gpucomm._base.errors import GpucommError
from gpucomm._comm import agreement, methods
from gpucomm._comm.buffered import Buffered
from gpucomm._comm.collectives import Collectives, NeighborCollectives
from gpucomm._comm.family import family_of
from gpucomm._comm.guards import (
    guard_unknown_methods,
    host_only,
    pickle_buffers,
    public_methods,
    refuse_device_buffers,
)
from gpucomm._comm.mailbox import close_mailbox, open_mailbox
from gpucomm._comm.matched import Message
from gpucomm._comm.methods import Policy
from gpucomm._comm.object_collectives import NeighborObjectCollectives, ObjectCollectives
from gpucomm._comm.objects import Objects
from gpucomm._comm.persistent import Prequest
from gpucomm._comm.point_to_point import PointToPoint, endpoint_of
from gpucomm._comm.replacing import Replacing
from gpucomm._comm.request import Request
from gpucomm._driver.streams import stream_handle
from gpucomm._mpi import flaws
from gpucomm._mpi.table import clear_comm
from gpucomm._transport.endpoint import Endpoint, existing_endpoint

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
        # Calling a class is local, so it cannot wrap a handle that is not wrapped yet.
        if issubclass(cls, PointToPoint) and comm and _live_endpoint(comm) is None:
            return allocate(_unwrapped_form(cls), comm)
        return allocate(cls, comm)

    def _duplicate(self: AnyComm, plain: Callable[..., AnyComm], *arguments: Any) -> AnyComm:
        parent = _live_endpoint(self)
        comm = plain(self, *arguments)
        if parent is None:
            return comm
        return adopt(comm, agreement.duplicate_endpoint(parent, comm))

    def _start_duplicating(
        self: AnyComm, plain: Callable[..., tuple[AnyComm, MPI.Request]], info: MPI.Info | None
    ) -> tuple[AnyComm, MPI.Request]:
        parent = _live_endpoint(self)
        comm, making = plain(self, info)
        if parent is None:
            return comm, making
        endpoint, request = agreement.start_duplicating_endpoint(parent, comm, making)
        return adopt(comm, endpoint), request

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

    def _release(self, plain: Callable[[MPI.Comm], None]) -> None:
        endpoint = _live_endpoint(self)
        if endpoint is not None:
            endpoint.flush()
        plain(self)
        if endpoint is not None:
            endpoint.close()
            close_mailbox(endpoint)
            for member in list(endpoint.family.members.values()):
                clear_comm(member)

    def Free(self) -> None:
        """Free a communicator, and with it every view of it."""
        self._release(MPI.Comm.Free)

    def Disconnect(self) -> None:
        """Disconnect from a communicator."""
        self._release(MPI.Comm.Disconnect)

    def free(self) -> None:
        """Call `Free` if not null or predefined."""
        if self not in (MPI.COMM_WORLD, MPI.COMM_SELF):
            _forget_if_freed(self)
            MPI.Comm.free(self)


class Intercomm(Comm, MPI.Intercomm):
    """Carries host buffers, and refuses device buffers."""

    __module__ = "gpucomm"
    __slots__ = ()

    if TYPE_CHECKING:

        def Merge(self, high: bool = False) -> "Intracomm": ...


class Intracomm(
    PointToPoint, Collectives, Objects, ObjectCollectives, Replacing, Buffered, Comm, MPI.Intracomm
):
    """An `mpi4py.MPI.Intracomm` whose messages and collectives take device buffers."""

    __module__ = "gpucomm"
    __slots__ = ()

    def nosync(self: View) -> View:
        """A view that waits for no stream, for a caller that has synchronised already."""
        return _view(type(self), self, endpoint_of(self).nosync())

    def on_stream(self: View, stream: Any) -> View:
        """A view whose calls are ordered inside `stream`: a handle, or any framework's stream."""
        return _view(type(self), self, endpoint_of(self).on_stream(stream_handle(stream), stream))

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


def allocate(kind: type[AnyComm], comm: MPI.Comm | None) -> AnyComm:
    # Our slot makes MPI.Comm every wrapper's C base, so no other __new__ may allocate one.
    return MPI.Comm.__new__(kind, comm)


def _unwrapped_form(kind: type[Comm]) -> Any:
    """A subclass with `_Unwrapped` just before `Intracomm`, so that a user's overrides stay."""
    if issubclass(kind, _Unwrapped):
        return kind
    if kind not in _unwrapped_forms:
        bases = (_Unwrapped,) if kind is Intracomm else (kind, _Unwrapped)
        members = {"__slots__": (), "__module__": kind.__module__}
        _unwrapped_forms[kind] = type(kind.__name__, bases, members)
    return _unwrapped_forms[kind]


def _forget_if_freed(comm: MPI.Comm) -> None:
    """Freeing a communicator through a plain object leaves its views' handles dangling."""
    endpoint = getattr(comm, "_endpoint", None)
    if endpoint is not None and endpoint.is_closed:
        clear_comm(comm)


def _live_endpoint(comm: MPI.Comm) -> Endpoint | None:
    _forget_if_freed(comm)
    return existing_endpoint(comm, family_of) if agreement.mpi_is_running() else None


def adopt(comm: AnyComm, endpoint: Endpoint) -> AnyComm:
    comm._endpoint = endpoint
    open_mailbox(endpoint)
    endpoint.family.add(comm)
    return comm


def _view(kind: type[AnyComm], comm: MPI.Comm, endpoint: Endpoint) -> AnyComm:
    return adopt(allocate(kind, comm), endpoint)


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
def wrap(comm: MPI.Comm) -> Comm:
    """The same communicator, with methods that take device buffers. Collective."""
    if not isinstance(comm, MPI.Comm):
        raise TypeError(f"wrap takes an mpi4py communicator, not {type(comm).__name__}")
    if MPI.Is_finalized():
        raise GpucommError("wrap needs MPI to be running, but it has been finalised")
    if not MPI.Is_initialized():
        raise GpucommError("wrap needs MPI to be running: call MPI.Init_thread() first")
    endpoint = _live_endpoint(comm)
    if not comm:
        raise MPI.Exception(MPI.ERR_COMM)
    if comm.Is_inter():
        agreement.note_that_all_ranks_wrap(comm)
        return Intercomm(comm)
    endpoint = endpoint or agreement.open_endpoint(comm)
    endpoint.family.add(comm)
    return _view(_TOPOLOGIES.get(comm.Get_topology(), Intracomm), comm, endpoint)


def wrap_if_possible(comm: MPI.Comm) -> Endpoint | None:
    """Collective. For a caller that never asked for `wrap`, and so must get its host traffic."""
    if not comm or not agreement.mpi_is_running():
        return None
    try:
        return getattr(wrap(comm), "_endpoint", None)
    except agreement.ThreadLevelError:
        return None


def _kin_of(maker: Comm | type[Comm], made: MPI.Comm) -> Comm:
    """A view of `made`, wrapped if its handle is."""
    kind = next(wrapper for plain, wrapper in maker._kin.items() if isinstance(made, plain))
    endpoint = _live_endpoint(made)
    return kind(made) if endpoint is None else _view(kind, made, endpoint)


def _making(plain: Callable[..., MPI.Comm], wraps: bool) -> Any:
    is_class_method = inspect.ismethod(plain)
    function = getattr(plain, "__func__", plain)

    @functools.wraps(function)
    def method(maker: Any, *arguments: Any, **keywords: Any) -> Comm:
        all_ranks_wrap = (
            is_class_method or _live_endpoint(maker) is not None or agreement.all_ranks_wrap(maker)
        )
        if flaws.CREATE_GROUP_CRASHES and function.__name__ == "Create_group":
            maker.Get_group().Free()  # MPICH makes the group on demand, but forgets to there
        made = function(maker, *arguments, **keywords)
        if wraps and all_ranks_wrap:
            wrap_if_possible(made)
        return _kin_of(maker, made)

    return classmethod(method) if is_class_method else method


def _why_host_only(comm: MPI.Comm) -> str:
    if isinstance(comm, MPI.Intercomm):
        return "; pass a host copy, or use the communicator that Merge gives"
    if agreement.mpi_is_running() and MPI.Query_thread() != MPI.THREAD_MULTIPLE:
        return f" here: {agreement.THREAD_ADVICE}"
    return " on a communicator that is not wrapped: call gpucomm.wrap on it, on every rank"


def _by_handle(name: str, plain: Callable[..., Any]) -> Callable[..., Any]:
    """A method that moves data, for an object whose handle may or may not be wrapped."""
    takes_objects = methods.COMMUNICATOR[name] is Policy.OBJECTS

    @functools.wraps(plain)
    def method(self: MPI.Comm, *arguments: Any, **keywords: Any) -> Any:
        endpoint = _live_endpoint(self)
        if endpoint is not None:
            kind = Topocomm if isinstance(self, MPI.Topocomm) else Intracomm
            view = _view(kind, self, getattr(self, "_endpoint", endpoint))
            return getattr(view, name)(*arguments, **keywords)
        if takes_objects:
            buffers = pickle_buffers(name, arguments, keywords)
        else:
            buffers = [*arguments, *keywords.values()]
        refuse_device_buffers(f"{type(self).__name__}.{name}", buffers, _why_host_only(self))
        result = plain(self, *arguments, **keywords)
        return Message(result) if type(result) is MPI.Message else result

    return method


def _apply_policies() -> None:
    for plain_class, wrapper in Comm._kin.items():
        for name, plain in public_methods(plain_class):
            policy = methods.COMMUNICATOR.get(name, Policy.HOST_ONLY)
            if name in vars(wrapper):
                continue
            if policy in (Policy.DERIVES, Policy.CONNECTS, Policy.CONVERTS):
                setattr(wrapper, name, _making(plain, wraps=policy is Policy.DERIVES))
            elif policy is Policy.HOST_ONLY:
                setattr(wrapper, name, host_only(name, plain))
            elif policy in (Policy.DEVICE, Policy.OBJECTS):
                method = _by_handle(name, plain)
                if not issubclass(wrapper, Intracomm):  # which have the mixins' own
                    setattr(wrapper, name, method)
                setattr(_Unwrapped, name, method)
    guard_unknown_methods(MPI.Request, Request, methods.REQUEST)
    guard_unknown_methods(MPI.Prequest, Prequest, methods.REQUEST)
    guard_unknown_methods(MPI.Message, Message, methods.MESSAGE)


_apply_policies()
