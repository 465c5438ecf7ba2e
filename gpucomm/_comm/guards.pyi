from collections.abc import Callable
from typing import Any

def guarded(
    original: Callable[..., Any],
    *,
    parameter: tuple[int, str] | None = None,
    why: Callable[[Any], str] | None = None,
) -> Callable[..., Any]: ...
def holds_device_memory(spec: object) -> bool: ...
