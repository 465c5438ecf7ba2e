from gpucomm._kernels.layout import Layout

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
