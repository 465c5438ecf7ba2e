from libc.stdint cimport uint64_t

from gpucomm._driver.table cimport Fault, gc_address, gc_context, gc_stream


cdef enum MemoryKind:
    MEMORY_HOST
    MEMORY_PINNED
    MEMORY_DEVICE  # from cuMemAlloc: the only kind that CUDA IPC exports
    MEMORY_POOL
    MEMORY_VMM
    MEMORY_MANAGED


# What the driver knows of an address. For MEMORY_HOST everything else is zero.
cdef struct Memory:
    MemoryKind kind
    int device
    gc_context context  # NULL for pool and VMM memory
    gc_address base  # of the allocation; for VMM, of the reserved range
    size_t size
    uint64_t buffer_id  # never reused within a process


# One driver call, on any thread, with no context and without cuInit. Returns -1 on a fault.
cdef int query_memory(gc_address address, Memory *memory, Fault *fault) noexcept nogil
cdef const char *memory_kind_name(MemoryKind kind) noexcept nogil


cdef inline bint is_on_device(const Memory *memory) noexcept nogil:
    return memory.kind >= MEMORY_DEVICE


cdef inline bint follows_a_stream(const Memory *memory, gc_stream view_stream) noexcept nogil:
    """Pinned memory does on an `on_stream` view, where a queued copy may be using it."""
    return is_on_device(memory) or memory.kind == MEMORY_PINNED and view_stream != NULL
