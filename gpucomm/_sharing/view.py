"""The array that opening a handle gives."""

from collections.abc import Callable
from typing import NoReturn, Protocol

from gpucomm._arrays.api import DeviceArray
from gpucomm._base.errors import BufferAccessError


class ViewOwner(Protocol):
    def exporter_alive(self) -> bool: ...
    def close_view(self, unpin: Callable[[], None]) -> None: ...


class SharedView(DeviceArray):
    """A `DeviceArray` over an exported array's memory."""

    __slots__ = ("_lease",)
    _lease: ViewOwner

    def exporter_alive(self) -> bool:
        """Whether the process that owns the memory still runs. Once not, stop using the view."""
        if self._description is None:
            raise BufferAccessError("the array is closed")
        return self._lease.exporter_alive()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a shared view's pickle would be a copy: send its handle, or view[...]")

    def close(self) -> None:
        """Let go of the memory, which stays mapped as long as any array made from this one.

        Letting go of the last one waits for this process's work on the GPU.
        """
        self._lease.close_view(super().close)
