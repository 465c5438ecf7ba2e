from libc.stdint cimport int64_t

from gpucomm._collectives.plan cimport Plan
from gpucomm._mpi.table cimport Handle
from gpucomm._progress.operation cimport Operation


cdef bint is_small_size(const Plan *plan, int64_t size) noexcept nogil

# Each round is one of MPI's collectives, so it must be the caller's turn. It blocks unless there
# is a request, and its second function follows once it is over. An int is MPI's error code.

cdef int hear_root(Plan *plan, Handle *request) noexcept nogil
cdef int follow_root(Plan *plan) noexcept nogil
cdef int begin_agreeing(Plan *plan, Handle *request) noexcept nogil
cdef void end_agreeing(Plan *plan) noexcept nogil

cdef void fail_for_sizes(Operation *operation, const Plan *plan) noexcept nogil
