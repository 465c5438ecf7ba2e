from collections.abc import Callable
from typing import Any, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])

def entry(
    function: _Function, *, raises_late_failures: bool = False, is_watched: bool = False
) -> _Function: ...
