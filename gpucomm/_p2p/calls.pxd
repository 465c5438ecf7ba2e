from cpython.object cimport PyObject

from gpucomm._message.message cimport Message
from gpucomm._mpi.table cimport Handle, Status
from gpucomm._p2p.arguments cimport Arguments
from gpucomm._progress.api cimport Operation, PostedReceive, Probed


# One direction of a call. MPI carries it alone where it can; otherwise an operation does.
cdef struct Call:
    Arguments args
    PyObject *keep_alive  # a reference that passes to the operation, if there is one
    PyObject *stream_owner  # the view's, with no reference
    Probed *probed  # a matched receive's message; cleared once it is used
    Operation *operation  # with a reference for the caller
    Handle request  # if there is no operation
    int code  # the same: MPI's error code
    Status status
    PostedReceive listing
    bint is_announced  # a send that could not start has failed the receive that matches it


# MPI_Start for a persistent host request, unless it would overtake. True if it was called.
cdef bint start_persistent(
    const Arguments *args, bint is_send, Handle *request, int *code) noexcept nogil
cdef bint may_hold_rts(const Arguments *args) noexcept nogil
# For a progress pass, on the private communicator. The result has a reference for the caller, and
# is abandoned if it could not start. NULL if memory ran out.
cdef Operation *start_in_pass(const Arguments *args, bint is_send) noexcept nogil


# Either call may be NULL; if one cannot start, neither does, and nothing is sent. Both need the
# GIL, and drop it while they call MPI or the driver.
cdef int run_call(
    Call *send, Message sent, Call *receive, Message received, Status *status) except -1
# Writes the handle into `request`, if there is one. Returns what that must keep alive.
cdef object start_call(object request, Call *send, Message sent, Call *receive, Message received)
