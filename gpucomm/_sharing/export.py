"""`share` and what it returns."""

import math
import operator
from typing import final

from gpucomm._sharing import listener, wire
from gpucomm._sharing.exported import Exported
from gpucomm._sharing.handle import SharedHandle, make_handle


@final
class Export:
    """Arrays on offer to other processes. `share` makes it; leaving a ``with`` revokes it.

    The arrays stay alive until the export is revoked and every view is closed. Once `handle` has
    been read, dropping this object does not revoke it, since a consumer may be about to open it.
    """

    __slots__ = ("_handle", "_offer")
    __module__ = "gpucomm"

    def __init__(self, offer: listener.Offer) -> None:
        self._offer = offer
        self._handle = make_handle(wire.THIS_MACHINE, offer.listener.name, offer.token)

    @property
    def handle(self) -> SharedHandle:
        self._offer.publish()
        return self._handle

    def revoke(self) -> None:
        """Refuse new opens. Views that are open stay valid, and this does not wait for them."""
        self._offer.revoke()

    def wait_closed(self, timeout: float | None = None) -> bool:
        """Wait until no view is open, or return False after `timeout` seconds.

        A handle that nobody has opened yet is no view.
        """
        if timeout is not None and math.isnan(timeout):
            raise ValueError("timeout must be a number of seconds or None, not NaN")
        return self._offer.wait_closed(timeout)

    def __enter__(self) -> "Export":
        return self

    def __exit__(self, *exception: object) -> None:
        self.revoke()

    def __reduce__(self) -> str:
        raise TypeError("an Export stays in its process: send its .handle instead")

    def __repr__(self) -> str:
        return f"<gpucomm.Export, {'revoked' if self._offer.revoked else 'on offer'}>"


def share(array: object, *, copy: bool = False, opens: int | None = None) -> Export:
    """Offer device arrays to other processes on this machine.

    It does not wait for the GPU, unless it copies or is the process's first use of VMM memory.

    Parameters
    ----------
    array
        Any device array that messages take, slices and strided views included. Or a tree: a nest of
        dicts, lists and tuples, whose other leaves are numbers, strings, bytes and None.
    copy
        Share a snapshot in an allocation of its own, which waits for the arrays' streams. It works
        for any device memory, and keeps the rest of the arrays' allocations private.
    opens
        Revoke the export once this many processes have opened it.
    """
    if opens is not None:
        if isinstance(opens, bool) or not hasattr(opens, "__index__"):
            raise TypeError(f"opens must be a number of processes or None, not {opens!r}")
        if (opens := operator.index(opens)) < 1:
            raise ValueError(f"opens must be 1 or more, not {opens}")
    exported = Exported(array, copy=copy, counts_opens=opens is not None)
    return Export(listener.Offer(listener.get(), exported, opens))
