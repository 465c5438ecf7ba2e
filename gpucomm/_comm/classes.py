"""The public communicator classes, and `wrap`. Importing this intercepts mpi4py's methods.

The classes add no behaviour, only room for a view's options. Their module's name is mpi4py's, since
petsc4py and others take no communicator of another.
"""

import abc
import copyreg
import functools
import pkgutil
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeVar, overload

from mpi4py import MPI

from gpucomm._base.errors import GpucommError
from gpucomm._comm import interception
from gpucomm._comm.agreement import mpi_is_running
from gpucomm._comm.constructors import wrap_handle
from gpucomm._comm.entry import entry
from gpucomm._comm.handles import VIEW_SLOT, ViewOptions, handle_state, options_of, state_of
from gpucomm._comm.views import is_plain, new_view, with_view_slot
from gpucomm._driver.streams import stream_handle
from gpucomm._mpi.internals import replace
from gpucomm._p2p.api import CommView

AnyComm = TypeVar("AnyComm", bound="Comm")
AnyIntracomm = TypeVar("AnyIntracomm", bound="Intracomm")

Request = MPI.Request
Prequest = MPI.Prequest
Message = MPI.Message


class _ByHandle(abc.ABCMeta):
    """The base lets a program's subclass inherit from an abstract class too."""

    def __instancecheck__(cls, value: Any) -> bool:
        if cls in _BASES and isinstance(value, _BASES[cls]) and state_of(value) is not None:
            return True
        return super().__instancecheck__(value)


class Comm(MPI.Comm, metaclass=_ByHandle):
    """Any of mpi4py's communicators counts as an instance once its handle is wrapped."""

    __module__ = "mpi4py.MPI"
    __slots__ = (VIEW_SLOT,)

    def __new__(cls: type[AnyComm], comm: MPI.Comm | None = None) -> AnyComm:
        if comm is None:
            return MPI.Comm.__new__(cls)
        view = _whole_view(comm)
        if mpi_is_running() and not (view.comm_view and view.comm_view.state.is_opening):
            next(_BASES[kind] for kind in cls.__mro__ if kind in _BASES)(comm)  # for its checks
        return new_view(cls, comm, view)

    @entry
    def plain(self: AnyComm) -> AnyComm:
        """A view whose collectives and constructors are MPI's own, to match those made from C."""
        return _view(self, _comm_view(self), True)

    def free(self) -> None:
        """Call `Free` if not null or predefined."""
        if not MPI.Is_finalized() and options_of(self):
            state_of(self)  # which makes it null if C code has freed it
        MPI.Comm.free(self)


class Intercomm(Comm, MPI.Intercomm):
    """Its calls are MPI's own, on host copies of device buffers."""

    __module__ = "mpi4py.MPI"
    __slots__ = ()

    if TYPE_CHECKING:

        def Merge(self, high: bool = False) -> "Intracomm": ...


class Intracomm(Comm, MPI.Intracomm):
    """An `mpi4py.MPI.Intracomm` whose messages and collectives take device buffers."""

    __module__ = "mpi4py.MPI"
    __slots__ = ()

    @entry
    def nosync(self: AnyIntracomm) -> AnyIntracomm:
        """A view that waits for no array's stream, for a caller that has synchronised already.

        On an `on_stream` view, calls stay ordered inside that view's stream.
        """
        return _view(self, _required_comm_view(self).nosync(), is_plain(self))

    @entry
    def on_stream(self: AnyIntracomm, stream: Any) -> AnyIntracomm:
        """A view whose calls are ordered inside `stream`: a handle, or any framework's stream."""
        comm_view = _required_comm_view(self).on_stream(stream_handle(stream), stream)
        return _view(self, comm_view, is_plain(self))

    @functools.partial(entry, is_watched=True)
    def Dup_on_stream(self: AnyIntracomm, stream: Any) -> AnyIntracomm:
        """A duplicate whose calls are ordered inside `stream`, and on a node wait for no GPU.

        Collective. Each rank passes a stream of its own: a handle, or any framework's stream.
        """
        handle = stream_handle(stream)
        _required_comm_view(self).state.raise_late_failure()
        if is_plain(self):
            raise GpucommError("a view from plain() cannot make a stream communicator")
        made = self.Dup()
        _required_comm_view(made).bind_to_stream(handle, stream)
        return made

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


class Topocomm(Intracomm, MPI.Topocomm):
    __module__ = "mpi4py.MPI"
    __slots__ = ()


class Cartcomm(Topocomm, MPI.Cartcomm):
    __module__ = "mpi4py.MPI"
    __slots__ = ()

    if TYPE_CHECKING:

        def Sub(self, remain_dims: Sequence[bool]) -> "Cartcomm": ...


class Graphcomm(Topocomm, MPI.Graphcomm):
    __module__ = "mpi4py.MPI"
    __slots__ = ()


class Distgraphcomm(Topocomm, MPI.Distgraphcomm):
    __module__ = "mpi4py.MPI"
    __slots__ = ()


_BASES: dict[type, type[MPI.Comm]] = {
    kind: getattr(MPI, kind.__name__)
    for kind in (Comm, Intercomm, Intracomm, Topocomm, Cartcomm, Graphcomm, Distgraphcomm)
}
_OURS = {base: kind for kind, base in _BASES.items()}
_TOPOLOGIES = {MPI.CART: Cartcomm, MPI.GRAPH: Graphcomm, MPI.DIST_GRAPH: Distgraphcomm}


def _whole_view(comm: MPI.Comm) -> ViewOptions:
    state = handle_state(comm)
    return ViewOptions(state if isinstance(state, CommView) else None, False)


def _comm_view(comm: MPI.Comm) -> CommView | None:
    handle_state(comm)  # an Idup may be yet to give it a handle
    state = state_of(comm)
    return state if isinstance(state, CommView) else None


def _required_comm_view(comm: MPI.Comm) -> CommView:
    if (comm_view := _comm_view(comm)) is not None:
        return comm_view
    if not comm:
        raise MPI.Exception(MPI.ERR_COMM)
    raise GpucommError("this communicator is not wrapped: call gpucomm.wrap on every rank")


def _view(comm: AnyComm, comm_view: CommView | None, plain: bool) -> AnyComm:
    kind: Any = _OURS.get(type(comm)) or with_view_slot(type(comm))
    view: AnyComm = new_view(kind, comm, ViewOptions(comm_view, plain))
    return view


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
    state_of(comm)  # which makes a view null if C code has freed its communicator
    if not comm:
        raise MPI.Exception(MPI.ERR_COMM)
    wrap_handle(comm)
    kind = Intercomm if comm.Is_inter() else _TOPOLOGIES.get(comm.Get_topology(), Intracomm)
    return new_view(kind, comm, _whole_view(comm))


def _reduce_class(kind: type) -> Any:
    if kind in _BASES:  # whose module does not have it
        return pkgutil.resolve_name, (f"gpucomm:{kind.__name__}",)
    return kind.__qualname__


copyreg.pickle(_ByHandle, _reduce_class)
interception.install()
replace(MPI.Comm, "plain", Comm.plain)
replace(MPI.Intracomm, "Dup_on_stream", Intracomm.Dup_on_stream)
replace(MPI.Intracomm, "nosync", Intracomm.nosync)
replace(MPI.Intracomm, "on_stream", Intracomm.on_stream)
