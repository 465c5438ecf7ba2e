cimport cython

from gpucomm._collectives.planning cimport CollectiveCall
from gpucomm._driver.context cimport Context
from gpucomm._memory.scratch cimport Scratch
from gpucomm._progress.request cimport Pending


cdef int run_planned(CollectiveCall call) except -1
# Writes the handle into `request`, and returns what that must keep alive.
cdef object start_planned(CollectiveCall call, object request)
# Blocking, and collective: whether MPI's own persistent request is right for every rank.
cdef bint all_suit_mpi(CollectiveCall call) except -1


# Whether the call has any dealings with a GPU, or copies to make for MPI's own collective.
cdef bint needs_set_up(CollectiveCall call) noexcept
# Marks the streams and takes the memory, on the caller's thread. A driver's failure goes into
# the operation, which must still run, since the other ranks will.
cdef int set_up(Pending pending, CollectiveCall call) except -1


# Scratch that collectives of one communicator use one after another.
@cython.final
cdef class SharedScratch:
    cdef Scratch scratch
    cdef Context *context
    cdef Pending last_user
    cdef object __weakref__


# `earlier` maps to the loans of collectives that every rank has started before this one, and may
# be None. The result's `last_user`, if it has one, must finish before the memory is used.
cdef SharedScratch take_shared_scratch(object earlier, Context *context, size_t size)
# Makes it available to later collectives.
cdef int pass_on(object earlier, SharedScratch shared, Pending user) except -1
