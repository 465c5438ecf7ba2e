from gpucomm._collectives.plan cimport Reduction
from gpucomm._message.blocks cimport Argument


# Checks the operation against the buffers, either of which may be None. It fills in all that
# MPI's own collective needs.
cdef int read_reduction(Reduction *reduction, op, Argument sent, Argument received) except -1
# The rest, which only a schedule needs.
cdef int choose_arithmetic(Reduction *reduction, op) except -1
