from cpython.object cimport PyObject

from gpucomm._p2p.comm_view cimport Endpoint


# Borrowed, for an MPI.Comm: an Endpoint, a HostOnly, or None if gpucomm leaves it to mpi4py.
cdef PyObject *find_state(PyObject *comm, bint *is_plain) noexcept
# Takes an Endpoint too, for a communicator of which the program may have no object.
cpdef Endpoint endpoint_of(object comm)
