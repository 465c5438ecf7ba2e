"""The methods of a Message, which a matched probe returns.

Its handle is null where the probe had to open the message to learn its size.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from mpi4py import MPI

from gpucomm._comm.copied import communicators
from gpucomm._comm.guards import guarded
from gpucomm._mpi import originals
from gpucomm._mpi.internals import keep, kept_by
from gpucomm._objects.api import messages
from gpucomm._p2p.api import CommView, Match


@dataclass(frozen=True, eq=False)
class _Matched:
    """What the copies of one message share."""

    comm_view: CommView
    match: Match
    handle: int


_by_handle: weakref.WeakValueDictionary[int, _Matched] = weakref.WeakValueDictionary()


def matched_probe(
    comm_view: CommView, source: int, tag: int, status: MPI.Status | None, blocking: bool
) -> MPI.Message | None:
    match = comm_view.probe(source, tag, status, blocking, True)
    if not isinstance(match, Match):
        return None
    message = MPI.Message()
    match.copy_handle_to(message)
    matched = _Matched(comm_view, match, message.handle)
    if message and message != MPI.MESSAGE_NO_PROC:
        _by_handle[message.handle] = matched
    keep(message, matched)
    return message


def adopt_match(message: MPI.Message) -> None:
    """For an object that was made from a bare handle."""
    matched = _by_handle.get(message.handle)
    if matched is not None and not matched.match.is_received:
        keep(message, matched)


def _matched(message: object) -> _Matched | None:
    if not isinstance(message, MPI.Message) or not isinstance(kept := kept_by(message), _Matched):
        return None
    return kept if kept.handle == message.handle else None  # else C code has received it


def _opened(message: object) -> Match | None:
    matched = _matched(message)
    if matched is None or matched.match.is_received or matched.handle != MPI.MESSAGE_NULL.handle:
        return None
    return matched.match


def _receiving(name: str, receive: Callable[..., Any]) -> Callable[..., Any]:
    original = getattr(originals.Message, name)
    unless_on_device = guarded(original) if name.islower() else communicators.method(original)

    def method(self: MPI.Message, *arguments: Any, **keywords: Any) -> Any:
        if (matched := _matched(self)) is None:
            chosen = original if self == MPI.MESSAGE_NO_PROC else unless_on_device
            return chosen(self, *arguments, **keywords)
        try:
            return receive(matched.comm_view, matched.match, *arguments, **keywords)
        finally:
            if matched.match.is_received:
                matched.match.copy_handle_to(self)
                keep(self, None)

    return method


def _receive(comm_view: CommView, match: Match, buf: Any, status: MPI.Status | None = None) -> None:
    comm_view.receive(buf, MPI.ANY_SOURCE, MPI.ANY_TAG, status, match)


def _start_receive(comm_view: CommView, match: Match, buf: Any) -> MPI.Request:
    request = MPI.Request()
    keep(request, comm_view.ireceive(request, buf, MPI.ANY_SOURCE, MPI.ANY_TAG, match))
    return request


def _probing(name: str) -> Callable[..., Any]:
    def method(cls: type[MPI.Message], comm: MPI.Comm, *arguments: Any, **keywords: Any) -> Any:
        if not isinstance(comm, MPI.Comm):
            raise TypeError(f"expected an MPI.Comm, got {type(comm).__name__}")
        message = getattr(MPI.Comm, name)(comm, *arguments, **keywords)
        return None if message is None else MPI.Message.__new__(cls, message)

    return method


def _is_true(self: MPI.Message) -> bool:
    return originals.Message.__bool__(self) or _opened(self) is not None


def _equals(self: MPI.Message, other: object) -> Any:
    if not isinstance(other, MPI.Message):
        return NotImplemented
    return self.handle == other.handle and _opened(self) is _opened(other)


def _differs(self: MPI.Message, other: object) -> Any:
    return not _equals(self, other) if isinstance(other, MPI.Message) else NotImplemented


METHODS: dict[str, Callable[..., Any]] = {
    "Probe": _probing("Mprobe"),
    "Iprobe": _probing("Improbe"),
    "probe": _probing("mprobe"),
    "iprobe": _probing("improbe"),
    "Recv": _receiving("Recv", _receive),
    "Irecv": _receiving("Irecv", _start_receive),
    "recv": _receiving("recv", messages.receive_matched),
    "irecv": _receiving("irecv", messages.ireceive_matched),
    "__bool__": _is_true,
    "__eq__": _equals,
    "__ne__": _differs,
}
