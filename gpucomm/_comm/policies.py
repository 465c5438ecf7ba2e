"""Makes the methods that follow from the table in `methods`, and that no class spells out."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from mpi4py import MPI

from gpucomm._collectives.duplicating import await_idups
from gpucomm._comm import agreement, methods
from gpucomm._comm.entry import entry
from gpucomm._comm.guards import (
    around,
    guard_unknown_methods,
    host_only,
    pickle_buffers,
    public_methods,
    refuse_device_buffers,
)
from gpucomm._comm.matched import Message
from gpucomm._comm.methods import Policy
from gpucomm._comm.persistent import Prequest
from gpucomm._comm.request import Request
from gpucomm._comm.views import live_endpoint, new_view

# For each of mpi4py's communicator classes, gpucomm's.
Kin = Mapping[type[MPI.Comm], type[MPI.Comm]]
Wrap = Callable[[MPI.Comm], object]


def _making(plain: Callable[..., MPI.Comm], wrap: Wrap | None) -> Any:
    """A method that returns a communicator, as a view that is wrapped if its handle is."""

    def make(
        function: Callable[..., MPI.Comm], maker: Any, /, *arguments: Any, **keywords: Any
    ) -> Any:
        endpoint = None if isinstance(maker, type) else live_endpoint(maker)
        all_ranks_wrap = (
            isinstance(maker, type) or endpoint is not None or agreement.all_ranks_wrap(maker)
        )
        if function.__name__ == "Create_group":
            maker.Get_group().Free()  # MPICH and its kin make the group on demand, but not there
        elif endpoint is not None:
            await_idups(endpoint)
        made = function(maker, *arguments, **keywords)
        if wrap is not None and all_ranks_wrap:
            wrap(made)
        kind = next(wrapper for base, wrapper in maker._kin.items() if isinstance(made, base))
        return kind(made)

    return around(plain, make)


def _why_host_only(comm: MPI.Comm) -> str:
    if isinstance(comm, MPI.Intercomm):
        return "; pass a host copy, or use the communicator that Merge gives"
    if agreement.mpi_is_running() and MPI.Query_thread() != MPI.THREAD_MULTIPLE:
        return f" here: {agreement.THREAD_ADVICE}"
    return " on a communicator that is not wrapped: call gpucomm.wrap on it, on every rank"


def _by_handle(name: str, plain: Callable[..., Any], kin: Kin) -> Callable[..., Any]:
    """A method that moves data, for an object whose handle may or may not be wrapped."""
    takes_objects = methods.COMMUNICATOR[name] is Policy.OBJECTS

    @functools.wraps(plain)
    def method(self: MPI.Comm, *arguments: Any, **keywords: Any) -> Any:
        endpoint = live_endpoint(self)
        if endpoint is not None:
            kind = kin[MPI.Topocomm if isinstance(self, MPI.Topocomm) else MPI.Intracomm]
            view = new_view(kind, self, getattr(self, "_endpoint", endpoint))
            return getattr(view, name)(*arguments, **keywords)
        if takes_objects:
            buffers = pickle_buffers(name, arguments, keywords)
        else:
            buffers = [*arguments, *keywords.values()]
        refuse_device_buffers(f"{type(self).__name__}.{name}", buffers, _why_host_only(self))
        result = plain(self, *arguments, **keywords)
        return Message(result) if type(result) is MPI.Message else result

    return method


def _make_entries(kind: type, policies: Mapping[str, Policy]) -> None:
    if kind.__module__.partition(".")[0] != "gpucomm":
        return
    for name, _ in list(public_methods(kind)):
        method, policy = vars(kind)[name], policies.get(name)
        if isinstance(method, classmethod):
            setattr(kind, name, classmethod(entry(method.__func__)))
            continue
        communicates = policy in (Policy.DEVICE, Policy.OBJECTS, Policy.DERIVES, Policy.BARRIER)
        is_watched = name in methods.WAITING_INSIDE_MPI
        setattr(kind, name, entry(method, raises_late_failures=communicates, is_watched=is_watched))


def apply_policies(kin: Kin, unwrapped: type, wrap: Wrap) -> None:
    """`unwrapped` is the class of an intracommunicator whose handle is not wrapped yet."""
    for plain_class, wrapper in kin.items():
        for name, plain in public_methods(plain_class):
            policy = methods.COMMUNICATOR.get(name, Policy.HOST_ONLY)
            if name in vars(wrapper):
                continue
            if policy in (Policy.DERIVES, Policy.CONNECTS, Policy.CONVERTS):
                setattr(wrapper, name, _making(plain, wrap if policy is Policy.DERIVES else None))
            elif policy is Policy.BARRIER:
                setattr(wrapper, name, plain)
            elif policy is Policy.HOST_ONLY:
                setattr(wrapper, name, host_only(name, plain))
            elif policy in (Policy.DEVICE, Policy.OBJECTS):
                method = _by_handle(name, plain, kin)
                if not issubclass(wrapper, MPI.Intracomm):  # which have the mixins' own
                    setattr(wrapper, name, method)
                setattr(unwrapped, name, method)
    guard_unknown_methods(MPI.Request, Request, methods.REQUEST)
    guard_unknown_methods(MPI.Prequest, Prequest, methods.REQUEST)
    guard_unknown_methods(MPI.Message, Message, methods.MESSAGE)
    for kind in {base for wrapper in (*kin.values(), unwrapped) for base in wrapper.__mro__}:
        _make_entries(kind, methods.COMMUNICATOR)
    for kind in (Request, Prequest, Message):
        _make_entries(kind, {})
