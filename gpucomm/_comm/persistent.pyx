"""Persistent requests.

Where MPI can carry the transfer alone, the handle is MPI's own persistent request. Otherwise each
`Start` puts an ordinary request's handle in its place, and in between the handle is null. So
MPI_Wait in C waits for the transfer, and MPI_Start in C fails where it could not start one.
"""

cimport cython

from gpucomm._mpi.internals cimport copy_handle, is_null, keep_in, kept_in, request_fields
from gpucomm._mpi.table cimport BUFFERED, STANDARD, SYNCHRONOUS
from gpucomm._p2p.legs cimport Pending

import copy
import weakref

from mpi4py import MPI

from gpucomm._message.views import OwnedDatatype
from gpucomm._mpi import originals

cdef dict NATIVE_INITS = {
    None: originals.Comm.Recv_init,
    <int>STANDARD: originals.Comm.Send_init,
    <int>SYNCHRONOUS: originals.Comm.Ssend_init,
    <int>BUFFERED: originals.Comm.Bsend_init,
}
# Started again, a large buffered send of Open MPI 4 delivers stale bytes.
cdef bint RESTARTS_BUFFERED_SENDS = MPI.get_vendor()[0] != "Open MPI" or MPI.get_vendor()[1] >= (5,)
cdef object Request = MPI.Request, same_handle = originals.Request.__eq__
cdef object by_handle = weakref.WeakValueDictionary()


class Prequest(MPI.Prequest):
    """Holds its plan even if a method that gpucomm has not intercepted completes it."""

    __module__ = "mpi4py.MPI"
    __slots__ = ("_plan",)


cdef object planned_class = Prequest


@cython.final
cdef class Plan:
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

    cdef int free(self, request) except -1:
        if self.native:
            by_handle.pop(self.native.handle, None)
            originals.Request.Free(self.native)
        self.deactivate(request)
        # A transfer that MPI is still carrying needs its buffer for as long as the request lives.
        self.start = self.watch = None
        return 0


cdef Plan plan_of(request):
    kept = kept_in(request, &request_fields)
    if type(kept) is not Plan and type(request) is planned_class:
        kept = getattr(request, "_plan", None)
    if type(kept) is not Plan:
        return None
    if (<Plan>kept).start is None:
        copy_handle(request, MPI.REQUEST_NULL)
        return None
    return <Plan>kept


cdef object planned(start, kept, native, watch=None):
    cdef Plan plan = Plan.__new__(Plan)
    plan.start, plan.kept, plan.native, plan.watch = start, kept, native, watch
    request = Prequest()
    request._plan = plan
    plan.deactivate(request)
    if native:
        by_handle[native.handle] = plan
    return request


def persistent_request(comm, endpoint, spec, int peer, int tag, mode) -> MPI.Prequest:
    retained, plain_spec, watch = endpoint.retain(spec, peer, tag, mode is not None)
    native = Request()
    if plain_spec is not None and (mode != <int>BUFFERED or RESTARTS_BUFFERED_SENDS):
        native = NATIVE_INITS[mode](comm, plain_spec, peer, tag)

    def start(request):
        endpoint.raise_late_failure()
        if native and endpoint.start_native(request, peer, tag, mode is not None):
            return None
        if mode is None:
            return endpoint.ireceive(request, retained, peer, tag)
        return endpoint.isend(request, retained, peer, tag, mode)

    return planned(start, retained, native, watch)


def persistent_collective(start, kept) -> MPI.Prequest:
    return planned(start, kept, Request())


def adopt_plan(request: MPI.Request) -> None:
    """For an object that was made from a bare handle."""
    cdef Plan plan = by_handle.get(request.handle)
    if plan is not None and (plan.is_running() or same_handle(request, plan.native)):
        keep_in(request, &request_fields, plan)


def _start(self):
    cdef Plan plan = plan_of(self) if isinstance(self, MPI.Prequest) else None
    if plan is None:
        return originals.Prequest.Start(self)
    if plan.is_running():
        raise MPI.Exception(MPI.ERR_REQUEST)
    plan.deactivate(self)
    pending = plan.start(self)
    if not same_handle(self, plan.native):
        plan.started, plan.started_handle, plan.pending = self, self.handle, pending
        if type(pending) is Pending:  # MPI may give one handle to many sends that are over
            by_handle[plan.started_handle] = plan


def _start_all(cls, requests):
    requests = [requests[position] for position in range(len(requests))]
    are_requests = all([isinstance(request, Request) for request in requests])
    if not are_requests or all([plan_of(request) is None for request in requests]):
        return originals.Prequest.Startall(requests)
    for request in requests:
        if not isinstance(request, MPI.Prequest):
            raise TypeError(f"expected an MPI.Prequest, got {type(request).__name__}")
    for request in requests:
        _start(request)


def _is_true(self):
    return plan_of(self) is not None or not is_null(self, &request_fields)


def _equals(self, other):
    if not isinstance(other, Request):
        return NotImplemented
    plan, others = plan_of(self), plan_of(other)
    return same_handle(self, other) if plan is None and others is None else plan is others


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
            held.append(OwnedDatatype(item.Create_contiguous(1)))
            return MPI.Datatype(item)
        if isinstance(item, tuple):
            return tuple(map(lasting, item))
        if hasattr(item, "tolist"):  # a tensor's copy would share its memory
            return item.tolist()
        return list(map(lasting, item)) if isinstance(item, list) else copy.copy(item)

    return (spec[0], *map(lasting, spec[1:])) if isinstance(spec, (list, tuple)) and spec else spec
