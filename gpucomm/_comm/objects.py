"""The point-to-point calls on objects, with mpi4py's signatures."""

from typing import Any, Literal

from mpi4py import MPI
from mpi4py.MPI import ANY_SOURCE, ANY_TAG

from gpucomm._comm.handles import comm_view_of
from gpucomm._comm.matched import matched_probe
from gpucomm._objects.api import messages
from gpucomm._p2p.api import BUFFERED_MODE, STANDARD_MODE, SYNCHRONOUS_MODE


class Objects:
    def send(self: Any, obj: Any, dest: int, tag: int = 0) -> None:
        """Send in standard mode."""
        messages.send(comm_view_of(self), obj, dest, tag, STANDARD_MODE)

    def bsend(self: Any, obj: Any, dest: int, tag: int = 0) -> None:
        """Send in buffered mode."""
        messages.send(comm_view_of(self), obj, dest, tag, BUFFERED_MODE)

    def ssend(self: Any, obj: Any, dest: int, tag: int = 0) -> None:
        """Send in synchronous mode."""
        messages.send(comm_view_of(self), obj, dest, tag, SYNCHRONOUS_MODE)

    def isend(self: Any, obj: Any, dest: int, tag: int = 0) -> MPI.Request:
        """Nonblocking send."""
        return messages.isend(comm_view_of(self), obj, dest, tag, STANDARD_MODE)

    def ibsend(self: Any, obj: Any, dest: int, tag: int = 0) -> MPI.Request:
        """Nonblocking send in buffered mode."""
        return messages.isend(comm_view_of(self), obj, dest, tag, BUFFERED_MODE)

    def issend(self: Any, obj: Any, dest: int, tag: int = 0) -> MPI.Request:
        """Nonblocking send in synchronous mode."""
        return messages.isend(comm_view_of(self), obj, dest, tag, SYNCHRONOUS_MODE)

    def recv(
        self: Any,
        buf: Any = None,
        source: int = ANY_SOURCE,
        tag: int = ANY_TAG,
        status: MPI.Status | None = None,
    ) -> Any:
        """Receive."""
        return messages.receive(comm_view_of(self), buf, source, tag, status)

    def irecv(
        self: Any, buf: Any = None, source: int = ANY_SOURCE, tag: int = ANY_TAG
    ) -> MPI.Request:
        """Nonblocking receive."""
        return messages.ireceive(comm_view_of(self), buf, source, tag)

    def sendrecv(
        self: Any,
        sendobj: Any,
        dest: int,
        sendtag: int = 0,
        recvbuf: Any = None,
        source: int = ANY_SOURCE,
        recvtag: int = ANY_TAG,
        status: MPI.Status | None = None,
    ) -> Any:
        """Send and receive."""
        return messages.exchange(
            comm_view_of(self), sendobj, dest, sendtag, recvbuf, source, recvtag, status
        )

    def probe(
        self: Any, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: MPI.Status | None = None
    ) -> Literal[True]:
        """Blocking test for a message."""
        comm_view_of(self).probe(source, tag, status, True, False)
        return True

    def iprobe(
        self: Any, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: MPI.Status | None = None
    ) -> bool:
        """Nonblocking test for a message."""
        return bool(comm_view_of(self).probe(source, tag, status, False, False))

    def mprobe(
        self: Any, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: MPI.Status | None = None
    ) -> MPI.Message:
        """Blocking test for a matched message."""
        message = matched_probe(comm_view_of(self), source, tag, status, True)
        assert message is not None
        return message

    def improbe(
        self: Any, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: MPI.Status | None = None
    ) -> MPI.Message | None:
        """Nonblocking test for a matched message."""
        return matched_probe(comm_view_of(self), source, tag, status, False)
