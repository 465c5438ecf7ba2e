from gpucomm._driver.context cimport Context
from gpucomm._driver.table cimport Fault, gc_address
from gpucomm._memory.exports cimport Exported


cdef enum:
    RING_SLOTS = 4


# One exportable allocation per context, for memory that CUDA IPC cannot export itself.
cdef struct Ring:
    gc_address address
    Exported exported
    size_t slot_size
    Context *context
    Fault fault  # why this context cannot have a ring; remembered
    int users
    unsigned slots_out  # one bit each
    Ring *next


# Safe on any thread without the GIL.
cdef Ring *acquire_ring(Context *context, Fault *fault) noexcept nogil
cdef void release_ring(Ring *ring) noexcept nogil
# A slot's index, or -1 if all are out.
cdef int take_ring_slot(Ring *ring) noexcept nogil
cdef void return_ring_slot(Ring *ring, int index) noexcept nogil
