from cpython.object cimport PyObject

from gpucomm._mpi.table cimport Handle
from gpucomm._p2p.api cimport CommState, CommView


# Borrowed, for an MPI.Comm: an CommView, a HostOnly, or None if gpucomm leaves it to mpi4py.
cdef PyObject *find_state(PyObject *comm, bint *is_plain) noexcept
cpdef CommView comm_view_of(object comm)
cpdef CommView require_open(CommView comm_view)
cpdef CommView usable_comm_view(object comm)
cpdef CommView register(object comm, CommState state)
cdef void forget_if_closed(Handle handle) noexcept
