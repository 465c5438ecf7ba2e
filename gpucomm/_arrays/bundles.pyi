from typing import final

@final
class Bundle:
    def __new__(cls, arrays: tuple[object, ...]) -> Bundle: ...
    @property
    def arrays(self) -> tuple[object, ...]: ...
