"""The receive of an exchange that counts as made, though its send could not start."""

from __future__ import annotations

import contextlib
import time
from typing import TYPE_CHECKING

from mpi4py import MPI

from gpucomm._base import settings
from gpucomm._base.errors import GpucommError
from gpucomm._message.own_memory import scrap

if TYPE_CHECKING:
    from gpucomm._p2p.comm_view import Endpoint


def discard_message(endpoint: Endpoint, source: int, tag: int) -> object:
    """Left behind, it would hang its sender or meet a later receive. But it may be an answer that
    never comes, so the wait is limited. It lands on the host, since the driver may be broken.
    Returns the message that holds it, or None."""
    deadline = time.monotonic() + settings.ANSWER_TIMEOUT
    with contextlib.suppress(GpucommError, MPI.Exception, MemoryError):
        while source != MPI.PROC_NULL and time.monotonic() < deadline:
            match = endpoint.probe(source, tag, None, False, True)
            if not isinstance(match, bool):
                room = scrap(match.size)
                endpoint.receive(room, source, tag, None, match)
                return room
            time.sleep(0.001)
    return None
