"""gpucomm's exceptions. Errors of MPI itself stay ``mpi4py.MPI.Exception``."""

import pkgutil
from typing import Any


class GpucommError(Exception):
    """The base of every error that gpucomm raises itself."""

    __module__ = "gpucomm"

    def __init_subclass__(cls) -> None:
        """A traceback shows only names that a program can catch.

        The classes of this file are public. Any other of gpucomm's goes by its first base's name.
        """
        if cls.__module__ == __name__:
            cls.__module__ = "gpucomm"
        elif cls.__module__.startswith("gpucomm._"):
            _private_paths[cls] = f"{cls.__module__}:{cls.__qualname__}"
            cls.__module__ = "gpucomm"
            cls.__name__ = cls.__qualname__ = cls.__bases__[0].__name__

    def __reduce__(self) -> tuple[Any, ...]:
        usual: Any = super().__reduce__()
        if type(self) in _private_paths:  # which pickle would not find by its name
            return _private_error, (_private_paths[type(self)], *self.args), *usual[2:]
        return tuple(usual)


_private_paths: dict[type, str] = {}


def _private_error(path: str, *arguments: object) -> object:
    """Pickles name this function."""
    return pkgutil.resolve_name(path)(*arguments)


class SettingError(GpucommError, ValueError):
    """A ``GPUCOMM_*`` environment variable cannot be read."""


class DriverUnavailableError(GpucommError, RuntimeError):
    """There is no usable CUDA driver."""


class DriverError(GpucommError, RuntimeError):
    """A CUDA driver call failed: ``call`` is its symbol, ``code`` and ``name`` its result."""

    def __init__(self, call: str, code: int, name: str, detail: str = "") -> None:
        super().__init__(call, code, name, detail)
        self.call = call
        self.code = code
        self.name = name

    def __str__(self) -> str:
        code = self.code if self.code >= 0 else f"errno {-self.code}"
        summary = f"{self.call} failed with {self.name} ({code})"
        return f"{summary}: {self.args[3]}" if self.args[3] else summary


# These three keep the built-in classes that mpi4py raises for the same mistakes.
class BufferTypeError(GpucommError, TypeError):
    """The object is not an array or a message form."""


class BufferValueError(GpucommError, ValueError):
    """A count, displacement or shape does not fit the buffer."""


class BufferAccessError(GpucommError, BufferError):
    """The array cannot be used this way: read-only, not contiguous, or lazily transformed."""


class UnsupportedError(GpucommError, NotImplementedError):
    """The call is legal in mpi4py, but gpucomm cannot carry it out safely."""


class TransferError(GpucommError, RuntimeError):
    """A message could not be delivered: no route could carry it, or the peer failed."""


class SharingError(GpucommError, RuntimeError):
    """A shared array cannot be opened. The subclasses name the usual causes."""


class DamagedHandleError(SharingError, ValueError):
    """The bytes are not those that the exporter made."""


class TruncatedHandleError(DamagedHandleError):
    """The end of the handle is missing."""


class HandleVersionError(SharingError, ValueError):
    """The handle is in a format that this gpucomm does not read."""


class RevokedHandleError(SharingError):
    """The exporter has revoked the handle."""


class ForeignHandleError(SharingError):
    """The handle belongs to another machine or another user."""


class ExporterGoneError(SharingError):
    """The process that made the handle has ended."""
