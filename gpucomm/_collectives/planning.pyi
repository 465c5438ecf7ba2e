from typing import final

@final
class Edges:
    def __new__(cls, sources: list[int], destinations: list[int], is_grid: bool) -> Edges: ...
