from gpucomm._kernels.layout import Layout

OPERATORS: dict[str, int]
ELEMENTS: dict[str, int]

def is_defined(operator: str, element: str) -> bool: ...
def on_device(
    operator: str, element: str, target: int, sources: dict[str, int], elements: int, stream: int
) -> None: ...
def on_host(
    operator: str, element: str, target: int, sources: dict[str, int], elements: int
) -> None: ...
def widen(element: str, target: int, source: int, elements: int) -> None: ...
def narrow(element: str, target: int, source: int, elements: int) -> None: ...
def move(
    layout: Layout,
    base: int,
    packed: int,
    nbytes: int,
    stream: int,
    *,
    unpack: bool,
    first_byte: int = 0,
) -> None: ...
def may_block(packed: int) -> bool: ...
