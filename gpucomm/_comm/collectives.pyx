"""The collectives on buffers, with mpi4py's signatures: each in its three forms, from one table."""

cimport cython

from gpucomm._arrays.api cimport WITHOUT_DRIVER
from gpucomm._base.threads cimport atomic_add
from gpucomm._collectives.api cimport (
    CollectiveCall, Edges, Plan, all_suit_mpi, means_in_place, plan_again, plan_call, run_planned,
    start_planned,
)
from gpucomm._comm.handles cimport comm_view_of
from gpucomm._message.blocks cimport FORM_EQUAL, Argument, Side, parse_blocks
from gpucomm._mpi.collectives cimport ALLGATHER, BCAST, NEIGHBOR_ALLGATHER, REDUCE_SCATTER, Kind
from gpucomm._mpi.internals cimport copy_handle
from gpucomm._p2p.api cimport CommView
from gpucomm._progress.api cimport new_request, set_pending

import array
import contextlib
from operator import index

from mpi4py import MPI

from gpucomm._base.errors import GpucommError, UnsupportedError
from gpucomm._collectives.api import await_idups
from gpucomm._comm.persistent import lasting_blocks, persistent_collective
from gpucomm._mpi import originals
from gpucomm._mpi.collectives import KINDS
from gpucomm._mpi.owned import Owned

cdef extern from "<limits.h>":
    int INT_MAX

cdef object SUM = MPI.SUM, INFO_NULL = MPI.INFO_NULL


cdef enum Mode:
    BLOCKING
    NONBLOCKING
    PERSISTENT


def neighbors_of(comm: MPI.Comm) -> tuple[list[int], list[int]]:
    """Sources and destinations, which a plain `Topocomm` does not know."""
    classes = {MPI.CART: MPI.Cartcomm, MPI.GRAPH: MPI.Graphcomm}
    return classes.get(comm.Get_topology(), MPI.Distgraphcomm)(comm).inoutedges


cdef object edges_of(comm, CommView comm_view):
    if comm_view.state.edges is None:
        sources, destinations = neighbors_of(comm)
        comm_view.state.edges = Edges(sources, destinations, comm.Get_topology() == MPI.CART)
    return comm_view.state.edges


cdef object gather_counts(CommView comm_view, recvbuf):
    """Reduce_scatter without counts blocks to learn them, as in mpi4py."""
    count = parse_blocks(recvbuf, FORM_EQUAL, 1, NULL, WITHOUT_DRIVER).side.operand.count
    counts = array.array("q", [count]) * comm_view.comm.size
    cdef bint blocks = not comm_view.state.lacks_threads
    call = plan_call(comm_view, ALLGATHER, None, counts, None, 0, None, -1, blocks)
    if blocks:
        run_planned(call)
    else:
        request = new_request()
        set_pending(request, start_planned(call, request))
        request.Wait()
    return counts


cdef inline bint is_beyond_staging(const Side *side) noexcept:
    if side == NULL or side.suits_mpi:
        return False
    return side.form != FORM_EQUAL or side.operand.count > <size_t>INT_MAX


cdef inline bint needs_original_method(const Plan *plan) noexcept:
    """A job with no driver has no private communicator, and so no schedules."""
    return not plan.comm.has_devices and (
        plan.kind >= NEIGHBOR_ALLGATHER
        or is_beyond_staging(plan.send) or is_beyond_staging(plan.receive)
    )


cdef inline bint is_bundle(Argument argument) noexcept:
    return argument is not None and argument.is_bundle()


class _OwnedComm(Owned, MPI.Intracomm):
    __slots__ = ()


@cython.final
cdef class Method:
    """One form of one collective."""

    cdef Kind kind
    cdef Mode mode
    cdef object plain
    cdef tuple parameters
    cdef Method nonblocking

    cdef object call(self, comm, sendbuf, recvbuf, op, int root, extra, info):
        cdef CommView comm_view = comm_view_of(comm)
        if self.kind >= NEIGHBOR_ALLGATHER:
            comm_view.check_open()
            extra = edges_of(comm, comm_view)
        elif self.kind == REDUCE_SCATTER and extra is None:
            if not means_in_place(sendbuf):
                extra = gather_counts(comm_view, recvbuf)
        cdef CollectiveCall call = plan_call(
            comm_view, self.kind, sendbuf, recvbuf, op, root, extra, -1, self.mode == BLOCKING,
            self.mode != PERSISTENT,
        )
        if needs_original_method(&call.plan) and (is_bundle(call.sent) or is_bundle(call.received)):
            raise UnsupportedError(
                "where no rank has a CUDA driver, the v, w and neighbour collectives take no bundle"
            )
        if self.mode == PERSISTENT:
            return self.init(comm, call, (sendbuf, recvbuf, op, root, extra, info))
        if needs_original_method(&call.plan):
            await_idups(comm_view)
            return self.call_plain(comm, (sendbuf, recvbuf, op, root, extra, info))
        if self.mode == BLOCKING:
            run_planned(call)
            return None
        request = new_request()
        set_pending(request, start_planned(call, request))
        return request

    cdef object call_plain(self, comm, tuple values):
        named = dict(zip(("sendbuf", "recvbuf", "op", "root", "recvcounts", "info"), values))
        named["buf"] = named["sendbuf"]
        return self.plain(comm, *[named[name] for name in self.parameters])

    cdef object init(self, comm, CollectiveCall call, tuple values):
        cdef CommView comm_view = call.comm_view
        cdef Kind kind = self.kind
        cdef long long number = atomic_add(&comm_view.comm.collectives.persistent_requests, 1)
        cdef bint any_on_device = False
        # MPI's own request is the better one where it serves: MPI_Start in C works on it.
        if all_suit_mpi(call, &any_on_device):
            with contextlib.suppress(NotImplementedError):
                return self.call_plain(comm, values)
        sendbuf, recvbuf, op, root, extra, _ = values
        held = []
        sendbuf = lasting_blocks(sendbuf, held)
        recvbuf = sendbuf if kind == BCAST else lasting_blocks(recvbuf, held)
        extra = [index(count) for count in extra] if kind == REDUCE_SCATTER else extra
        if not comm_view.comm.has_devices:
            # There are no schedules, and MPI's nonblocking calls must start in one order.
            own = _OwnedComm(MPI.Comm.Dup(comm))
            comm_view = comm_view_of(own)

        first = None
        # The ranks have agreed by now, so a failure here is left for the start to meet.
        with contextlib.suppress(GpucommError):
            if any_on_device:
                first = plan_call(
                    comm_view, kind, sendbuf, recvbuf, op, root, extra, number, False, True
                )

        def start_anew(request):
            nonlocal first
            comm_view.state.raise_late_failure()
            cdef CollectiveCall planned = None
            if first is not None:
                planned = plan_again(first, sendbuf, recvbuf)
            if planned is None:
                first, planned = None, plan_call(
                    comm_view, kind, sendbuf, recvbuf, op, root, extra, number, False, True
                )
            planned.plan.may_be_direct &= any_on_device
            if not needs_original_method(&planned.plan):
                return start_planned(planned, request)
            made = self.nonblocking.call_plain(own, (sendbuf, recvbuf, op, root, extra, None))
            copy_handle(request, made)
            return made

        return persistent_collective(start_anew, held)


# One function for each of mpi4py's signatures.

def _on_one_buffer(Method method):
    def function(self, buf, int root=0):
        return method.call(self, buf, buf, None, root, None, None)

    def init(self, buf, int root=0, info=INFO_NULL):
        return method.call(self, buf, buf, None, root, None, info)

    return function, init, ("buf", "root")


def _rooted(Method method):
    def function(self, sendbuf, recvbuf, int root=0):
        return method.call(self, sendbuf, recvbuf, None, root, None, None)

    def init(self, sendbuf, recvbuf, int root=0, info=INFO_NULL):
        return method.call(self, sendbuf, recvbuf, None, root, None, info)

    return function, init, ("sendbuf", "recvbuf", "root")


def _symmetric(Method method):
    def function(self, sendbuf, recvbuf):
        return method.call(self, sendbuf, recvbuf, None, 0, None, None)

    def init(self, sendbuf, recvbuf, info=INFO_NULL):
        return method.call(self, sendbuf, recvbuf, None, 0, None, info)

    return function, init, ("sendbuf", "recvbuf")


def _reducing(Method method):
    def function(self, sendbuf, recvbuf, op=SUM):
        return method.call(self, sendbuf, recvbuf, op, 0, None, None)

    def init(self, sendbuf, recvbuf, op=SUM, info=INFO_NULL):
        return method.call(self, sendbuf, recvbuf, op, 0, None, info)

    return function, init, ("sendbuf", "recvbuf", "op")


def _reducing_to_root(Method method):
    def function(self, sendbuf, recvbuf, op=SUM, int root=0):
        return method.call(self, sendbuf, recvbuf, op, root, None, None)

    def init(self, sendbuf, recvbuf, op=SUM, int root=0, info=INFO_NULL):
        return method.call(self, sendbuf, recvbuf, op, root, None, info)

    return function, init, ("sendbuf", "recvbuf", "op", "root")


def _reducing_in_shares(Method method):
    def function(self, sendbuf, recvbuf, recvcounts=None, op=SUM):
        return method.call(self, sendbuf, recvbuf, op, 0, recvcounts, None)

    def init(self, sendbuf, recvbuf, recvcounts=None, op=SUM, info=INFO_NULL):
        return method.call(self, sendbuf, recvbuf, op, 0, recvcounts, info)

    return function, init, ("sendbuf", "recvbuf", "recvcounts", "op")


cdef dict SIGNATURES = {
    "Bcast": _on_one_buffer,
    **dict.fromkeys(["Gather", "Gatherv", "Scatter", "Scatterv"], _rooted),
    **dict.fromkeys(["Allreduce", "Reduce_scatter_block", "Scan", "Exscan"], _reducing),
    "Reduce": _reducing_to_root,
    "Reduce_scatter": _reducing_in_shares,
}


class Collectives:
    pass


cdef int add_methods() except -1:
    cdef Method method = None
    for blocking, kind in KINDS.items():
        names = blocking, f"I{blocking.lower()}", f"{blocking}_init"
        for mode, name in zip((BLOCKING, NONBLOCKING, PERSISTENT), names):
            method, earlier = Method.__new__(Method), method
            method.kind, method.mode, method.plain = kind, mode, getattr(originals.Topocomm, name)
            function, init, method.parameters = SIGNATURES.get(blocking, _symmetric)(method)
            if mode == PERSISTENT:
                method.nonblocking = earlier
                function, method.parameters = init, (*method.parameters, "info")
            function.__name__ = function.__qualname__ = name  # for the text of a TypeError
            setattr(Collectives, name, function)
    return 0


add_methods()
