cdef struct HostRecvBuffer:
    char *address
    size_t capacity
    # Then it has room for any inline message, and ends in a guard page. Otherwise it has two bytes
    # more than was asked for, and the heap's other blocks lie next to it.
    bint is_guarded
    HostRecvBuffer *next


# Safe on any thread without the GIL. NULL if there is no address space left.
cdef HostRecvBuffer *take_recv_buffer(size_t least) noexcept nogil
cdef void return_recv_buffer(HostRecvBuffer *recv_buffer) noexcept nogil
