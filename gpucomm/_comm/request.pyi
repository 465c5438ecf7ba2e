from mpi4py import MPI
from typing_extensions import Self

class Request(MPI.Request):
    __slots__ = ("_is_copy", "_pending")
    _is_copy: bool
    _pending: object
    def __new__(cls, request: MPI.Request | None = None) -> Self: ...
    def _completed(self) -> None: ...

def copy_handle(target: MPI.Request, source: MPI.Request) -> None: ...
