from typing import Any

from typing_extensions import disjoint_base

@disjoint_base
class Message: ...

def explain(spec: object, writable: bool = False, ordered: bool = True) -> dict[str, Any]: ...
