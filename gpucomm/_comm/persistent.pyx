"""Persistent requests.

Where MPI can carry the transfer alone, the handle is MPI's own persistent request. Otherwise each
`Start` puts an ordinary request's handle in its place, and in between the handle is null. So
MPI_Wait in C waits for the transfer, and MPI_Start in C fails where it could not start one.
"""

cimport cython

from gpucomm._mpi.internals cimport copy_handle, is_null, keep_in, kept_in, request_fields
from gpucomm._mpi.table cimport BUFFERED, STANDARD, SYNCHRONOUS
from gpucomm._progress.api cimport Pending

import copy
import weakref

from mpi4py import MPI

from gpucomm._message.views import OwnedDatatype
from gpucomm._mpi import originals, workarounds

cdef dict NATIVE_INITS = {
    None: originals.Comm.Recv_init,
    <int>STANDARD: originals.Comm.Send_init,
    <int>SYNCHRONOUS: originals.Comm.Ssend_init,
    <int>BUFFERED: originals.Comm.Bsend_init,
}
cdef object Request = MPI.Request, same_handle = originals.Request.__eq__
cdef object by_handle = weakref.WeakValueDictionary()


class Prequest(MPI.Prequest):
    """Holds its plan even if a method that gpucomm has not intercepted completes it."""

    __module__ = "mpi4py.MPI"
    __slots__ = ("_plan",)


cdef object planned_class = Prequest


@cython.final
cdef class Persistent:
    cdef bint is_running(self) except -1:
        return self.started is not None and not is_null(self.started, &request_fields)

    cdef int update(self, request) except -1:
        if not self.is_running():
            return self.deactivate(request)
        copy_handle(request, self.started)
        return 0

    cdef int deactivate(self, request) except -1:
        for each in (request,) if self.started is None else (request, self.started):
            copy_handle(each, self.native)
            keep_in(each, &request_fields, self)
        if self.started is not None and by_handle.get(self.started_handle) is self:
            del by_handle[self.started_handle]
        self.started = self.pending = None
        return 0

    cdef int note_failure(self, request) except -1:
        """Open MPI 4.1 frees a persistent request that fails. Later starts then do without it."""
        if self.started is None and self.native and is_null(request, &request_fields):
            by_handle.pop(self.native.handle, None)
            copy_handle(self.native, MPI.REQUEST_NULL)
        return 0

    cdef int free(self, request) except -1:
        if self.native:
            by_handle.pop(self.native.handle, None)
            originals.Request.Free(self.native)
        self.deactivate(request)
        # A transfer that MPI is still carrying needs its buffer for as long as the request lives.
        self.start = self.watch = None
        return 0


cdef Persistent persistent_of(request):
    kept = kept_in(request, &request_fields)
    if type(kept) is not Persistent and type(request) is planned_class:
        kept = getattr(request, "_plan", None)
    if type(kept) is not Persistent:
        return None
    if (<Persistent>kept).start is None:
        copy_handle(request, MPI.REQUEST_NULL)
        return None
    return <Persistent>kept


cdef object planned(start, kept, native, watch=None):
    cdef Persistent persistent = Persistent.__new__(Persistent)
    persistent.start, persistent.kept = start, kept
    persistent.native, persistent.watch = native, watch
    request = Prequest()
    request._plan = persistent
    persistent.deactivate(request)
    if native:
        by_handle[native.handle] = persistent
    return request


def persistent_request(comm, comm_view, spec, int peer, int tag, mode) -> MPI.Prequest:
    retained, plain_spec, watch = comm_view.retain(spec, peer, tag, mode is not None)
    native = Request()
    must_restart_anew = mode == <int>BUFFERED and workarounds.RESTART_BREAKS_BUFFERED_SENDS
    if plain_spec is not None and not must_restart_anew:
        native = NATIVE_INITS[mode](comm, plain_spec, peer, tag)

    def start(request):
        comm_view.state.raise_late_failure()
        if native and comm_view.start_native(request, peer, tag, mode is not None):
            return None
        if mode is None:
            return comm_view.ireceive(request, retained, peer, tag)
        return comm_view.isend(request, retained, peer, tag, mode)

    return planned(start, retained, native, watch)


def persistent_collective(start, kept) -> MPI.Prequest:
    return planned(start, kept, Request())


def adopt_persistent(request: MPI.Request) -> None:
    """For an object that was made from a bare handle."""
    cdef Persistent persistent = by_handle.get(request.handle)
    if (
        persistent is not None
        and (persistent.is_running() or same_handle(request, persistent.native))
    ):
        keep_in(request, &request_fields, persistent)


def _start(self):
    cdef Persistent persistent = persistent_of(self) if isinstance(self, MPI.Prequest) else None
    if persistent is None:
        return originals.Prequest.Start(self)
    if persistent.is_running():
        raise MPI.Exception(MPI.ERR_REQUEST)
    persistent.deactivate(self)
    pending = persistent.start(self)
    if not same_handle(self, persistent.native):
        persistent.started, persistent.started_handle = self, self.handle
        persistent.pending = pending
        if type(pending) is Pending:  # MPI may give one handle to many sends that are over
            by_handle[persistent.started_handle] = persistent


def _start_all(cls, requests):
    requests = [requests[position] for position in range(len(requests))]
    are_requests = all([isinstance(request, Request) for request in requests])
    if not are_requests or all([persistent_of(request) is None for request in requests]):
        return originals.Prequest.Startall(requests)
    for request in requests:
        if not isinstance(request, MPI.Prequest):
            raise TypeError(f"expected an MPI.Prequest, got {type(request).__name__}")
    for request in requests:
        _start(request)


def _is_true(self):
    return persistent_of(self) is not None or not is_null(self, &request_fields)


def _equals(self, other):
    if not isinstance(other, Request):
        return NotImplemented
    persistent, others = persistent_of(self), persistent_of(other)
    return (
        same_handle(self, other) if persistent is None and others is None else persistent is others
    )


def _differs(self, other):
    return not _equals(self, other) if isinstance(other, Request) else NotImplemented


METHODS = {
    "Start": _start, "Startall": _start_all,
    "__bool__": _is_true, "__eq__": _equals, "__ne__": _differs,
}


def lasting_blocks(spec: object, list held) -> object:
    """A collective's buffer argument, whatever becomes of its lists, counts and datatypes."""

    def lasting(item):
        if isinstance(item, MPI.Datatype):
            if not item or not item.handle or item.is_predefined:
                return item
            # MPI keeps a type for as long as another is made from it.
            held.append(OwnedDatatype(MPI.Datatype(item).Create_contiguous(1)))
            return MPI.Datatype(item)
        if isinstance(item, tuple):
            return tuple(map(lasting, item))
        if hasattr(item, "tolist"):  # a tensor's copy would share its memory
            return item.tolist()
        return list(map(lasting, item)) if isinstance(item, list) else copy.copy(item)

    return (spec[0], *map(lasting, spec[1:])) if isinstance(spec, (list, tuple)) and spec else spec
