from cpython.object cimport PyObject

from gpucomm._mpi.table cimport Handle, Status
from gpucomm._p2p.arguments cimport Call
from gpucomm._progress.communicator cimport PostedReceive, Probed
from gpucomm._progress.operation cimport Operation


# One direction of a call. MPI carries it alone where it can; otherwise an operation does.
cdef struct Leg:
    Call call
    PyObject *owner  # a reference that passes to the operation, if there is one
    Probed *probed  # a matched receive's message; cleared once it is used
    Operation *operation  # with a reference for the caller
    Handle request  # if there is no operation
    int code  # the same: MPI's error code
    Status status
    PostedReceive listing
    bint is_announced  # a send that could not start has failed the receive that matches it


# Either leg may be NULL. If one cannot start, neither does, and nothing is sent.

cdef void run_blocking(Leg *send, Leg *receive) noexcept nogil
# True if it started. Then `request` is what the user waits for, and `whole` the operation behind
# it, if there is one, with a reference. With no `request` it runs unobserved.
cdef bint start_nonblocking(
    Leg *send, Leg *receive, Handle *request, Operation **whole) noexcept nogil
# MPI_Start for a persistent host request, unless it would overtake. True if it was called.
cdef bint start_persistent(
    const Call *call, bint is_send, Handle *request, int *code) noexcept nogil
cdef bint may_hold_envelope(const Call *call) noexcept nogil
cdef bint needs_envelope(const Call *call) noexcept nogil
