"""The buffer behind buffered sends: the process's, a session's or a communicator's.

A buffered send that waits for its stream has not reached MPI yet. So whatever detaches or flushes
a buffer first waits until those sends have.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np
from mpi4py import MPI

from gpucomm._arrays.api import inspect
from gpucomm._comm.guards import holds_device_memory
from gpucomm._comm.handles import state_of
from gpucomm._p2p.api import CommView, open_states


class _HostCopy(np.ndarray[Any, Any]):
    """Host memory that MPI gets in place of a device array."""

    device_array: object


def _for_mpi(buf: Any) -> Any:
    if isinstance(buf, int) or not holds_device_memory(buf):  # BUFFER_AUTOMATIC is an int
        return buf
    on_host = _HostCopy(inspect(buf).nbytes, np.uint8)
    on_host.device_array = buf
    return on_host


def _lacks_progress_thread() -> bool:
    """A receiver may then need this rank's engine before it can take the buffered messages."""
    return any(state.lacks_threads for state in open_states())


def around(original: Callable[..., Any]) -> Callable[..., Any]:
    """For mpi4py's Attach_buffer, Detach_buffer, Flush_buffer or Iflush_buffer, in any form."""
    owners = original.__qualname__.count(".")

    def attach(*arguments: Any, **keywords: Any) -> Any:
        buffers = map(_for_mpi, arguments[owners:])
        named = {name: _for_mpi(value) for name, value in keywords.items()}
        return original(*arguments[:owners], *buffers, **named)

    def after_sends(*owner: Any) -> Any:
        if not owner or not isinstance(owner[0], MPI.Comm):
            for state in open_states():
                state.flush()
        elif isinstance(comm_view := state_of(owner[0]), CommView):
            comm_view.state.flush()
        if original.__name__ != "Iflush_buffer" and _lacks_progress_thread():
            # Before MPI 4.1 there is no such call. If no buffer is attached, the original says so.
            with contextlib.suppress(NotImplementedError, MPI.Exception):
                (owner[0] if owner else MPI).Iflush_buffer().Wait()
        result = original(*owner)
        return result.device_array if isinstance(result, _HostCopy) else result

    return attach if original.__name__ == "Attach_buffer" else after_sends
