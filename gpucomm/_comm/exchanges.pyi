from typing import Any

from mpi4py import MPI

class Exchanges:
    __slots__ = ()
    def Sendrecv_replace(
        self,
        buf: Any,
        dest: int,
        sendtag: int = 0,
        source: int = ...,
        recvtag: int = ...,
        status: MPI.Status | None = None,
    ) -> None: ...
    def Isendrecv_replace(
        self, buf: Any, dest: int, sendtag: int = 0, source: int = ..., recvtag: int = ...
    ) -> MPI.Request: ...
    def Sendrecv(
        self,
        sendbuf: Any,
        dest: int,
        sendtag: int = 0,
        recvbuf: Any = None,
        source: int = ...,
        recvtag: int = ...,
        status: MPI.Status | None = None,
    ) -> None: ...
    def Isendrecv(
        self,
        sendbuf: Any,
        dest: int,
        sendtag: int = 0,
        recvbuf: Any = None,
        source: int = ...,
        recvtag: int = ...,
    ) -> MPI.Request: ...
