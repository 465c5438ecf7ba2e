from libc.stdint cimport int64_t


# A route's id is its place in route_table.py.
cdef enum:
    NO_ROUTE = -1
    ROUTE_HOST = 0
    ROUTE_INLINE = 1
    MAX_ROUTES = 32


# Why a faster way was passed over. The doctor picks its cure by this.
cdef enum Reason:
    DRIVER_FAILED
    IPC_FAILED  # the driver would not export or open memory
    VMM_FAILED  # the same for VMM memory, or its socket failed
    NOT_EXPORTABLE
    PEER_CHECK_FAILED
    MAPPINGS_OVER_LIMIT
    RECEIVES_ON_HOST
    NOT_ALLOWED
    NOT_FOR_THIS_MPI
    PINNING_FAILED
    NO_PINNED_SLOT
    NO_IPC_EVENTS
    NO_KERNEL
    NO_SCRATCH
    REASON_COUNT


# All are safe on any thread, with or without the GIL.
cdef const char *route_name(int route) noexcept nogil
cdef void count_message(int route, int64_t size) noexcept nogil
# `result` is the driver's, or 0. `text` is what `stats` shows.
cdef void count_fallback(Reason reason, const char *text, int route=*, int result=*) noexcept nogil
