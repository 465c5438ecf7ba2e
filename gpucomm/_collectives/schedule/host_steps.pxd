from libc.stdint cimport int64_t

from gpucomm._collectives.plan cimport Reduction
from gpucomm._kernels.reduce cimport Sources


# Items as MPI's arithmetic takes them: laid out by their datatype, or widened to float32.
cdef struct Expanded:
    char *address
    void *allocation


# All need the engine's lock, and return MPI's error code.

cdef int allocate_expanded(
    const Reduction *reduction, Expanded *expanded, int64_t items) noexcept nogil
cdef int expand(
    const Reduction *reduction, char *expanded, const char *packed, int64_t items) noexcept nogil
cdef int contract(
    const Reduction *reduction, char *packed, const char *expanded, int64_t items) noexcept nogil
# As `reduce_on_host`, with MPI's arithmetic. A user-defined operation takes the GIL.
cdef int reduce_by_mpi(
    const Reduction *reduction, char *target, const Sources *operands, int64_t items) noexcept nogil
