"""Asks the driver what kind of memory an address is."""

from libc.string cimport memset

from gpucomm._driver.table cimport (
    GC_DEINITIALIZED, GC_INVALID_VALUE, GC_MEMORY_TYPE_DEVICE, GC_MEMORY_TYPE_HOST, GC_NO_DEVICE,
    GC_NOT_INITIALIZED, GC_POINTER_BUFFER_ID, GC_POINTER_CONTEXT, GC_POINTER_DEVICE_ORDINAL,
    GC_POINTER_IS_MANAGED, GC_POINTER_MEMORY_TYPE, GC_POINTER_MEMPOOL_HANDLE, GC_POINTER_RANGE_SIZE,
    GC_POINTER_RANGE_START, GC_STUB_LIBRARY, GC_SUCCESS, GC_SYSTEM_DRIVER_MISMATCH, cu,
    driver_loaded, failed, gc_result,
)

cdef enum:
    TYPE
    MANAGED
    ORDINAL
    CONTEXT
    START
    SIZE
    BUFFER_ID
    POOL
    ATTRIBUTE_COUNT

cdef int attributes[ATTRIBUTE_COUNT]
attributes[:] = [
    GC_POINTER_MEMORY_TYPE, GC_POINTER_IS_MANAGED, GC_POINTER_DEVICE_ORDINAL, GC_POINTER_CONTEXT,
    GC_POINTER_RANGE_START, GC_POINTER_RANGE_SIZE, GC_POINTER_BUFFER_ID, GC_POINTER_MEMPOOL_HANDLE,
]

cdef const char *kind_names[6]
kind_names[:] = [b"host", b"pinned", b"device", b"pool", b"VMM", b"managed"]


cdef const char *memory_kind_name(MemoryKind kind) noexcept nogil:
    return kind_names[<int>kind]


cdef inline bint means_host(gc_result code) noexcept nogil:
    """Where CUDA is not running, no device memory exists."""
    return code in (
        GC_NOT_INITIALIZED, GC_INVALID_VALUE, GC_DEINITIALIZED, GC_NO_DEVICE, GC_STUB_LIBRARY,
        GC_SYSTEM_DRIVER_MISMATCH,
    )


cdef int query_memory(gc_address address, Memory *memory, Fault *fault) noexcept nogil:
    # The attributes are 1, 4 or 8 bytes wide; zeroed 8-byte slots hold any on little-endian hosts.
    cdef uint64_t values[ATTRIBUTE_COUNT]
    cdef void *slots[ATTRIBUTE_COUNT]
    cdef int index
    memset(memory, 0, sizeof(Memory))
    if not driver_loaded or address == 0:
        return 0
    for index in range(ATTRIBUTE_COUNT):
        values[index] = 0
        slots[index] = &values[index]
    cdef gc_result code = cu.pointer_attributes(ATTRIBUTE_COUNT, attributes, slots, address)
    # A collective that cannot tell what its buffers are cannot take part, and its peers wait.
    if code != GC_SUCCESS and not means_host(code):
        code = cu.pointer_attributes(ATTRIBUTE_COUNT, attributes, slots, address)
    if means_host(code):
        return 0
    if failed(code, "cuPointerGetAttributes", fault):
        return -1

    if values[MANAGED]:
        memory.kind = MEMORY_MANAGED
    elif values[TYPE] == GC_MEMORY_TYPE_HOST:
        memory.kind = MEMORY_PINNED
    elif values[TYPE] != GC_MEMORY_TYPE_DEVICE:
        return 0
    elif values[POOL]:
        memory.kind = MEMORY_POOL
    else:
        memory.kind = MEMORY_DEVICE if values[CONTEXT] else MEMORY_VMM
    memory.device = <int>values[ORDINAL]
    memory.context = <gc_context><size_t>values[CONTEXT]
    memory.base = values[START]
    memory.size = values[SIZE]
    memory.buffer_id = values[BUFFER_ID]
    return 0
