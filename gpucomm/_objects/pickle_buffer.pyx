"""The buffer that a received object is unpickled from. mpi4py lets go of it as the receive ends.

If that was without unpickling, as by `Wait` or by truncation, the object's arrays are given up.
"""

cimport cython
from cpython.buffer cimport PyBuffer_FillInfo

from gpucomm._comm.family import find_mailbox
from gpucomm._objects import pickled_objects

cdef extern from "<string.h>":
    void *memmem(const void *text, size_t text_size, const void *word, size_t word_size)

cdef enum:
    IDENTITY_SIZE = 16
    HEAD_SIZE = 256  # of a parcel's pickle, which has its label

cdef Py_ssize_t label_size = pickled_objects.LABEL_SIZE
cdef object abandon = pickled_objects.abandon
# By the room's address, with no reference: each removes itself.
cdef dict unsettled = {}


cdef bytes label_in(Message room, const char *identity):
    cdef const char *head = room.buffer.address
    cdef Py_ssize_t size = min(room.buffer.size, <Py_ssize_t>HEAD_SIZE)
    cdef const char *label = <const char *>memmem(head, size, identity, IDENTITY_SIZE)
    return None if label == NULL or label + label_size > head + size else label[:label_size]


@cython.final
@cython.no_gc_clear
cdef class PickleBuffer:
    def __getbuffer__(self, Py_buffer *view, int flags):
        PyBuffer_FillInfo(view, self, self.room.buffer.address, self.room.buffer.size, 0, flags)

    cdef int settle(self) except -1:
        if self.identity == NULL:
            return 0
        label, self.identity = label_in(self.room, self.identity), NULL
        unsettled.pop(<size_t>self.room.buffer.address, None)
        if label is not None and label != self.label_before:
            abandon(self.mailbox, label)
        return 0

    def __dealloc__(self):
        self.settle()


cdef PickleBuffer new_pickle_buffer(Endpoint endpoint, Message room):
    cdef PickleBuffer buffer = PickleBuffer.__new__(PickleBuffer)
    buffer.room = room
    if not endpoint.channel.has_devices:
        return buffer
    buffer.mailbox, buffer.hold = find_mailbox(endpoint.identity), endpoint.hold()
    if buffer.mailbox is None or room.buffer.size < label_size:
        return buffer
    # A request may outlive its receive, and must not then answer for the next message in its room.
    earlier = unsettled.get(<size_t>room.buffer.address)
    if earlier is not None:
        (<PickleBuffer><void *><size_t>earlier).settle()
    buffer.identity = endpoint.channel.secret
    buffer.label_before = label_in(room, buffer.identity)
    unsettled[<size_t>room.buffer.address] = <size_t><void *>buffer
    return buffer
