from libc.stdint cimport int64_t, uintptr_t

from gpucomm._mpi.table cimport Handle


cdef enum Kind:
    BCAST
    GATHER
    GATHERV
    SCATTER
    SCATTERV
    ALLGATHER
    ALLGATHERV
    ALLTOALL
    ALLTOALLV
    ALLTOALLW
    REDUCE
    ALLREDUCE
    REDUCE_SCATTER
    REDUCE_SCATTER_BLOCK
    SCAN
    EXSCAN
    # MPI's own are not bound from here on, since a private communicator has no topology.
    NEIGHBOR_ALLGATHER
    NEIGHBOR_ALLGATHERV
    NEIGHBOR_ALLTOALL
    NEIGHBOR_ALLTOALLV
    NEIGHBOR_ALLTOALLW
    KIND_COUNT


# One buffer as MPI takes it. In the v and w forms, `count` is the address of an array of ints,
# as `displacements` is, and in the w form `datatype` is that of an array of handles.
cdef struct Operand:
    uintptr_t address
    uintptr_t count
    uintptr_t displacements
    Handle datatype


cdef struct CollectiveArguments:
    Operand send
    Operand receive  # for Bcast, on the root too; for a reduction, it has the count and datatype
    Handle op
    uintptr_t root


cdef uintptr_t in_place_address

cdef const char *kind_name(Kind kind) noexcept nogil
# These return MPI's error code. With a request they do not block.
cdef int call_collective(
    Kind kind, const CollectiveArguments *arguments, Handle comm, Handle *request) noexcept nogil
cdef int find_maxima(int64_t *numbers, int count, Handle comm, Handle *request) noexcept nogil
cdef int broadcast_number(int64_t *number, int root, Handle comm, Handle *request) noexcept nogil
