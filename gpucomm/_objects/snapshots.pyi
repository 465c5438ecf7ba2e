from collections.abc import Sequence

from gpucomm._memory.api import Scratch

def pack(
    address: int, dims: Sequence[tuple[int, int]], itemsize: int, stream: int, owner: object
) -> Scratch: ...
def make_wait(address: int, later: int, earlier: int) -> None: ...
