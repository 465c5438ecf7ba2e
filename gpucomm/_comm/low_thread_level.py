"""Calls that would block inside MPI, on a communicator where some rank has no progress thread.

A peer may need this rank's engine before it can join such a call. So the ranks first wait for each
other in a way that makes progress, after which none needs another's engine.
"""

import functools
import re
import threading
from collections.abc import Callable
from typing import Any

from mpi4py import MPI

from gpucomm._collectives.api import ROLES
from gpucomm._comm import methods
from gpucomm._comm.collectives import Collectives
from gpucomm._comm.handles import comm_view_of, require_open, state_of
from gpucomm._comm.views import is_plain
from gpucomm._mpi import originals
from gpucomm._mpi.internals import replace
from gpucomm._p2p.api import CommView

Method = Callable[..., Any]

# They are nonblocking, or not collective on their communicator.
_WITHOUT_BARRIER = {"Ibarrier", "Idup", "Idup_with_info", "Create_group", "Shrink"}
_WITH_BARRIER = methods.WAITING_INSIDE_MPI - _WITHOUT_BARRIER | {
    *("Spawn", "Spawn_multiple", "Accept", "Connect", "Disconnect")
}
_FILE_COLLECTIVES = [
    *(name for name in methods.OTHER_CLASSES["File"] if re.match("[RW].*_(all|ordered)", name)),
    *("Set_size", "Preallocate", "Set_info", "Set_view", "Set_atomicity", "Sync", "Seek_shared"),
]
# For each class: its constructors with the place of their communicator, its collective methods,
# and the one that frees it.
_COLLECTIVE_OBJECTS = {
    MPI.File: ({"Open": 0}, _FILE_COLLECTIVES, "Close"),
    MPI.Win: (
        {"Create": 3, "Allocate": 3, "Allocate_shared": 3, "Create_dynamic": 1},
        ["Fence", "Set_info"],
        "Free",
    ),
}
# By class and handle: a duplicate of the communicator, which the program may free first.
_duplicates: dict[tuple[type, int], MPI.Comm] = {}
_first_call = threading.Lock()  # never released


def _barrier(comm: MPI.Comm) -> None:
    MPI.Request.Wait(MPI.Comm.Ibarrier(comm))


def barrier_if_needed(comm: MPI.Comm) -> None:
    """Before a further blocking step, inside a call on a wrapped communicator."""
    if comm_view_of(comm).state.lacks_threads:
        _barrier(comm)


def comm_method(name: str, if_wrapped: Method) -> Method | None:
    """None if the usual method makes progress as it waits."""

    def as_nonblocking(comm: MPI.Comm, /, *arguments: Any, **keywords: Any) -> None:
        start = getattr(Collectives, f"I{name.lower()}", MPI.Comm.Ibarrier)
        MPI.Request.Wait(start(comm, *arguments, **keywords))

    def after_barrier(comm: MPI.Comm, /, *arguments: Any, **keywords: Any) -> Any:
        require_open(comm_view_of(comm))
        _barrier(comm)
        return if_wrapped(comm, *arguments, **keywords)

    if name in ROLES or name in ("Barrier", "barrier"):
        return as_nonblocking
    return after_barrier if name in _WITH_BARRIER else None


def _constructor(kind: type, method: Method, place: int) -> Method:
    @functools.wraps(method)
    def construct(cls: type, /, *arguments: Any, **keywords: Any) -> Any:
        comm = arguments[place] if len(arguments) > place else keywords.get("comm")
        state = state_of(comm) if isinstance(comm, MPI.Comm) and not is_plain(comm) else None
        if not isinstance(state, CommView) or not state.state.lacks_threads:
            made = method(cls, *arguments, **keywords)
            _duplicates.pop((kind, made.handle), None)  # C code has freed that one
            return made
        assert comm is not None
        _barrier(comm)
        made = method(cls, *arguments, **keywords)
        _duplicates[kind, made.handle] = originals.Comm.Split(MPI.Intracomm(comm))
        return made

    return construct


def _collective(kind: type, method: Method, frees: bool) -> Method:
    @functools.wraps(method)
    def call(self: Any, /, *arguments: Any, **keywords: Any) -> Any:
        key = kind, self.handle
        if key in _duplicates:
            _barrier(_duplicates[key])
            if frees:
                _duplicates.pop(key).Free()
        return method(self, *arguments, **keywords)

    return call


def intercept_files_and_windows() -> None:
    """Only once such a communicator exists, so that other programs pay nothing."""
    if not _first_call.acquire(blocking=False):
        return
    for kind, (constructors, collectives, freeing) in _COLLECTIVE_OBJECTS.items():
        for name, place in constructors.items():
            replace(kind, name, classmethod(_constructor(kind, vars(kind)[name].__func__, place)))
        for name in (*collectives, freeing):
            replace(kind, name, _collective(kind, vars(kind)[name], name == freeing))
