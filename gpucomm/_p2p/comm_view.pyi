from typing import Any, final

from mpi4py import MPI

from gpucomm._p2p.state import CommState
from gpucomm._progress.api import Pending

STANDARD_MODE: int
SYNCHRONOUS_MODE: int
BUFFERED_MODE: int

@final
class Match:
    @property
    def is_received(self) -> bool: ...
    @property
    def size(self) -> int: ...
    def copy_handle_to(self, message: MPI.Message) -> None: ...

def send_out_of_band(
    state: CommState, spec: object, size: int, dest: int, sequence_number: int
) -> Pending: ...
def receive_out_of_band(
    state: CommState, spec: object, source: int, sequence_number: int
) -> MPI.Request: ...

@final
class CommView:
    def __new__(cls, state: CommState) -> CommView: ...
    @property
    def state(self) -> CommState: ...
    def nosync(self) -> CommView: ...
    @property
    def stream_handle(self) -> int: ...
    def on_stream(self, handle: int, owner: object) -> CommView: ...
    def bind_to_stream(self, handle: int, owner: object) -> None: ...
    def send(self, spec: object, dest: int, tag: int, mode: int) -> None: ...
    def isend(
        self, request: MPI.Request | None, spec: object, dest: int, tag: int, mode: int
    ) -> object: ...
    def receive(
        self,
        spec: object,
        source: int,
        tag: int,
        status: MPI.Status | None,
        match: Match | None = None,
    ) -> None: ...
    def ireceive(
        self, request: MPI.Request, spec: object, source: int, tag: int, match: Match | None = None
    ) -> object: ...
    def exchange(
        self,
        request: MPI.Request | None,
        send_spec: object,
        dest: int,
        send_tag: int,
        receive_spec: object,
        source: int,
        receive_tag: int,
        status: MPI.Status | None,
    ) -> object: ...
    def fail_exchange(
        self, error: Exception, dest: int, send_tag: int, source: int, receive_tag: int
    ) -> None: ...
    def probe(
        self, source: int, tag: int, status: MPI.Status | None, blocking: bool, take: bool
    ) -> Match | bool: ...
    def retain(
        self, spec: object, peer: int, tag: int, is_send: bool
    ) -> tuple[object, Any, object]: ...
    def start_native(self, request: MPI.Prequest, peer: int, tag: int, is_send: bool) -> bool: ...
