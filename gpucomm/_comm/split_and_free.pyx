"""`Split` and `Free`, which some libraries call in their inner loops. Both take mpi4py's own method
first.
"""

from gpucomm._comm.handles cimport (
    comm_view_of, forget_if_closed, register, require_open, usable_comm_view,
)
from gpucomm._p2p.api cimport CommState, CommView, raise_late_failure

from mpi4py import MPI

from gpucomm._collectives.api import await_earlier_collectives, await_idups
from gpucomm._comm.copied.calls import free_requests_on
from gpucomm._comm.handles import free_host_only
from gpucomm._mpi import originals, workarounds

cdef object Intracomm = MPI.Intracomm, COMM_NULL = MPI.COMM_NULL, ERRORS_RETURN = MPI.ERRORS_RETURN
cdef object original_dup = originals.Comm.Dup, original_free = originals.Comm.Free
cdef bint free_breaks_posted_receives = workarounds.FREE_BREAKS_POSTED_RECEIVES


cpdef wrap_subset(CommState parent, comm, copy):
    """Collective, for a new communicator of the parent's ranks, who have agreed already. `copy`
    makes the private one."""
    private = COMM_NULL
    if parent.comm.has_devices:
        private = copy(comm if type(comm) is Intracomm else Intracomm(comm))
        private.Set_errhandler(ERRORS_RETURN)
    cdef CommState state = parent.subset(comm.Get_rank(), comm.Get_size(), private)
    state.attach(comm, private)
    register(comm, state)


def split(original, parent, /, color=0, key=0):
    """On a wrapped handle. Its result has no topology or hints, so the quicker Dup will do."""
    cdef CommView comm_view = require_open(comm_view_of(parent))
    await_idups(comm_view)
    made = original(parent, color, key)
    if made:
        wrap_subset(comm_view.state, made, original_dup)
    return made


def release(original, comm, /):
    """`Free` or `Disconnect`, on a host-only handle too."""
    if original is not original_free:
        free_requests_on(comm)
    cdef CommView comm_view = usable_comm_view(comm)
    if comm_view is None:
        free_host_only(original, comm)
        return
    cdef CommState state = comm_view.state
    state.flush()
    await_idups(comm_view)  # what one holds back is yet to be posted on this handle
    if not state.comm.has_devices:
        await_earlier_collectives(comm_view)
    elif free_breaks_posted_receives and original is original_free:
        state.anchor_receives()
    original(comm)
    state.close()
    forget_if_closed(state.comm.mpi_comm)
    raise_late_failure(state.comm)
