"""Wrapping a communicator, and the methods that make one from another.

Each of those takes mpi4py's own method first, and serves a host-only handle too.
"""

import functools
from collections.abc import Callable
from typing import Any

from mpi4py import MPI

from gpucomm._collectives.api import (
    await_idups,
    must_hold_back,
    start_held_barrier,
)
from gpucomm._comm import agreement
from gpucomm._comm.handles import (
    VIEW_SLOT,
    HostOnly,
    comm_view_of,
    handle_state,
    mark,
    state_of,
    usable_comm_view,
)
from gpucomm._comm.split_and_free import wrap_subset
from gpucomm._comm.views import copy_as, without_view
from gpucomm._mpi import originals, workarounds
from gpucomm._mpi.internals import keep
from gpucomm._p2p.api import CommView
from gpucomm._progress.api import ProgressPause

Method = Callable[..., Any]

_LONGEST_PAUSE_SECONDS = 5


def wrap_handle(comm: MPI.Comm) -> None:
    """Collective, unless it is wrapped already."""
    if usable_comm_view(comm) is not None:
        return
    if comm.Is_inter():
        mark(comm, HostOnly.INTERCOMM)
    else:
        agreement.open_comm_view(comm)


def wrap_if_possible(comm: MPI.Comm) -> None:
    """The same for a caller that never asked for `wrap`, and may have no `Init` behind it."""
    if comm and agreement.mpi_is_running():
        wrap_handle(comm)
    else:
        leave_unwrapped(comm)


def leave_unwrapped(comm: MPI.Comm) -> None:
    if handle_state(comm) in (None, HostOnly.UNWRAPPED):
        mark(comm, HostOnly.UNWRAPPED)


def _await_idups(comm: MPI.Comm) -> CommView | None:
    if (comm_view := usable_comm_view(comm)) is not None:
        await_idups(comm_view)
    return comm_view


def _with_thread_paused(original: Method, /, *arguments: Any, **keywords: Any) -> Any:
    pause = ProgressPause(_LONGEST_PAUSE_SECONDS)
    try:
        return original(*arguments, **keywords)
    finally:
        del pause  # which a traceback would keep


def derive(original: Method, parent: Any, /, *arguments: Any, **keywords: Any) -> MPI.Comm:
    if isinstance(parent, type):  # from a group, whose ranks use gpucomm if the world's do
        state = HostOnly.INTERCOMM if hasattr(parent, VIEW_SLOT) else state_of(MPI.COMM_WORLD)
    elif original.__name__ == "Create_group":  # which is not collective on the parent
        state = usable_comm_view(parent) or state_of(parent)
        parent.Get_group().Free()  # MPICH and its kin make the group on demand, but not there
    else:
        state = _await_idups(parent) or state_of(parent)
    if isinstance(parent, type) and workarounds.PROGRESS_BREAKS_CREATE_FROM_GROUP:
        original = functools.partial(_with_thread_paused, original)
    made: MPI.Comm = original(parent, *arguments, **keywords)
    if state is HostOnly.UNWRAPPED:
        leave_unwrapped(made)
    elif made and isinstance(state, CommView) and not isinstance(parent, type):
        wrap_subset(state.state, made, originals.Comm.Split)
    elif state is not None:
        wrap_if_possible(made)
    return made


def join_groups(
    original: Method,
    parent: MPI.Comm,
    /,
    local_leader: int,
    peer_comm: MPI.Comm,
    remote_leader: int,
    tag: int = 0,
) -> MPI.Comm:
    """Create_intercomm. Only a wrapped `peer_comm` shows that the other group uses gpucomm."""
    comm_view = _await_idups(parent)
    made: MPI.Comm = original(parent, local_leader, peer_comm, remote_leader, tag)
    may_merge = bytearray([comm_view is not None and isinstance(handle_state(peer_comm), CommView)])
    if comm_view is not None:
        originals.Comm.Bcast(parent, may_merge, local_leader)
    mark(made, HostOnly.INTERCOMM if may_merge[0] else HostOnly.UNWRAPPED)
    return made


def connect(original: Method, parent: Any, /, *arguments: Any, **keywords: Any) -> MPI.Comm:
    """The other program may not use gpucomm."""
    if not isinstance(parent, type):
        _await_idups(parent)
    made: MPI.Comm = original(parent, *arguments, **keywords)
    if not isinstance(parent, type) or hasattr(parent, VIEW_SLOT) or state_of(MPI.COMM_WORLD):
        leave_unwrapped(made)
    return made


def duplicate(original: Method, parent: MPI.Comm, /, *arguments: Any, **keywords: Any) -> MPI.Comm:
    if (comm_view := _await_idups(parent)) is None:
        return derive(original, parent, *arguments, **keywords)
    made: MPI.Comm = original(parent, *arguments, **keywords)
    agreement.wrap_duplicate(comm_view, made)
    return made


def start_duplicating(
    original: Method, parent: MPI.Comm, /, info: MPI.Info | None = None
) -> tuple[MPI.Comm, MPI.Request]:
    if (comm_view := usable_comm_view(parent)) is None:
        made, request = original(parent, info)
        if isinstance(state := handle_state(parent), HostOnly):
            mark(made, state, is_inherited=True)
        return made, request
    if must_hold_back(comm_view, info):
        made, making = copy_as(type(parent), MPI.COMM_NULL), None
    else:
        made, making = original(parent, info)
    return made, agreement.start_wrapping_duplicate(comm_view, made, making, info)


def start_barrier(original: Method, comm: MPI.Comm, /) -> MPI.Request:
    comm_view = comm_view_of(comm)
    request: MPI.Request
    if must_hold_back(comm_view, None):
        request = MPI.Request()
        keep(request, start_held_barrier(request, comm_view))
    else:
        request = original(comm)
    return request


def plain_collective(method: Method, comm: MPI.Comm, /, *arguments: Any, **keywords: Any) -> Any:
    _await_idups(comm)
    return method(comm, *arguments, **keywords)


def after_idups(original: Method, comm: MPI.Comm, /, *arguments: Any, **keywords: Any) -> Any:
    """mpi4py's own collective call, on an object that is no view, so that its result is none."""
    _await_idups(comm)
    return original(without_view(comm), *arguments, **keywords)
