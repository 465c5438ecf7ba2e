from libc.stdint cimport int64_t


cdef enum Route:
    ROUTE_HOST
    ROUTE_INLINE
    ROUTE_LOCAL
    ROUTE_IPC
    ROUTE_BOUNCE
    ROUTE_PASSTHROUGH
    ROUTE_STAGED
    ROUTE_COUNT

# All are safe on any thread, with or without the GIL.
cdef const char *route_name(Route route) noexcept nogil
cdef void count_message(Route route, int64_t size) noexcept nogil
cdef void count_fallback(const char *reason) noexcept nogil
