from typing import final

@final
class ProgressPause:
    def __new__(cls, seconds: float) -> ProgressPause: ...
