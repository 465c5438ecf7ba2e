from cpython.object cimport PyTypeObject

from gpucomm._progress.operation cimport Operation


# Gives the operation a real MPI request. Call before submitting it. Returns MPI's error code.
cdef int attach_grequest(Operation *operation) noexcept nogil


cdef class Pending:
    cdef Operation *operation
    cdef tuple loans  # on a stream communicator; see _p2p/loans.pxd


# These need the GIL.
cdef object new_request()
# What the transfer needs kept alive: its buffer, or its operation.
cdef void set_pending(object request, object pending) noexcept
# The same for a request in which mpi4py keeps a pickle's buffer. That must hold the result.
cdef object link_pending(object request, object pending)
cdef PyTypeObject *linked_type  # of such buffers
cdef object linked_pending(object kept)


# One request of a wait.
cdef struct Awaited:
    void *slot  # where the request object keeps its handle
    Operation *operation  # what the handle stands for, if that is unfinished; else NULL


# These make progress while they wait, and return MPI's error code. No request may be persistent.
cdef int wait_for_one(const Awaited *awaited) noexcept nogil
cdef int wait_for_all(const Awaited *awaited, int count) noexcept nogil
