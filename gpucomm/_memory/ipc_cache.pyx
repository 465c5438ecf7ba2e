"""The cache of mappings of peers' memory: what messages and views open, reuse and let go of."""

from libc.stdint cimport int64_t

from gpucomm._base.log cimport LOG_DEBUG, log
from gpucomm._base.threads cimport (
    monotonic_seconds, pthread_cond_broadcast, pthread_cond_wait, pthread_mutex_lock,
    pthread_mutex_unlock,
)
from gpucomm._driver.context cimport enter, leave, relax_capture, restore_capture
from gpucomm._driver.table cimport (
    GC_ALREADY_MAPPED, GC_IPC_LAZY_PEER_ACCESS, GC_NOT_SUPPORTED, GC_OUT_OF_MEMORY, cu, failed,
)
from gpucomm._memory.eviction cimport alert_janitor, start_janitor
from gpucomm._memory.ipc_handle cimport process_identity
from gpucomm._memory.mappings cimport (
    Peer, add_entry, begin_idling, bucket_of, cache, close_unused, end_idling, find_mapping,
    is_far_over_limit, remove_entry, set_unwanted,
)

from gpucomm._base import resources

cdef double SECONDS_OUT_OF_STEADY_USE = 5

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


cdef bint leave_to_janitor(Choice chosen, const Exported *wanted) noexcept nogil:
    """The same without waiting. False if none was chosen."""
    cdef Mapping *mapping = cache.oldest_idle
    cdef bint any_chosen = False
    while mapping != NULL:
        if chosen == NULL or chosen(mapping, wanted):
            set_unwanted(mapping, True)
            any_chosen = True
        mapping = mapping.newer
    alert_janitor()
    return any_chosen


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


cdef inline bint is_obstructed(const Fault *fault) noexcept nogil:
    return fault.code in (GC_ALREADY_MAPPED, GC_OUT_OF_MEMORY)


cdef bint open_after_closes(Mapping *mapping, Fault *fault) noexcept nogil:
    cdef Choice[3] choices = [is_stale, is_from_same_peer, <Choice>NULL]
    cdef int tries
    for tries in range(3):
        close_idle(choices[tries], &mapping.source)
        if tries:
            await_closes()
        if try_open(mapping, fault):
            return True
        if not is_obstructed(fault):
            break
    return False


cdef bint open_without_closes(Mapping *mapping, Fault *fault) noexcept nogil:
    cdef bint any_stale = leave_to_janitor(is_stale, &mapping.source)
    if try_open(mapping, fault):
        return True
    if fault.code == GC_OUT_OF_MEMORY:
        leave_to_janitor(NULL, NULL)
    elif fault.code == GC_ALREADY_MAPPED and not any_stale and not cache.closes_under_way:
        leave_to_janitor(is_from_same_peer, &mapping.source)
    return False


cdef Mapping *open_new(
    const Exported *exported, Context *context, bint may_close, Fault *fault,
) noexcept nogil:
    if cu.ipc_open_memory == NULL:
        failed(GC_NOT_SUPPORTED, "cuIpcOpenMemHandle", fault)
        return NULL
    cdef Mapping *mapping = add_entry(exported, context)
    if mapping == NULL:
        failed(GC_OUT_OF_MEMORY, "calloc", fault)
        return NULL
    if not (open_after_closes if may_close else open_without_closes)(mapping, fault):
        remove_entry(mapping)
        return NULL
    mapping.changing = False
    mapping.users = 1
    cache.opens += 1
    cache.mappings += 1
    cache.mapped_bytes += exported.size
    pthread_cond_broadcast(&cache.changed)
    start_janitor()
    return mapping


cdef Mapping *acquire_mapping(
    const Exported *exported, Context *context, bint may_close, Fault *fault,
) noexcept nogil:
    pthread_mutex_lock(&cache.lock)
    cdef Mapping *mapping = find_mapping(exported, context)
    # One that another thread is opening may itself be waiting for closes.
    while mapping != NULL and mapping.changing and may_close:
        pthread_cond_wait(&cache.changed, &cache.lock)
        mapping = find_mapping(exported, context)
    if mapping == NULL:
        mapping = open_new(exported, context, may_close, fault)
    elif mapping.changing:
        failed(GC_ALREADY_MAPPED, "cuIpcOpenMemHandle", fault)
        mapping = NULL
    else:
        if mapping.users == 0:
            end_idling(mapping)
        set_unwanted(mapping, False)
        mapping.users += 1
        cache.hits += 1
    pthread_mutex_unlock(&cache.lock)
    return mapping


cdef bint has_room_for(const Exported *exported, Context *context) noexcept nogil:
    pthread_mutex_lock(&cache.lock)
    cdef bint has_room = not is_far_over_limit() or find_mapping(exported, context) != NULL
    pthread_mutex_unlock(&cache.lock)
    return has_room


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


cdef void forget_freed(uint64_t process, uint64_t buffer_id) noexcept nogil:
    pthread_mutex_lock(&cache.lock)
    cdef Mapping *mapping = bucket_of(process, buffer_id)
    while mapping != NULL:
        if mapping.source.process == process and mapping.source.buffer_id == buffer_id:
            set_unwanted(mapping, True)
        mapping = mapping.next_in_bucket
    alert_janitor()
    pthread_mutex_unlock(&cache.lock)


cdef void make_room_for(uint64_t process) noexcept nogil:
    cdef double now = monotonic_seconds()
    pthread_mutex_lock(&cache.lock)
    cdef Mapping *mapping = cache.oldest_idle
    while mapping != NULL:
        if mapping.source.process == process and (
            mapping.unwanted_since or now - mapping.idle_since > SECONDS_OUT_OF_STEADY_USE
        ):
            set_unwanted(mapping, True)
            mapping.urgent_since = mapping.urgent_since or now
        mapping = mapping.newer
    alert_janitor()
    pthread_mutex_unlock(&cache.lock)


cdef void forget_unreachable(bint (*can_ask)(uint64_t process) noexcept nogil) noexcept nogil:
    pthread_mutex_lock(&cache.lock)
    cdef Peer *peer = cache.peers
    cdef Exported of_peer
    while peer != NULL:
        if not can_ask(peer.process):
            of_peer.process = peer.process
            leave_to_janitor(is_from_same_peer, &of_peer)
        peer = peer.next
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
