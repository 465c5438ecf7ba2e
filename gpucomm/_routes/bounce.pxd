from gpucomm._driver.context cimport Context
from gpucomm._driver.table cimport Fault
from gpucomm._memory.context_buffers cimport Reserve
from gpucomm._memory.ipc_handle cimport Exported


cdef enum:
    RING_SLOTS = 4


# One exportable allocation per context, for memory that CUDA IPC cannot export itself.
cdef struct Ring:
    Reserve reserve
    Exported exported
    size_t slot_size
    unsigned slots_out  # one bit each


# Safe on any thread without the GIL.
cdef Ring *acquire_ring(Context *context, Fault *fault) noexcept nogil
# Allocates it ahead of need, if there is room.
cdef void set_ring_aside(Context *context) noexcept nogil
cdef void release_ring(Ring *ring) noexcept nogil
# A slot's index, or -1 if all are out.
cdef int take_ring_slot(Ring *ring) noexcept nogil
cdef void return_ring_slot(Ring *ring, int index) noexcept nogil
