"""Wrapping a communicator, and the methods that make one from another or free it.

Each of those takes mpi4py's own method first, and serves a host-only handle too.
"""

import functools
from collections.abc import Callable
from typing import Any

from mpi4py import MPI

from gpucomm._collectives.duplicating import await_idups, must_hold_back, start_held_barrier
from gpucomm._collectives.ordering import await_turn
from gpucomm._comm import agreement, family
from gpucomm._comm.handles import (
    VIEW_SLOT,
    HostOnly,
    endpoint_of,
    forget,
    handle_state,
    mark,
    state_of,
)
from gpucomm._comm.views import copy_as, without_view
from gpucomm._mpi import originals, workarounds
from gpucomm._mpi.internals import copy_handle, keep
from gpucomm._p2p.comm_view import Endpoint
from gpucomm._progress.engine import pause_helper, resume_helper

Method = Callable[..., Any]

_LONGEST_PAUSE_SECONDS = 5


def usable_endpoint(comm: MPI.Comm) -> Endpoint | None:
    """None if the handle is not wrapped. Raises if Idup is still making it."""
    state = state_of(comm)
    if not isinstance(state, Endpoint):
        return None
    if state.is_opening:
        raise MPI.Exception(MPI.ERR_COMM)
    return state


def wrap_handle(comm: MPI.Comm) -> None:
    """Collective, unless it is wrapped already."""
    if usable_endpoint(comm) is not None:
        return
    if comm.Is_inter():
        mark(comm, HostOnly.INTERCOMM)
    else:
        agreement.open_endpoint(comm)


def wrap_if_possible(comm: MPI.Comm) -> None:
    """The same for a caller that never asked for `wrap`, and so must get its host traffic."""
    try:
        if comm and agreement.mpi_is_running():
            return wrap_handle(comm)
    except agreement.ThreadLevelError:
        pass
    leave_unwrapped(comm)


def leave_unwrapped(comm: MPI.Comm) -> None:
    if handle_state(comm) in (None, HostOnly.UNWRAPPED):
        mark(comm, HostOnly.UNWRAPPED)


def _await_idups(comm: MPI.Comm) -> Endpoint | None:
    if (endpoint := usable_endpoint(comm)) is not None:
        await_idups(endpoint)
    return endpoint


def _with_helper_paused(original: Method, /, *arguments: Any, **keywords: Any) -> Any:
    pause_helper(_LONGEST_PAUSE_SECONDS)
    try:
        return original(*arguments, **keywords)
    finally:
        resume_helper()


def derive(original: Method, parent: Any, /, *arguments: Any, **keywords: Any) -> MPI.Comm:
    if isinstance(parent, type):  # from a group, whose ranks use gpucomm if the world's do
        state = HostOnly.INTERCOMM if hasattr(parent, VIEW_SLOT) else state_of(MPI.COMM_WORLD)
    elif original.__name__ == "Create_group":  # which is not collective on the parent
        state = usable_endpoint(parent) or state_of(parent)
        parent.Get_group().Free()  # MPICH and its kin make the group on demand, but not there
    else:
        state = _await_idups(parent) or state_of(parent)
    if isinstance(parent, type) and workarounds.PROGRESS_BREAKS_CREATE_FROM_GROUP:
        original = functools.partial(_with_helper_paused, original)
    made: MPI.Comm = original(parent, *arguments, **keywords)
    if state is HostOnly.UNWRAPPED:
        leave_unwrapped(made)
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
    endpoint = _await_idups(parent)
    made: MPI.Comm = original(parent, local_leader, peer_comm, remote_leader, tag)
    may_merge = bytearray([endpoint is not None and isinstance(handle_state(peer_comm), Endpoint)])
    if endpoint is not None:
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
    if (endpoint := _await_idups(parent)) is None:
        return derive(original, parent, *arguments, **keywords)
    made: MPI.Comm = original(parent, *arguments, **keywords)
    agreement.wrap_duplicate(endpoint, made)
    return made


def start_duplicating(
    original: Method, parent: MPI.Comm, /, info: MPI.Info | None = None
) -> tuple[MPI.Comm, MPI.Request]:
    if (endpoint := usable_endpoint(parent)) is None:
        made, request = original(parent, info)
        if isinstance(state := handle_state(parent), HostOnly):
            mark(made, state, is_inherited=True)
        return made, request
    if must_hold_back(endpoint, info):
        made, making = copy_as(type(parent), MPI.COMM_NULL), None
    else:
        made, making = original(parent, info)
    return made, agreement.start_wrapping_duplicate(endpoint, made, making, info)


def release(original: Method, comm: MPI.Comm, /) -> None:
    if (endpoint := usable_endpoint(comm)) is None:
        copy = copy_as(MPI.Comm, comm)
        original(comm)
        forget(copy)
        return
    endpoint.flush()
    await_idups(endpoint)  # what one holds back is yet to be posted on this handle
    if not endpoint.has_devices:
        await_turn(endpoint)
    elif workarounds.FREE_BREAKS_POSTED_RECEIVES and original.__name__ == "Free":
        endpoint.anchor_receives()
    original(comm)
    endpoint.close()
    family.unregister(endpoint)
    for member in list(endpoint.family.members.values()):
        copy_handle(member, MPI.COMM_NULL)
    endpoint.raise_late_failure()


def start_barrier(original: Method, comm: MPI.Comm, /) -> MPI.Request:
    endpoint = endpoint_of(comm)
    request: MPI.Request
    if must_hold_back(endpoint, None):
        request = MPI.Request()
        keep(request, start_held_barrier(request, endpoint))
    else:
        request = original(comm)
    return request


def after_idups(original: Method, comm: MPI.Comm, /, *arguments: Any, **keywords: Any) -> Any:
    """mpi4py's own collective call, on an object that is no view, so that its result is none."""
    _await_idups(comm)
    return original(without_view(comm), *arguments, **keywords)
