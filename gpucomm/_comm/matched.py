"""mpi4py's Message: what a matched probe returns."""

from typing import Any

from mpi4py import MPI

from gpucomm._comm import pickles
from gpucomm._comm.family import find_mailbox
from gpucomm._comm.guards import refuse_device_buffers
from gpucomm._comm.mailbox import Mailbox
from gpucomm._comm.request import Request
from gpucomm._transport.endpoint import Endpoint, Match


class Message(MPI.Message):
    """Its handle is null where the probe had to open the message to learn its size."""

    __module__ = "gpucomm"
    __slots__ = ("_endpoint", "_mailbox", "_match")
    _endpoint: Endpoint
    _mailbox: Mailbox | None  # for an object's arrays, should the communicator be freed first
    _match: Match | None

    def __new__(cls, message: MPI.Message | None = None) -> "Message":
        self = super().__new__(cls, message)
        if isinstance(message, Message) and (match := message._own_match()) is not None:
            self._endpoint, self._mailbox, self._match = message._endpoint, message._mailbox, match
        return self

    def _own_match(self) -> Match | None:
        return getattr(self, "_match", None)

    def _settle(self, match: Match) -> None:
        match.copy_handle_to(self)
        self._match = None if match.is_received else match

    def __bool__(self) -> bool:
        return self._own_match() is not None or MPI.Message.__bool__(self)

    def __eq__(self, other: object) -> bool:
        if self._own_match() is not None and not MPI.Message.__bool__(self):
            return isinstance(other, Message) and other._own_match() is self._match
        return MPI.Message.__eq__(self, other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    @classmethod
    def Probe(
        cls,
        comm: MPI.Comm,
        source: int = MPI.ANY_SOURCE,
        tag: int = MPI.ANY_TAG,
        status: MPI.Status | None = None,
    ) -> Any:
        """Blocking test for a matched message."""
        return comm.Mprobe(source, tag, status)

    @classmethod
    def Iprobe(
        cls,
        comm: MPI.Comm,
        source: int = MPI.ANY_SOURCE,
        tag: int = MPI.ANY_TAG,
        status: MPI.Status | None = None,
    ) -> Any:
        """Nonblocking test for a matched message."""
        return comm.Improbe(source, tag, status)

    def Recv(self, buf: Any, status: MPI.Status | None = None) -> None:
        """Blocking receive of matched message."""
        match = self._own_match()
        if match is None:
            refuse_device_buffers("Message.Recv", [buf])
            return MPI.Message.Recv(self, buf, status)
        try:
            return self._endpoint.receive(buf, MPI.ANY_SOURCE, MPI.ANY_TAG, status, match)
        finally:
            self._settle(match)

    def Irecv(self, buf: Any) -> MPI.Request:
        """Nonblocking receive of matched message."""
        match = self._own_match()
        if match is None:
            refuse_device_buffers("Message.Irecv", [buf])
            return MPI.Message.Irecv(self, buf)
        request = Request()
        try:
            request._pending = self._endpoint.ireceive(
                request, buf, MPI.ANY_SOURCE, MPI.ANY_TAG, match
            )
        finally:
            self._settle(match)
        return request

    @classmethod
    def probe(
        cls,
        comm: MPI.Comm,
        source: int = MPI.ANY_SOURCE,
        tag: int = MPI.ANY_TAG,
        status: MPI.Status | None = None,
    ) -> Any:
        """Blocking test for a matched message."""
        return comm.mprobe(source, tag, status)

    @classmethod
    def iprobe(
        cls,
        comm: MPI.Comm,
        source: int = MPI.ANY_SOURCE,
        tag: int = MPI.ANY_TAG,
        status: MPI.Status | None = None,
    ) -> Any:
        """Nonblocking test for a matched message."""
        return comm.improbe(source, tag, status)

    def recv(self, status: MPI.Status | None = None) -> Any:
        """Blocking receive of matched message."""
        match = self._own_match()
        if match is None:
            return MPI.Message.recv(self, status)
        try:
            return pickles.receive_matched(self._endpoint, match, status)
        finally:
            self._settle(match)

    def irecv(self) -> MPI.Request:
        """Nonblocking receive of matched message."""
        match = self._own_match()
        if match is None:
            return MPI.Message.irecv(self)
        try:
            return pickles.ireceive_matched(self._endpoint, match)
        finally:
            self._settle(match)


def matched_probe(
    endpoint: Endpoint, source: int, tag: int, status: MPI.Status | None, blocking: bool
) -> Message | None:
    match = endpoint.probe(source, tag, status, blocking, True)
    if not isinstance(match, Match):
        return None
    message = Message()
    message._endpoint = endpoint
    message._mailbox = find_mailbox(endpoint.identity)
    message._settle(match)
    return message
