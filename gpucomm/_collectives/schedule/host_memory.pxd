from gpucomm._collectives.plan cimport Plan
from gpucomm._collectives.schedule.segment cimport Piece
from gpucomm._message.blocks cimport Side


cdef void copy_on_host(const Piece *target, const Piece *source) noexcept nogil

# The rest returns MPI's error code.

# Puts packed copies in the place of the blocks that only MPI can pack, unless they travel whole.
cdef int open_mirrors(const Plan *plan, Side *side) noexcept nogil
cdef int close_mirrors(Side *side, bint write_back) noexcept nogil
