# For ipc_cache.pyx and eviction.pyx. Others use `Mapping.base` alone.
from libc.stdint cimport int64_t, uint64_t

from gpucomm._base.threads cimport pthread_cond_t, pthread_mutex_t
from gpucomm._driver.context cimport Context
from gpucomm._driver.table cimport gc_address
from gpucomm._memory.ipc_handle cimport Exported


cdef struct Peer


cdef struct Mapping:
    gc_address base  # in this process
    Exported source
    Context *context
    Peer *peer
    uint64_t importer  # differs from `process_identity` in a forked child
    bint changing  # a thread is opening or closing it
    int users
    double idle_since
    # Zero until it is asked for. Any new user shows that it is still of use, and clears both.
    double unwanted_since
    double urgent_since  # its exporter is short of memory
    double last_round  # the latest of the janitor's rounds that has considered it
    Mapping *next_in_bucket
    Mapping *older  # these two link the idle mappings
    Mapping *newer


cdef struct Peer:
    uint64_t process
    int mapping_count
    Mapping *latest  # the idle mapping that the limit does not count
    Peer *next


cdef struct Cache:
    # Guards the rest. Never held across a driver call: open and close may wait for the GPU.
    pthread_mutex_t lock
    pthread_cond_t changed  # an open or a close has ended
    Peer *peers
    Mapping *oldest_idle
    Mapping *newest_idle
    int64_t mappings, mapped_bytes, idle_bytes
    int64_t spare_bytes  # idle, and no peer's latest
    int64_t hits, opens, closes
    int closes_under_way
    int unwanted


cdef Cache cache

# All of these need the lock.

cdef Mapping *find_mapping(const Exported *source, Context *context) noexcept nogil
# Its mappings, in every context, are among this one and those that `next_in_bucket` leads to.
cdef Mapping *bucket_of(uint64_t process, uint64_t buffer_id) noexcept nogil
# One that is `changing`. NULL if memory ran out.
cdef Mapping *add_entry(const Exported *source, Context *context) noexcept nogil
cdef void remove_entry(Mapping *mapping) noexcept nogil
cdef void begin_idling(Mapping *mapping) noexcept nogil
cdef void end_idling(Mapping *mapping) noexcept nogil
cdef void set_unwanted(Mapping *mapping, bint is_unwanted) noexcept nogil
# Whether closes have fallen so far behind the limit that nothing more should be mapped.
cdef bint is_far_over_limit() noexcept nogil
# The idle mapping to close first if the cache is over its limit, and else NULL.
cdef Mapping *first_over_limit() noexcept nogil
# For one that is neither used nor idling. Lets go of the lock meanwhile.
cdef void close_unused(Mapping *mapping) noexcept nogil
