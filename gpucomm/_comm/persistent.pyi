from collections.abc import Callable
from typing import Any, final

from mpi4py import MPI

from gpucomm._p2p.api import CommView

METHODS: dict[str, Callable[..., Any]]

@final
class Persistent: ...

class Prequest(MPI.Prequest):
    __slots__ = ("_plan",)

def persistent_request(
    comm: MPI.Comm, comm_view: CommView, spec: object, peer: int, tag: int, mode: int | None
) -> MPI.Prequest: ...
def persistent_collective(
    start: Callable[[MPI.Prequest], object], kept: object
) -> MPI.Prequest: ...
def adopt_persistent(request: MPI.Request) -> None: ...
def lasting_blocks(spec: object, held: list[MPI.Datatype]) -> object: ...
