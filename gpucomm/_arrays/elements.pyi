from typing import Any, final

import numpy as np

@final
class Element:
    @property
    def name(self) -> str: ...
    @property
    def itemsize(self) -> int: ...
    @property
    def dtype(self) -> np.dtype[Any]: ...

def element_of(dtype: object) -> Element: ...
