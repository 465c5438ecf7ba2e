from libc.stdint cimport int64_t

from gpucomm._collectives.plan cimport Plan, Reduction
from gpucomm._collectives.schedule.segment cimport Piece
from gpucomm._driver.table cimport Fault
from gpucomm._kernels.reduce cimport Sources
from gpucomm._message.blocks cimport Side


# Items as MPI's arithmetic takes them: laid out by their datatype, or widened to float32.
cdef struct Expanded:
    char *address
    void *allocation


# All need the progress lock.

cdef int allocate_expanded(
    const Reduction *reduction, Expanded *expanded, int64_t items, Fault *fault) noexcept nogil
cdef int expand(
    const Reduction *reduction, char *expanded, const char *packed, int64_t items,
    Fault *fault) noexcept nogil
cdef int contract(
    const Reduction *reduction, char *packed, const char *expanded, int64_t items,
    Fault *fault) noexcept nogil
# As `reduce_on_host`, with MPI's arithmetic. A user-defined operation takes the GIL.
cdef int reduce_by_mpi(
    const Reduction *reduction, char *target, const Sources *operands, int64_t items,
    Fault *fault) noexcept nogil


cdef void copy_on_host(const Piece *target, const Piece *source) noexcept nogil

# Puts packed copies in the place of the blocks that only MPI can pack, unless they travel whole.
cdef int open_mirrors(const Plan *plan, Side *side, Fault *fault) noexcept nogil
cdef int close_mirrors(Side *side, bint write_back, Fault *fault) noexcept nogil
