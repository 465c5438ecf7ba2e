"""The buffer behind buffered sends: the process's, and a communicator's own.

A buffered send that waits for its stream has not reached MPI yet. So whatever detaches or flushes
a buffer first waits until those sends have.
"""

from typing import Any, cast

import numpy as np
from mpi4py import MPI

from gpucomm._comm.entry import entry
from gpucomm._comm.family import every_endpoint
from gpucomm._comm.point_to_point import endpoint_of
from gpucomm._comm.request import Request
from gpucomm._memory.protocols import inspect
from gpucomm._message.screening import holds_device_memory


class _StandIn(np.ndarray[Any, Any]):
    """Host memory that MPI gets in place of a device array."""

    device_array: object


def _for_mpi(buf: Any) -> Any:
    if isinstance(buf, int) or not holds_device_memory(buf):  # BUFFER_AUTOMATIC is an int
        return buf
    stand_in = _StandIn(inspect(buf).nbytes, np.uint8)
    stand_in.device_array = buf
    return stand_in


def _as_attached(detached: object) -> Any:
    return detached.device_array if isinstance(detached, _StandIn) else detached


def _post_all_held_sends() -> None:
    for endpoint in every_endpoint():
        endpoint.flush()


@entry
def Attach_buffer(buf: Any) -> None:
    """Attach a user-provided buffer for sending in buffered mode."""
    MPI.Attach_buffer(_for_mpi(buf))


@entry
def Detach_buffer() -> Any:
    """Remove an existing attached buffer."""
    _post_all_held_sends()
    return _as_attached(MPI.Detach_buffer())


@entry
def Flush_buffer() -> None:
    """Block until all buffered messages have been transmitted."""
    _post_all_held_sends()
    MPI.Flush_buffer()


@entry
def Iflush_buffer() -> Request:
    """Nonblocking flush for buffered messages."""
    _post_all_held_sends()
    return Request(MPI.Iflush_buffer())


class Buffered:
    __slots__ = ()

    def _with_sends_posted(self) -> MPI.Comm:
        comm = cast(MPI.Comm, self)
        endpoint_of(comm).flush()
        return comm

    def Attach_buffer(self, buf: Any) -> None:
        """Attach a user-provided buffer for sending in buffered mode."""
        MPI.Comm.Attach_buffer(cast(MPI.Comm, self), _for_mpi(buf))

    def Detach_buffer(self) -> Any:
        """Remove an existing attached buffer."""
        return _as_attached(MPI.Comm.Detach_buffer(self._with_sends_posted()))

    def Flush_buffer(self) -> None:
        """Block until all buffered messages have been transmitted."""
        MPI.Comm.Flush_buffer(self._with_sends_posted())

    def Iflush_buffer(self) -> Request:
        """Nonblocking flush for buffered messages."""
        return Request(MPI.Comm.Iflush_buffer(self._with_sends_posted()))
