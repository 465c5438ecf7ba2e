from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Result = TypeVar("_Result")

def install() -> None: ...
def uninterrupted(function: _Function) -> _Function: ...
def call_locked(
    lock: AbstractContextManager[object], function: Callable[..., _Result], /, *arguments: Any
) -> _Result: ...
