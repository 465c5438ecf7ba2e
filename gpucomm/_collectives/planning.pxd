cimport cython

from gpucomm._collectives.plan cimport Plan, Reduction
from gpucomm._message.blocks cimport Argument
from gpucomm._mpi.collectives cimport Kind
from gpucomm._p2p.api cimport CommView


# A topology's edges at this rank. Constant.
@cython.final
cdef class Edges:
    cdef int *ranks  # the sources, and then the destinations
    cdef int source_count, destination_count
    cdef bint is_grid


# A plan, and everything that it points to.
@cython.final
@cython.no_gc
cdef class CollectiveCall:
    cdef Plan plan
    cdef CommView comm_view
    cdef Argument sent, received
    cdef object op, function
    cdef Edges edges
    cdef void *tables  # Reduce_scatter's counts; after `plan_again`, the sides
    cdef CollectiveCall first  # that it is a copy of
    cdef list scratch_in_use
    cdef object error  # the driver's, if it could not say what a buffer is


cdef bint means_in_place(spec) except -1
# Raises for bad arguments, before anything has been said to another rank. `extra` is the
# counts of a Reduce_scatter, and the Edges of a neighbour collective. A persistent request's
# plan is made with its number, and any other with -1. Without `may_queue` a stream communicator
# is as any other.
cdef CollectiveCall plan_call(
    CommView comm_view, Kind kind, sendbuf, recvbuf, op, int root, extra, long long persistent,
    bint blocks, bint may_queue=*)
# For a start of a persistent request, from a plan that is never run, and without a driver call.
# None if the buffers must be read anew.
cdef CollectiveCall plan_again(CollectiveCall first, sendbuf, recvbuf)

# For Reduce_local.
cdef int read_reduction(Reduction *reduction, op, Argument sent, Argument received) except -1
cdef int choose_arithmetic(Reduction *reduction, op) except -1
