from libc.stdint cimport uint64_t

from gpucomm._driver.context cimport Context
from gpucomm._driver.table cimport gc_address, gc_stream
from gpucomm._memory.api cimport ContextBuffer
from gpucomm._progress.api cimport Event


cdef struct RingSlot:
    gc_address address
    ContextBuffer *ring
    size_t size
    uint64_t stream_name  # of its latest sender
    Event is_free_after
    RingSlot *next


# On the user's thread, without the progress lock.

# The first use in a context may wait for the device.
cdef void allocate_send_ring(Context *context) noexcept nogil
# One that later work on the stream may write. NULL if none is free.
cdef RingSlot *take_ring_slot(Context *context, gc_stream stream, size_t size) noexcept nogil

# Under the lock. It takes over the event, after which nothing uses the slot.
cdef void return_ring_slot(RingSlot *slot, Event *is_free_after) noexcept nogil
