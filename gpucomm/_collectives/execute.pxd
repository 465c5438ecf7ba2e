cimport cython

from gpucomm._collectives.planning cimport CollectiveCall
from gpucomm._driver.context cimport Context
from gpucomm._memory.api cimport Scratch
from gpucomm._progress.api cimport Pending


cdef int run_planned(CollectiveCall call) except -1
# Writes the handle into `request`, and returns what that must keep alive.
cdef object start_planned(CollectiveCall call, object request)
# Blocking, and collective: whether MPI's own persistent request is right for every rank.
cdef bint all_suit_mpi(CollectiveCall call, bint *any_on_device) except -1


# Scratch that collectives of one communicator use one after another.
@cython.final
cdef class SharedScratch:
    cdef Scratch scratch
    cdef Context *context
    cdef Pending last_user
    cdef object __weakref__
