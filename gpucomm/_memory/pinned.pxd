from gpucomm._driver.context cimport Context


# Separate pools, so that nothing waits for a slot that it is itself holding up: an upload slot
# always drains, which in turn frees the peer's download slots.
cdef enum PoolName:
    POOL_SMALL  # may be held by unmatched sends, so nobody may wait for one
    POOL_MEDIUM  # the same, for ranks that share a GPU
    POOL_DOWNLOAD
    POOL_UPLOAD
    POOL_COUNT


cdef struct Slot:
    char *address
    bint pinned  # else a copy blocks the host, but is still right
    PoolName pool
    Slot *next


cdef enum Shortage:
    GROWING  # ask again
    ALL_OUT  # one will come back
    CANNOT_GROW


# Safe on any thread without the GIL.
cdef size_t slot_size(PoolName name) noexcept nogil
# Whether a slot could be had just now, without growth.
cdef bint has_free_slot(PoolName name) noexcept nogil
# For a progress pass: gives an empty pool its first slots. False while that is under way.
cdef bint stock_pool(PoolName name, Context *context) noexcept nogil
# Growth pins through `context`, and may wait for the device; in a progress pass it is left to a
# worker. NULL if there is no slot now, and then `why` is set.
cdef Slot *take_slot(PoolName name, Context *context, Shortage *why) noexcept nogil
cdef void return_slot(Slot *slot) noexcept nogil


cdef inline PoolName pool_for_whole(size_t size) noexcept nogil:
    """For a buffer that is copied in one piece. Its slots may still be too small."""
    return POOL_SMALL if size <= slot_size(POOL_SMALL) else POOL_MEDIUM
