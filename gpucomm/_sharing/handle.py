"""The handle that consumers open."""

from collections.abc import Callable
from typing import Any, final

from gpucomm._base.errors import BufferTypeError
from gpucomm._sharing import handle_format, lease


@final
class SharedHandle:
    """Names an export. Any process of the same user on this machine can open it.

    It travels by pickle, or as ``bytes(handle)``. Keep it as secret as the arrays.
    """

    __slots__ = ("_exporter", "_machine", "_token")
    __module__ = "gpucomm"  # pickles must not depend on private names

    _exporter: bytes
    _machine: bytes
    _token: bytes

    def __init__(self, data: bytes | bytearray | memoryview) -> None:
        if not isinstance(data, bytes | bytearray | memoryview):
            raise BufferTypeError(f"a handle is read from bytes, not from {type(data).__name__}")
        self._machine, self._exporter, self._token = handle_format.decode(bytes(data))

    @classmethod
    def from_bytes(cls, data: bytes | bytearray | memoryview) -> "SharedHandle":
        """The handle that ``bytes(handle)`` was made from."""
        return cls(data)

    def open(self) -> Any:
        """A `DeviceArray` over the exported memory, which is also a context manager; or the tree
        that was shared, with one for each of its arrays.

        Returns once the work that was queued on the arrays' streams before `share` has ended, so
        a view is good on any stream. Raises a `SharingError` that names what stands in the way.
        """
        return lease.open_view(self._machine, self._exporter, self._token)

    def __bytes__(self) -> bytes:
        return handle_format.encode(self._machine, self._exporter, self._token)

    def __reduce__(self) -> tuple[Callable[[bytes], "SharedHandle"], tuple[bytes]]:
        return SharedHandle, (bytes(self),)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, SharedHandle):
            return NotImplemented
        return bytes(self) == bytes(other)

    def __hash__(self) -> int:
        return hash(self._token)

    def __repr__(self) -> str:
        return f"<gpucomm.SharedHandle from exporter {self._exporter.hex()[:8]}>"


def make_handle(machine: bytes, exporter: bytes, token: bytes) -> SharedHandle:
    handle = SharedHandle.__new__(SharedHandle)
    handle._machine = machine
    handle._exporter = exporter
    handle._token = token
    return handle
