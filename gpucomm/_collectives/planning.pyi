from typing import final

from gpucomm._mpi.collectives import KINDS as KINDS

ROLES: dict[str, tuple[str, str]]

@final
class CollectiveCall: ...

@final
class Edges:
    def __new__(cls, sources: list[int], destinations: list[int], is_grid: bool) -> Edges: ...
