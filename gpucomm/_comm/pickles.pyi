from typing import Any

from mpi4py import MPI

from gpucomm._comm.pickling import Arrays
from gpucomm._comm.request import Request
from gpucomm._transport.endpoint import Endpoint, Match

def serialise(obj: object) -> tuple[bytes, Arrays]: ...
def send(endpoint: Endpoint, obj: object, dest: int, tag: int, mode: int) -> None: ...
def isend(endpoint: Endpoint, obj: object, dest: int, tag: int, mode: int) -> Request: ...
def receive(
    endpoint: Endpoint, buf: object, source: int, tag: int, status: MPI.Status | None
) -> Any: ...
def receive_matched(endpoint: Endpoint, match: Match, status: MPI.Status | None) -> Any: ...
def exchange(
    endpoint: Endpoint,
    obj: object,
    dest: int,
    send_tag: int,
    buf: object,
    source: int,
    tag: int,
    status: MPI.Status | None,
) -> Any: ...
def ireceive(endpoint: Endpoint, buf: object, source: int, tag: int) -> Request: ...
def ireceive_matched(endpoint: Endpoint, match: Match) -> Request: ...
