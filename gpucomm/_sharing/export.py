"""`share` and what it returns."""

import math
from typing import final

from gpucomm._base.errors import BufferTypeError
from gpucomm._sharing import listener, wire
from gpucomm._sharing.copying import isolated_copy
from gpucomm._sharing.handle import SharedHandle, make_handle
from gpucomm._sharing.source import Source, describe_device_array


@final
class Export:
    """An array on offer to other processes. `share` makes it; leaving a ``with`` revokes it.

    The array stays alive until the export is revoked and every view is closed. Once `handle` has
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


def share(array: object, *, copy: bool = False) -> Export:
    """Offer a device array to other processes on this machine, without waiting for the GPU.

    Parameters
    ----------
    array
        Any device array that messages take, slices and strided views included.
    copy
        Share a snapshot in an allocation of its own, which waits for the array's stream. It works
        for pool, VMM and managed memory, and keeps the rest of the array's allocation private.
    """
    found = describe_device_array(array)
    if len(found.element.name) > wire.MAX_REPLY_SIZE // 8:
        raise BufferTypeError("the array's record type has too many fields: share it as bytes")
    server = listener.get()
    return Export(listener.Offer(server, Source(isolated_copy(found) if copy else found)))
