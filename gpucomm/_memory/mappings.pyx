"""The table of this process's mappings of its peers' memory."""

from libc.stdlib cimport calloc, free
from libc.string cimport memset

from gpucomm._base.log cimport LOG_DEBUG, log
from gpucomm._base.threads cimport (
    monotonic_seconds, pthread_atfork, pthread_cond_broadcast, pthread_mutex_lock,
    pthread_mutex_unlock,
)
from gpucomm._driver.context cimport close_mapping
from gpucomm._memory.ipc_handle cimport process_identity

from gpucomm._base import settings

cdef enum:
    BUCKET_BITS = 14
    BUCKET_COUNT = 1 << BUCKET_BITS
    LEAST_BACKLOG = 64 << 20

cdef uint64_t GOLDEN_RATIO = 0x9E3779B97F4A7C15ULL
cdef int64_t spare_limit = settings.IPC_CACHE_LIMIT

cdef Mapping *buckets[BUCKET_COUNT]


cdef inline Mapping **link_to_bucket(uint64_t process, uint64_t buffer_id) noexcept nogil:
    return &buckets[(process + buffer_id) * GOLDEN_RATIO >> (64 - BUCKET_BITS)]


cdef Mapping *bucket_of(uint64_t process, uint64_t buffer_id) noexcept nogil:
    return link_to_bucket(process, buffer_id)[0]


cdef inline Mapping **link_to(const Exported *source, Context *context) noexcept nogil:
    """The pointer that holds this key's mapping, or the NULL that ends its bucket."""
    cdef Mapping **link = link_to_bucket(source.process, source.buffer_id)
    while link[0] != NULL and not (
        link[0].source.buffer_id == source.buffer_id
        and link[0].source.process == source.process
        and link[0].context == context
    ):
        link = &link[0].next_in_bucket
    return link


cdef Mapping *find_mapping(const Exported *source, Context *context) noexcept nogil:
    return link_to(source, context)[0]


cdef Peer **link_to_peer(uint64_t process) noexcept nogil:
    cdef Peer **link = &cache.peers
    while link[0] != NULL and link[0].process != process:
        link = &link[0].next
    return link


cdef Mapping *add_entry(const Exported *source, Context *context) noexcept nogil:
    cdef Mapping *mapping = <Mapping *>calloc(1, sizeof(Mapping))
    cdef Peer **peer = link_to_peer(source.process)
    if mapping != NULL and peer[0] == NULL:
        peer[0] = <Peer *>calloc(1, sizeof(Peer))
    if mapping == NULL or peer[0] == NULL:
        free(mapping)
        return NULL
    mapping.source = source[0]
    mapping.context = context
    mapping.importer = process_identity()
    mapping.changing = True
    mapping.peer = peer[0]
    mapping.peer.process = source.process
    mapping.peer.mapping_count += 1
    link_to(source, context)[0] = mapping
    return mapping


cdef void remove_entry(Mapping *mapping) noexcept nogil:
    set_unwanted(mapping, False)
    link_to(&mapping.source, mapping.context)[0] = mapping.next_in_bucket
    mapping.peer.mapping_count -= 1
    if mapping.peer.mapping_count == 0:
        link_to_peer(mapping.peer.process)[0] = mapping.peer.next
        free(mapping.peer)
    free(mapping)
    pthread_cond_broadcast(&cache.changed)


cdef void begin_idling(Mapping *mapping) noexcept nogil:
    mapping.idle_since = monotonic_seconds()
    mapping.older = cache.newest_idle
    mapping.newer = NULL
    (&cache.oldest_idle if mapping.older == NULL else &mapping.older.newer)[0] = mapping
    cache.newest_idle = mapping
    cache.idle_bytes += mapping.source.size
    if mapping.peer.latest != NULL:
        cache.spare_bytes += mapping.peer.latest.source.size
    mapping.peer.latest = mapping


cdef void end_idling(Mapping *mapping) noexcept nogil:
    (&cache.oldest_idle if mapping.older == NULL else &mapping.older.newer)[0] = mapping.newer
    (&cache.newest_idle if mapping.newer == NULL else &mapping.newer.older)[0] = mapping.older
    cache.idle_bytes -= mapping.source.size
    if mapping.peer.latest == mapping:
        mapping.peer.latest = NULL
    else:
        cache.spare_bytes -= mapping.source.size


cdef void set_unwanted(Mapping *mapping, bint is_unwanted) noexcept nogil:
    if is_unwanted != (mapping.unwanted_since != 0):
        cache.unwanted += 1 if is_unwanted else -1
        mapping.unwanted_since = monotonic_seconds() if is_unwanted else 0
        mapping.urgent_since = 0


cdef bint is_far_over_limit() noexcept nogil:
    return cache.spare_bytes - spare_limit > max(spare_limit, <int64_t>LEAST_BACKLOG)


cdef Mapping *first_over_limit() noexcept nogil:
    if cache.spare_bytes <= spare_limit:
        return NULL
    cdef Mapping *mapping = cache.oldest_idle
    while mapping.peer.latest == mapping:
        mapping = mapping.newer
    return mapping


cdef void close_unused(Mapping *mapping) noexcept nogil:
    mapping.changing = True
    cache.closes_under_way += 1
    pthread_mutex_unlock(&cache.lock)
    if close_mapping(mapping.context, mapping.base):
        log(LOG_DEBUG, "ipc: closed the mapping at 0x%llx", mapping.base)
    else:
        log(LOG_DEBUG, "ipc: the driver would not close the mapping at 0x%llx", mapping.base)
    pthread_mutex_lock(&cache.lock)
    cache.closes_under_way -= 1
    cache.closes += 1
    cache.mappings -= 1
    cache.mapped_bytes -= mapping.source.size
    remove_entry(mapping)


cdef void after_fork_in_child() noexcept nogil:
    """Forgets the parent's mappings without closing them, whatever its threads were doing."""
    memset(&cache, 0, sizeof(cache))
    memset(buckets, 0, sizeof(buckets))


pthread_atfork(NULL, NULL, after_fork_in_child)
