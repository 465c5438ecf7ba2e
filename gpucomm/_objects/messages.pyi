from typing import Any

from mpi4py import MPI

from gpucomm._objects.pickling import Arrays
from gpucomm._p2p.comm_view import CommView, Match

def serialise(obj: object) -> tuple[bytes, Arrays]: ...
def send(comm_view: CommView, obj: object, dest: int, tag: int, mode: int) -> None: ...
def isend(comm_view: CommView, obj: object, dest: int, tag: int, mode: int) -> MPI.Request: ...
def receive(
    comm_view: CommView, buf: object, source: int, tag: int, status: MPI.Status | None
) -> Any: ...
def receive_matched(comm_view: CommView, match: Match, status: MPI.Status | None = None) -> Any: ...
def exchange(
    comm_view: CommView,
    obj: object,
    dest: int,
    send_tag: int,
    buf: object,
    source: int,
    tag: int,
    status: MPI.Status | None,
) -> Any: ...
def ireceive(comm_view: CommView, buf: object, source: int, tag: int) -> MPI.Request: ...
def ireceive_matched(comm_view: CommView, match: Match) -> MPI.Request: ...

from typing import final

@final
class PickleBuffer: ...
