"""Makes one of mpi4py's calls on host copies, whether it blocks, starts a request or makes one."""

import enum
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from mpi4py import MPI

from gpucomm._comm.entry import buffer_entry
from gpucomm._comm.guards import holds_device_memory
from gpucomm._comm.persistent import lasting_blocks, persistent_collective
from gpucomm._host_copies.api import HostCopy, watch
from gpucomm._mpi import originals, workarounds
from gpucomm._mpi.internals import copy_handle, keep
from gpucomm._mpi.owned import Owned
from gpucomm._progress.api import Pending

Method = Callable[..., Any]


class Access(enum.Enum):
    IGNORED = "MPI does not look at it on this rank"
    READ = "MPI reads it"
    RECEIVED = "MPI writes as much of it as the status says"
    FETCHED = "MPI writes as much of it as the copy's `written` says"
    UPDATED = "MPI may write any of it, and so the copy starts with all its bytes"


class Role(NamedTuple):
    access: Access
    form: str = ""
    blocks: int = 1


class _OwnedRequest(Owned, MPI.Prequest):
    """MPI's persistent request on the copies."""

    comm_handle: int
    latest_start: Pending | None = None

    def is_lost(self) -> bool:
        """Whether MPI may have freed it, through the copy of its handle that was tested."""
        has_failed = self.latest_start is not None and self.latest_start.has_mpi_error()
        return has_failed and workarounds.FREES_FAILED_PERSISTENT_REQUESTS

    def release(self) -> None:
        if self and not MPI.Is_finalized() and not self.is_lost():
            originals.Request.Free(self)


_owned_requests = weakref.WeakValueDictionary[int, _OwnedRequest]()


class Call:
    """One call of a method, with its arguments by name."""

    def __init__(self, original: Method, owner: Any, arguments: dict[str, Any]) -> None:
        self.original, self.owner, self.arguments = original, owner, arguments
        self.copies: dict[str, HostCopy] = {}
        self.view_stream = 0
        self._to_download: list[HostCopy] = []
        self._is_receive = False
        self._is_persistent = original.__name__.endswith("_init")
        self._datatypes: list[MPI.Datatype] = []

    def copy_buffers(self, roles: Mapping[str, Role], op: object = None) -> None:
        """Puts a host copy in the place of each of those that is on a device."""
        for name, (access, form, blocks) in roles.items():
            if not holds_device_memory(spec := self.arguments.get(name)):
                continue
            if access is Access.IGNORED:
                self.arguments[name] = None
                continue
            if self._is_persistent:
                spec = lasting_blocks(spec, self._datatypes)
            copy = self.copies[name] = HostCopy(spec, access is not Access.READ, form, blocks, op)
            self.arguments[name] = copy.spec
            self._is_receive |= access is Access.RECEIVED
            if access in (Access.READ, Access.UPDATED):
                self._to_download.append(copy)

    def begin(self) -> Any:
        """Returns mpi4py's result. The caller must keep this call until MPI is done with it."""
        self._download()
        return self.original(self.owner, **self.arguments)

    def end(self) -> None:
        for copy in self.copies.values():
            copy.upload()

    def make(self) -> Any:
        """Both of those, each when its time has come."""
        if not self.copies:
            return self.original(self.owner, **self.arguments)
        if self._is_persistent:
            own = _OwnedRequest(self.original(self.owner, **self.arguments))
            own.comm_handle, _owned_requests[id(own)] = self.owner.handle, own
            return persistent_collective(lambda request: self._start(request, own), None)
        if self._is_receive and "status" in parameters_of(self.original):
            if (status := self.arguments.get("status")) is None:
                status = self.arguments["status"] = MPI.Status()
            result = self.begin()
            for copy in self.copies.values():
                copy.written = min(copy.written, status.Get_elements(MPI.BYTE))
        elif isinstance(result := self.begin(), MPI.Request):
            keep(request := MPI.Request(), self._watch(request, result))
            return request
        self.end()
        return result

    def _download(self) -> None:
        if self.view_stream:
            for copy in self.copies.values():
                copy.wait_for(self.view_stream)
        for copy in self._to_download:
            copy.download()

    def _watch(self, request: MPI.Request, own: MPI.Request) -> Pending:
        copies, is_of_file = list(self.copies.values()), isinstance(self.owner, MPI.File)
        return watch(request, own, copies, is_receive=self._is_receive, is_of_file=is_of_file)

    def _start(self, request: MPI.Prequest, own: _OwnedRequest) -> Pending:
        for copy in self.copies.values():
            copy.read_anew()
        self._download()
        if own.is_lost():
            copy_handle(own, self.original(self.owner, **self.arguments))
        originals.Prequest.Start(own)
        own.latest_start = pending = self._watch(request, own)
        return pending


def free_requests_on(comm: MPI.Comm) -> None:
    """Before Disconnect, in which MPICH waits for a persistent request or frees it unasked."""
    for own in list(_owned_requests.values()):
        if own.comm_handle == comm.handle:
            if own.latest_start is not None:
                own.latest_start.wait()
            own.release()


def parameters_of(method: Method) -> tuple[str, ...]:
    """After `self`."""
    return method.__code__.co_varnames[1 : method.__code__.co_argcount]


def on_copies(
    original: Method,
    buffers: Iterable[str],
    handler: Callable[[Call], Any],
    open_work: dict[Any, Any] | None = None,
    is_special: Callable[[Any], bool] = holds_device_memory,
) -> Method:
    """What replaces a method. The handler gets a call in which one of `buffers` `is_special`, and
    any call while `open_work` has entries."""
    parameters = parameters_of(original)
    buffers = [name for name in buffers if name in parameters]
    required = set(parameters[: len(parameters) - len(original.__defaults__ or ())])

    def method(self: Any, /, *arguments: Any, **keywords: Any) -> Any:
        named = dict(zip(parameters, arguments, strict=False)) | keywords
        # mpi4py refuses any other call before it looks at a buffer.
        is_whole = len(named) == len(arguments) + len(keywords) and required <= named.keys()
        if is_whole and (open_work or any(is_special(named.get(it)) for it in buffers)):
            return handler(Call(original, self, named))
        return original(self, *arguments, **keywords)

    return buffer_entry(method, original, buffers, open_work)
