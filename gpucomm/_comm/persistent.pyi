from collections.abc import Callable
from typing import Any, final

from mpi4py import MPI

from gpucomm._p2p.comm_view import Endpoint

METHODS: dict[str, Callable[..., Any]]

@final
class Plan: ...

class Prequest(MPI.Prequest):
    __slots__ = ("_plan",)

def persistent_request(
    comm: MPI.Comm, endpoint: Endpoint, spec: object, peer: int, tag: int, mode: int | None
) -> MPI.Prequest: ...
def persistent_collective(
    start: Callable[[MPI.Prequest], object], kept: object
) -> MPI.Prequest: ...
def adopt_plan(request: MPI.Request) -> None: ...
def lasting_blocks(spec: object, held: list[MPI.Datatype]) -> object: ...
