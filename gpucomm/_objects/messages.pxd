cimport cython

from gpucomm._message.message cimport Message


@cython.final
@cython.no_gc_clear
cdef class PickleBuffer:
    cdef Message room
    cdef object pending  # for a request, which holds only this buffer
    # What fetching the object's arrays takes, should the communicator be freed first.
    cdef object state
    cdef object hold
    cdef const char *identity
    cdef bytes label_before

    cdef int settle(self) except -1
