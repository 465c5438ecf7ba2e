from cpython.object cimport PyObject

from gpucomm._p2p.api cimport CommView


# Borrowed, for an MPI.Comm: an CommView, a HostOnly, or None if gpucomm leaves it to mpi4py.
cdef PyObject *find_state(PyObject *comm, bint *is_plain) noexcept
cpdef CommView comm_view_of(object comm)
