cimport cython

from gpucomm._message.message cimport Message
from gpucomm._p2p.comm_view cimport CommView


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


# Call before the receive into `room` is posted.
cdef PickleBuffer new_pickle_buffer(CommView comm_view, Message room)
