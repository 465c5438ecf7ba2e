"""The cache of mappings of peers' memory: what messages and views open, reuse and let go of."""

from libc.stdint cimport int64_t

from gpucomm._base.log cimport LOG_DEBUG, log
from gpucomm._base.threads cimport (
    pthread_cond_broadcast, pthread_cond_wait, pthread_mutex_lock, pthread_mutex_unlock,
)
from gpucomm._driver.context cimport enter, leave, relax_capture, restore_capture
from gpucomm._driver.table cimport (
    GC_ALREADY_MAPPED, GC_IPC_LAZY_PEER_ACCESS, GC_NOT_SUPPORTED, GC_OUT_OF_MEMORY, cu, failed,
)
from gpucomm._memory.exports cimport process_identity
from gpucomm._memory.janitor cimport alert_janitor, start_janitor
from gpucomm._memory.mappings cimport (
    add_entry, begin_idling, cache, close_unused, end_idling, find_mapping, first_over_limit,
    remove_entry,
)

from gpucomm._base import resources

# Up to `acquire_mapping`, the caller holds the cache's lock, and these let go of it meanwhile.

ctypedef bint (*Choice)(const Mapping *idle, const Exported *wanted) noexcept nogil


cdef bint is_from_same_peer(const Mapping *idle, const Exported *wanted) noexcept nogil:
    return idle.source.process == wanted.process


cdef bint is_stale(const Mapping *idle, const Exported *wanted) noexcept nogil:
    """Two allocations of one process overlap only if the older was freed."""
    return (
        idle.source.process == wanted.process
        and idle.source.buffer_id != wanted.buffer_id
        and idle.source.base < wanted.base + wanted.size
        and wanted.base < idle.source.base + idle.source.size
    )


cdef void close_idle(Choice chosen, const Exported *wanted) noexcept nogil:
    """Closes the chosen ones, or all for NULL, of the mappings that are idle now."""
    cdef Mapping *doomed = NULL
    cdef Mapping *following
    cdef Mapping *mapping = cache.oldest_idle
    while mapping != NULL:
        following = mapping.newer
        if chosen == NULL or chosen(mapping, wanted):
            end_idling(mapping)
            mapping.changing = True
            mapping.newer = doomed
            doomed = mapping
        mapping = following
    while doomed != NULL:
        following = doomed.newer
        close_unused(doomed)
        doomed = following


cdef void await_closes() noexcept nogil:
    while cache.closes_under_way:
        pthread_cond_wait(&cache.changed, &cache.lock)


cdef bint try_open(Mapping *mapping, Fault *fault) noexcept nogil:
    cdef bint opened = False
    cdef int capture_mode
    pthread_mutex_unlock(&cache.lock)
    cdef int entered = enter(mapping.context, fault)
    if entered != -1:
        capture_mode = relax_capture()
        opened = not failed(
            cu.ipc_open_memory(&mapping.base, mapping.source.handle, GC_IPC_LAZY_PEER_ACCESS),
            "cuIpcOpenMemHandle", fault,
        )
        restore_capture(capture_mode)
        leave(entered)
    if opened:
        log(LOG_DEBUG, "ipc: mapped %lu bytes at 0x%llx", mapping.source.size, mapping.base)
    pthread_mutex_lock(&cache.lock)
    return opened


cdef Mapping *open_new(const Exported *exported, Context *context, Fault *fault) noexcept nogil:
    cdef Fault attempt = Fault("cuIpcOpenMemHandle", GC_NOT_SUPPORTED)
    cdef Mapping *mapping = NULL
    cdef Mapping *spare
    cdef int tries
    if cu.ipc_open_memory != NULL:
        attempt = Fault("calloc", GC_OUT_OF_MEMORY)
        mapping = add_entry(exported, context)
    if mapping == NULL:
        fault[0] = attempt
        return NULL
    close_idle(is_stale, exported)
    # The janitor alone could fall behind a peer that keeps allocating.
    while (spare := first_over_limit()) != NULL:
        end_idling(spare)
        close_unused(spare)
    for tries in range(3):
        if tries:
            close_idle(is_from_same_peer if tries == 1 else <Choice>NULL, exported)
            await_closes()
        if try_open(mapping, &attempt):
            mapping.changing = False
            mapping.users = 1
            cache.opens += 1
            cache.mappings += 1
            cache.mapped_bytes += exported.size
            pthread_cond_broadcast(&cache.changed)
            start_janitor()
            return mapping
        if attempt.code not in (GC_ALREADY_MAPPED, GC_OUT_OF_MEMORY):
            break
    remove_entry(mapping)
    fault[0] = attempt
    return NULL


cdef Mapping *acquire_mapping(
    const Exported *exported, Context *context, Fault *fault
) noexcept nogil:
    pthread_mutex_lock(&cache.lock)
    cdef Mapping *mapping = find_mapping(exported, context)
    while mapping != NULL and mapping.changing:
        pthread_cond_wait(&cache.changed, &cache.lock)
        mapping = find_mapping(exported, context)
    if mapping == NULL:
        mapping = open_new(exported, context, fault)
    else:
        if mapping.users == 0:
            end_idling(mapping)
        mapping.users += 1
        cache.hits += 1
    pthread_mutex_unlock(&cache.lock)
    return mapping


cdef void release_mapping(Mapping *mapping) noexcept nogil:
    if mapping.importer != process_identity():
        return
    pthread_mutex_lock(&cache.lock)
    mapping.users -= 1
    if mapping.users == 0:
        begin_idling(mapping)
        alert_janitor()
    pthread_mutex_unlock(&cache.lock)


cdef void release_and_close_mapping(Mapping *mapping) noexcept nogil:
    if mapping.importer != process_identity():
        return
    pthread_mutex_lock(&cache.lock)
    mapping.users -= 1
    if mapping.users == 0:
        close_unused(mapping)
    pthread_mutex_unlock(&cache.lock)


def _report() -> dict[str, int]:
    pthread_mutex_lock(&cache.lock)
    cdef int64_t[6] figures = [
        cache.mappings, cache.mapped_bytes, cache.idle_bytes, cache.hits, cache.opens, cache.closes
    ]
    pthread_mutex_unlock(&cache.lock)
    return dict(zip(("mappings", "mapped_bytes", "idle_bytes", "hits", "opens", "closes"), figures))


def _reset() -> None:
    pthread_mutex_lock(&cache.lock)
    cache.hits = cache.opens = cache.closes = 0
    pthread_mutex_unlock(&cache.lock)


def _trim() -> None:
    with nogil:
        pthread_mutex_lock(&cache.lock)
        close_idle(NULL, NULL)
        await_closes()
        pthread_mutex_unlock(&cache.lock)


resources.register("ipc_cache", report=_report, reset=_reset, trim=_trim)
