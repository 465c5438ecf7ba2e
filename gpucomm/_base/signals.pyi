from collections.abc import Callable
from typing import Any, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])

def install() -> None: ...
def uninterrupted(function: _Function) -> _Function: ...
