from gpucomm._collectives.planning cimport Call


cdef int run(Call call) except -1
# Writes the handle into `request`, and returns what that must keep alive.
cdef object start(Call call, object request)
# Blocking, and collective: whether MPI's own persistent request is right for every rank.
cdef bint all_suit_mpi(Call call) except -1
