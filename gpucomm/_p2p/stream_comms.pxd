from gpucomm._driver.context cimport Context
from gpucomm._driver.table cimport gc_stream
from gpucomm._p2p.arguments cimport Arguments
from gpucomm._progress.api cimport Communicator


# Needs the GIL. Does what would make a first call in that stream wait for the device.
cdef int warm_up(gc_stream stream) except -1

# These are for a stream communicator, on the user's thread.

# Whether work in that context can be left to the stream.
cdef bint can_queue_in(Communicator *comm, Context *context, gc_stream stream) noexcept nogil
cdef bint may_hand_over(const Arguments *args, bint is_send) noexcept nogil
# For a contiguous send: whether only a copy of it can be handed over.
cdef bint needs_stand_in(const Arguments *args) noexcept nogil
