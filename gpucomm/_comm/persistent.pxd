cimport cython


# What every copy of one persistent request shares. All of it needs the GIL.
@cython.final
cdef class Persistent:
    cdef object start  # takes the request, and returns what must live until that completes
    cdef object kept  # for as long as MPI may use it
    cdef object watch  # a ShortReceive or None, until it is freed
    cdef object native  # MPI's own persistent request; null if MPI cannot carry it alone
    # While it runs as an ordinary request: the object that was started, and what `start` returned.
    cdef object started
    cdef object started_handle
    cdef object pending
    cdef object __weakref__

    cdef bint is_running(self) except -1
    # Gives a copy the present handle, since it may have missed a start or a completion.
    cdef int update(self, object request) except -1
    cdef int deactivate(self, object request) except -1
    cdef int note_failure(self, object request) except -1
    # Once any ordinary request has been freed.
    cdef int free(self, object request) except -1


# For an MPI.Request. None unless gpucomm has made it, as a persistent one that is not yet freed.
cdef Persistent persistent_of(object request)
