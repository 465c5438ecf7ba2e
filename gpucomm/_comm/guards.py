"""Keeps device addresses away from the methods that would hand them to MPI."""

import functools
import inspect
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any

from gpucomm._base.errors import UnsupportedError
from gpucomm._message.screening import holds_device_memory

# Where the calls on objects take a buffer for the pickle: its position and its keyword.
_PICKLE_BUFFERS = {"recv": (0, "buf"), "irecv": (0, "buf"), "sendrecv": (3, "recvbuf")}


def refuse_device_buffers(method: str, arguments: Iterable[object], cause: str = "") -> None:
    for argument in arguments:
        if holds_device_memory(argument):
            raise UnsupportedError(
                f"{method} does not take device buffers{cause or '; pass a host copy'}"
            )


def pickle_buffers(name: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> list[Any]:
    """Of the arguments of a call on objects, those that MPI would get unpickled."""
    if name not in _PICKLE_BUFFERS:
        return []
    position, keyword = _PICKLE_BUFFERS[name]
    return [*arguments[position : position + 1], keywords.get(keyword)]


def around(plain: Callable[..., Any], body: Callable[..., Any]) -> Any:
    """A method, or a class method if `plain` is one, with its name and signature.

    It calls `body` with the unbound `plain`, and then its own arguments.
    """
    function = getattr(plain, "__func__", plain)

    @functools.wraps(function)
    def method(self: Any, *arguments: Any, **keywords: Any) -> Any:
        return body(function, self, *arguments, **keywords)

    return classmethod(method) if inspect.ismethod(plain) else method


def host_only(name: str, plain: Callable[..., Any]) -> Any:
    """mpi4py's method or class method, refusing device memory in any argument."""

    def guarded(
        function: Callable[..., Any], self: Any, /, *arguments: Any, **keywords: Any
    ) -> Any:
        owner = self if isinstance(self, type) else type(self)
        refuse_device_buffers(f"{owner.__name__}.{name}", (*arguments, *keywords.values()))
        return function(self, *arguments, **keywords)

    return around(plain, guarded)


def public_methods(plain_class: type) -> Iterator[tuple[str, Callable[..., Any]]]:
    """Those that the class itself defines."""
    for name in vars(plain_class):
        if not name.startswith("_") and callable(method := getattr(plain_class, name)):
            yield name, method


def guard_unknown_methods(plain_class: type, wrapper: type, known: Container[str]) -> None:
    for name, plain in public_methods(plain_class):
        if name not in known:
            setattr(wrapper, name, host_only(name, plain))
