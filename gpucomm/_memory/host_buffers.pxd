cdef struct Landing:
    char *address
    size_t capacity
    # Then it has room for any inline message, and ends in a guard page. Otherwise it has two bytes
    # more than was asked for, and the heap's other blocks lie next to it.
    bint is_guarded
    Landing *next


# Safe on any thread without the GIL. NULL if there is no address space left.
cdef Landing *take_landing(size_t least) noexcept nogil
cdef void return_landing(Landing *landing) noexcept nogil
