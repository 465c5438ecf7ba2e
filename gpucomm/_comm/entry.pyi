from collections.abc import Callable, Iterable
from typing import Any, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])

def entry(
    function: _Function, *, like: Callable[..., Any] | None = None, is_watched: bool = False
) -> _Function: ...
def buffer_entry(
    function: Callable[..., Any],
    original: Callable[..., Any],
    buffers: Iterable[str],
    open_work: dict[Any, Any] | None = None,
) -> Callable[..., Any]: ...
def comm_entry(
    owner: type,
    original: _Function,
    *,
    if_wrapped: Callable[..., Any],
    if_host_only: Callable[..., Any],
    if_plain: Callable[..., Any] | None,
    if_threadless: Callable[..., Any] | None,
    raises_late_failures: bool,
    is_watched: bool,
) -> _Function: ...
