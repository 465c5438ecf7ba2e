"""The cache of mappings of peers' memory: what messages and views open, reuse and let go of."""

from libc.stdint cimport int64_t
from libc.stdlib cimport calloc, free
from libc.string cimport memset

from gpucomm._base.log cimport LOG_DEBUG, LOG_WARNING, log
from gpucomm._base.threads cimport (
    assert_that, atomic_load, monotonic_seconds, pthread_atfork, pthread_cond_broadcast,
    pthread_cond_signal, pthread_cond_t, pthread_cond_wait, pthread_join, pthread_mutex_lock,
    pthread_mutex_t, pthread_mutex_unlock, pthread_t, start_thread, use_monotonic_clock, wait_until,
)
from gpucomm._driver.context cimport (
    close_mapping, enter, is_alive, leave, relax_capture, restore_capture,
)
from gpucomm._driver.table cimport (
    GC_ALREADY_MAPPED, GC_CAPTURE_IMPLICIT, GC_IPC_LAZY_PEER_ACCESS, GC_NOT_READY, GC_NOT_SUPPORTED,
    GC_OUT_OF_MEMORY, GC_STREAM_LEGACY, cu, failed,
)
from gpucomm._driver.vmm cimport Reservation, free_reservation
from gpucomm._driver.worker cimport assert_may_block, is_idle, poll_job, start_job
from gpucomm._memory.ipc_handle cimport is_span, process_identity
from gpucomm._memory.vmm_socket cimport map_span

import atexit

from gpucomm._base import resources, settings


cdef struct Cache:
    # Guards the rest. Never held across a driver call: open and close may wait for the GPU.
    pthread_mutex_t lock
    pthread_cond_t changed  # an open or a close has ended
    Exporter *exporters
    Mapping *oldest_idle
    Mapping *newest_idle
    int64_t mappings, mapped_bytes, idle_bytes
    int64_t spare_bytes  # idle, and neither an arena nor a peer's latest
    int64_t hits, opens, closes
    int closes_under_way
    int unwanted


cdef Cache cache

cdef double SECONDS_OUT_OF_STEADY_USE = 5

# Up to `acquire_mapping`, the caller holds the cache's lock, and these let go of it meanwhile.

ctypedef bint (*Choice)(const Mapping *idle, const IpcHandle *wanted) noexcept nogil


cdef bint is_from_same_peer(const Mapping *idle, const IpcHandle *wanted) noexcept nogil:
    return idle.source.process == wanted.process


cdef bint is_stale(const Mapping *idle, const IpcHandle *wanted) noexcept nogil:
    """Two allocations of one process overlap only if the older was freed. Spans may share pieces,
    and are never in the way."""
    return (
        idle.source.process == wanted.process
        and idle.source.buffer_id != wanted.buffer_id
        and not (is_span(idle.source.buffer_id) and is_span(wanted.buffer_id))
        and idle.source.base < wanted.base + wanted.size
        and wanted.base < idle.source.base + idle.source.size
    )


cdef void close_idle(Choice chosen, const IpcHandle *wanted) noexcept nogil:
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


cdef bint schedule_eviction(Choice chosen, const IpcHandle *wanted) noexcept nogil:
    """The same without waiting. False if none was chosen."""
    cdef Mapping *mapping = cache.oldest_idle
    cdef bint any_chosen = False
    while mapping != NULL:
        if chosen == NULL or chosen(mapping, wanted):
            set_unwanted(mapping, True)
            any_chosen = True
        mapping = mapping.newer
    wake_eviction_thread()
    return any_chosen


cdef void await_closes() noexcept nogil:
    while cache.closes_under_way:
        pthread_cond_wait(&cache.changed, &cache.lock)


cdef int map_source(Mapping *mapping, Fault *fault) noexcept nogil:
    if is_span(mapping.source.buffer_id):
        if cu.vmm_import == NULL:
            return -failed(GC_NOT_SUPPORTED, "cuMemImportFromShareableHandle", fault)
        return map_span(&mapping.source, mapping.context, &mapping.base, fault)
    if cu.ipc_open_memory == NULL:
        return -failed(GC_NOT_SUPPORTED, "cuIpcOpenMemHandle", fault)
    return -failed(
        cu.ipc_open_memory(&mapping.base, mapping.source.key.cuda_ipc, GC_IPC_LAZY_PEER_ACCESS),
        "cuIpcOpenMemHandle", fault,
    )


cdef int unmap_source(const Mapping *mapping) noexcept nogil:
    cdef Reservation whole = Reservation(mapping.base, mapping.source.size, mapping.source.size)
    if is_span(mapping.source.buffer_id):
        return free_reservation(<Context *>mapping.context, &whole)
    return close_mapping(<Context *>mapping.context, mapping.base)


cdef int try_open(Mapping *mapping, Fault *fault) noexcept nogil:
    cdef bint opened = False
    cdef int capture_mode
    assert_may_block("cuIpcOpenMemHandle")
    pthread_mutex_unlock(&cache.lock)
    cdef int entered = enter(mapping.context, fault)
    if entered != -1:
        capture_mode = relax_capture()
        opened = map_source(mapping, fault) == 0
        restore_capture(capture_mode)
        leave(entered)
    if opened:
        log(LOG_DEBUG, "ipc: mapped %lu bytes at 0x%llx", mapping.source.size, mapping.base)
    pthread_mutex_lock(&cache.lock)
    return 0 if opened else -1


cdef inline bint is_obstructed(const Fault *fault) noexcept nogil:
    return fault.code in (GC_ALREADY_MAPPED, GC_OUT_OF_MEMORY)


cdef int open_after_closes(Mapping *mapping, Fault *fault) noexcept nogil:
    cdef Choice[3] choices = [is_stale, is_from_same_peer, <Choice>NULL]
    cdef int tries
    for tries in range(3):
        close_idle(choices[tries], &mapping.source)
        if tries:
            await_closes()
        if try_open(mapping, fault) == 0:
            return 0
        if not is_obstructed(fault):
            break
    return -1


cdef int open_without_closes(Mapping *mapping, Fault *fault) noexcept nogil:
    cdef bint any_stale = schedule_eviction(is_stale, &mapping.source)
    if try_open(mapping, fault) == 0:
        return 0
    if fault.code == GC_OUT_OF_MEMORY:
        schedule_eviction(NULL, NULL)
    elif fault.code == GC_ALREADY_MAPPED and not any_stale and not cache.closes_under_way:
        schedule_eviction(is_from_same_peer, &mapping.source)
    return -1


cdef Mapping *add_unopened(
    const IpcHandle *ipc_handle, Context *context, bint may_close, Fault *fault,
) noexcept nogil:
    cdef Mapping *mapping = add_entry(ipc_handle, context)
    if mapping == NULL:
        failed(GC_OUT_OF_MEMORY, "calloc", fault)
    else:
        mapping.opens_without_closes = not may_close
    return mapping


cdef Mapping *open_added(Mapping *mapping, Fault *fault) noexcept nogil:
    opener = open_without_closes if mapping.opens_without_closes else open_after_closes
    if opener(mapping, fault) < 0:
        remove_entry(mapping)
        return NULL
    mapping.changing = mapping.opens_without_closes = False
    mapping.users = 1
    cache.opens += 1
    cache.mappings += 1
    cache.mapped_bytes += mapping.source.size
    pthread_cond_broadcast(&cache.changed)
    start_eviction_thread()
    return mapping


cdef Mapping *reuse(Mapping *mapping, Fault *fault) noexcept nogil:
    if mapping.changing:
        failed(GC_ALREADY_MAPPED, "cuIpcOpenMemHandle", fault)
        return NULL
    if mapping.users == 0:
        end_idling(mapping)
    set_unwanted(mapping, False)
    mapping.users += 1
    cache.hits += 1
    return mapping


cdef Mapping *acquire_mapping(
    const IpcHandle *ipc_handle, Context *context, bint may_close, Fault *fault,
) noexcept nogil:
    pthread_mutex_lock(&cache.lock)
    cdef Mapping *mapping = find_mapping(ipc_handle, context)
    # One that another thread is opening may itself be waiting for closes.
    while mapping != NULL and mapping.changing and may_close:
        pthread_cond_wait(&cache.changed, &cache.lock)
        mapping = find_mapping(ipc_handle, context)
    if mapping != NULL:
        mapping = reuse(mapping, fault)
    elif (mapping := add_unopened(ipc_handle, context, may_close, fault)) != NULL:
        mapping = open_added(mapping, fault)
    pthread_mutex_unlock(&cache.lock)
    return mapping


cdef int open_requested(Job *job, Fault *fault) noexcept nogil:
    cdef MappingRequest *request = <MappingRequest *>job
    pthread_mutex_lock(&cache.lock)
    request.mapping = open_added(request.mapping, fault)
    pthread_mutex_unlock(&cache.lock)
    return -1 if request.mapping == NULL else 0


cdef int request_mapping(
    MappingRequest *request, const IpcHandle *ipc_handle, Context *context, Fault *fault,
) noexcept nogil:
    if not is_idle(&request.job):
        return poll_job(&request.job, fault)
    pthread_mutex_lock(&cache.lock)
    cdef Mapping *found = find_mapping(ipc_handle, context)
    cdef bint must_wait = found != NULL and found.opens_without_closes
    if found == NULL:
        request.mapping = add_unopened(ipc_handle, context, False, fault)
    elif not must_wait:
        request.mapping = reuse(found, fault)
    pthread_mutex_unlock(&cache.lock)
    if request.mapping == NULL:
        return 0 if must_wait else -1
    if found == NULL:
        start_job(&request.job, open_requested)
    return found != NULL


cdef void release_requested_mapping(MappingRequest *request) noexcept nogil:
    assert_that(is_idle(&request.job), "a request for a mapping is followed to its end")
    if request.mapping != NULL:
        release_mapping(request.mapping)
        request.mapping = NULL


cdef bint has_room_for(const IpcHandle *ipc_handle, Context *context) noexcept nogil:
    pthread_mutex_lock(&cache.lock)
    cdef bint has_room = not is_far_over_limit() or find_mapping(ipc_handle, context) != NULL
    pthread_mutex_unlock(&cache.lock)
    return has_room


cdef void release_mapping(Mapping *mapping) noexcept nogil:
    if mapping.importer != process_identity():
        return
    pthread_mutex_lock(&cache.lock)
    assert_that(mapping.users > 0, "a mapping is released by a user")
    mapping.users -= 1
    if mapping.users == 0:
        begin_idling(mapping)
        wake_eviction_thread()
    pthread_mutex_unlock(&cache.lock)


cdef void release_and_close_mapping(Mapping *mapping) noexcept nogil:
    if mapping.importer != process_identity():
        return
    pthread_mutex_lock(&cache.lock)
    assert_that(mapping.users > 0, "a mapping is released by a user")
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
    wake_eviction_thread()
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
    wake_eviction_thread()
    pthread_mutex_unlock(&cache.lock)


cdef void forget_unreachable(bint (*can_ask)(uint64_t process) noexcept nogil) noexcept nogil:
    pthread_mutex_lock(&cache.lock)
    cdef Exporter *exporter = cache.exporters
    cdef IpcHandle of_exporter
    while exporter != NULL:
        if not can_ask(exporter.process):
            of_exporter.process = exporter.process
            schedule_eviction(is_from_same_peer, &of_exporter)
        exporter = exporter.next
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


# The table of this process's mappings of its peers' memory.

cdef enum:
    BUCKET_BITS = 14
    BUCKET_COUNT = 1 << BUCKET_BITS
    LEAST_BACKLOG = 64 << 20
    SMALLEST_ARENA = 1 << 30

cdef uint64_t GOLDEN_RATIO = 0x9E3779B97F4A7C15ULL
cdef int64_t spare_limit = settings.IPC_CACHE_LIMIT

cdef Mapping *buckets[BUCKET_COUNT]


cdef inline Mapping **link_to_bucket(uint64_t process, uint64_t buffer_id) noexcept nogil:
    return &buckets[(process + buffer_id) * GOLDEN_RATIO >> (64 - BUCKET_BITS)]


cdef Mapping *bucket_of(uint64_t process, uint64_t buffer_id) noexcept nogil:
    """Its mappings, in every context, are among this and those that `next_in_bucket` leads to."""
    return link_to_bucket(process, buffer_id)[0]


cdef inline Mapping **link_to(const IpcHandle *source, Context *context) noexcept nogil:
    """The pointer that holds this key's mapping, or the NULL that ends its bucket."""
    cdef Mapping **link = link_to_bucket(source.process, source.buffer_id)
    while link[0] != NULL and not (
        link[0].source.buffer_id == source.buffer_id
        and link[0].source.process == source.process
        and link[0].context == context
    ):
        link = &link[0].next_in_bucket
    return link


cdef Mapping *find_mapping(const IpcHandle *source, Context *context) noexcept nogil:
    return link_to(source, context)[0]


cdef Exporter **link_to_exporter(uint64_t process) noexcept nogil:
    cdef Exporter **link = &cache.exporters
    while link[0] != NULL and link[0].process != process:
        link = &link[0].next
    return link


cdef Mapping *add_entry(const IpcHandle *source, Context *context) noexcept nogil:
    """One that is `changing`. NULL if memory ran out."""
    cdef Mapping *mapping = <Mapping *>calloc(1, sizeof(Mapping))
    cdef Exporter **exporter = link_to_exporter(source.process)
    if mapping != NULL and exporter[0] == NULL:
        exporter[0] = <Exporter *>calloc(1, sizeof(Exporter))
    if mapping == NULL or exporter[0] == NULL:
        free(mapping)
        return NULL
    mapping.source = source[0]
    mapping.context = context
    mapping.importer = process_identity()
    mapping.changing = True
    mapping.exporter = exporter[0]
    mapping.exporter.process = source.process
    mapping.exporter.mapping_count += 1
    link_to(source, context)[0] = mapping
    return mapping


cdef void remove_entry(Mapping *mapping) noexcept nogil:
    set_unwanted(mapping, False)
    link_to(&mapping.source, mapping.context)[0] = mapping.next_in_bucket
    mapping.exporter.mapping_count -= 1
    if mapping.exporter.mapping_count == 0:
        link_to_exporter(mapping.exporter.process)[0] = mapping.exporter.next
        free(mapping.exporter)
    free(mapping)
    pthread_cond_broadcast(&cache.changed)


cdef inline bint is_arena(const IpcHandle *source) noexcept nogil:
    """JAX has most of a GPU in one piece, which it never frees, and which is slow to map. So the
    limit does not count such a piece."""
    return (
        is_span(source.buffer_id) and source.key.span.piece_count == 1
        and source.size >= SMALLEST_ARENA
    )


cdef inline int64_t counted_size(const Mapping *mapping) noexcept nogil:
    """For the limit. Tensors that lie end to end share the piece in which one span ends and the
    next begins, so a span of several counts one less."""
    cdef const IpcHandle *source = &mapping.source
    if is_span(source.buffer_id) and source.key.span.piece_count > 1:
        return source.size - source.size // source.key.span.piece_count
    return source.size


cdef inline bint is_spare(const Mapping *idle) noexcept nogil:
    return idle.exporter.latest != idle and not is_arena(&idle.source)


cdef void begin_idling(Mapping *mapping) noexcept nogil:
    mapping.idle_since = monotonic_seconds()
    mapping.older = cache.newest_idle
    mapping.newer = NULL
    (&cache.oldest_idle if mapping.older == NULL else &mapping.older.newer)[0] = mapping
    cache.newest_idle = mapping
    cache.idle_bytes += mapping.source.size
    if is_arena(&mapping.source):
        return
    if mapping.exporter.latest != NULL:
        cache.spare_bytes += counted_size(mapping.exporter.latest)
    mapping.exporter.latest = mapping


cdef void end_idling(Mapping *mapping) noexcept nogil:
    (&cache.oldest_idle if mapping.older == NULL else &mapping.older.newer)[0] = mapping.newer
    (&cache.newest_idle if mapping.newer == NULL else &mapping.newer.older)[0] = mapping.older
    cache.idle_bytes -= mapping.source.size
    if is_spare(mapping):
        cache.spare_bytes -= counted_size(mapping)
    elif mapping.exporter.latest == mapping:
        mapping.exporter.latest = NULL


cdef void set_unwanted(Mapping *mapping, bint is_unwanted) noexcept nogil:
    if is_unwanted != (mapping.unwanted_since != 0):
        cache.unwanted += 1 if is_unwanted else -1
        mapping.unwanted_since = monotonic_seconds() if is_unwanted else 0
        mapping.urgent_since = 0


cdef bint is_far_over_limit() noexcept nogil:
    """Whether closes have fallen so far behind the limit that nothing more should be mapped."""
    return cache.spare_bytes - spare_limit > max(spare_limit, <int64_t>LEAST_BACKLOG)


cdef Mapping *first_over_limit() noexcept nogil:
    """The idle mapping to close first if the cache is over its limit, and else NULL."""
    if cache.spare_bytes <= spare_limit:
        return NULL
    cdef Mapping *mapping = cache.oldest_idle
    while not is_spare(mapping):
        mapping = mapping.newer
    return mapping


cdef void close_unused(Mapping *mapping) noexcept nogil:
    """For one that is neither used nor idling. Lets go of the lock meanwhile."""
    mapping.changing = True
    cache.closes_under_way += 1
    pthread_mutex_unlock(&cache.lock)
    if unmap_source(mapping) == 0:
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
    memset(&evictor, 0, sizeof(evictor))


pthread_atfork(NULL, NULL, after_fork_in_child)


# The thread that closes idle mappings: the unwanted ones, and those over the cache's limit.
#
# A close waits for the whole device, and the driver holds up other threads' copies meanwhile. So it
# deadlocks with a running kernel that depends on a later message, and no driver call tells whether
# there is one. The eviction thread therefore closes nothing for its age, and nothing while it can
# see work, unless an exporter is short of memory.

cdef struct Evictor:
    pthread_t thread
    pthread_cond_t wake_up
    bint is_started
    bint has_seen_work  # in its last round, so that an early one would be of no use


# A busy context is asked once a round, and no oftener, since a query can ruin a capture that
# begins just after `is_visibly_busy` has looked for one.
cdef double SECONDS_BETWEEN_ROUNDS = 0.25
# Lets the message that has found a mapping stale go first, by another route.
cdef double SHORTEST_DELAY = 1
cdef double LONGEST_URGENT_DELAY = 4

# Under the cache's lock, which everything below is called with.
cdef Evictor evictor
cdef bint exiting = False


cdef bint is_visibly_busy(Context *context) noexcept nogil:
    """Only the default stream can be asked: any other of the program's may have been destroyed."""
    cdef Fault fault
    cdef int capturing = 0
    if atomic_load(&context.busy_streams):
        return True
    pthread_mutex_unlock(&cache.lock)
    cdef int mode = relax_capture()
    cdef int entered = enter(context, &fault) if is_alive(context) else -1
    cdef bint is_busy = entered >= 0 and (
        cu.stream_is_capturing(GC_STREAM_LEGACY, &capturing) == GC_CAPTURE_IMPLICIT
        or cu.stream_query(GC_STREAM_LEGACY) == GC_NOT_READY
    )
    leave(entered)
    restore_capture(mode)
    pthread_mutex_lock(&cache.lock)
    return is_busy


cdef Mapping *next_due(double now) noexcept nogil:
    """One to close, in a context that this round has not found busy."""
    cdef Mapping *mapping = first_over_limit()
    if mapping != NULL and mapping.last_round != now:
        return mapping
    mapping = cache.oldest_idle if cache.unwanted else NULL
    while mapping != NULL:
        if mapping.last_round != now and 0 < mapping.unwanted_since <= now - SHORTEST_DELAY:
            break
        mapping = mapping.newer
    return mapping


cdef Mapping *next_overdue(double now) noexcept nogil:
    cdef Mapping *mapping = cache.oldest_idle if cache.unwanted else NULL
    while mapping != NULL and not 0 < mapping.urgent_since <= now - LONGEST_URGENT_DELAY:
        mapping = mapping.newer
    return mapping


cdef void put_off(Context *context, double now) noexcept nogil:
    cdef Mapping *mapping = cache.oldest_idle
    evictor.has_seen_work = True
    while mapping != NULL:
        if mapping.context == context:
            mapping.last_round = now
        mapping = mapping.newer


cdef void close_due(double now) noexcept nogil:
    cdef Mapping *mapping
    cdef Context *context
    evictor.has_seen_work = False
    while not exiting and (mapping := next_due(now)) != NULL:
        context = mapping.context
        if is_visibly_busy(context):
            put_off(context, now)
            continue
        mapping = next_due(now)  # the lock was let go
        if mapping != NULL and mapping.context == context:
            end_idling(mapping)
            close_unused(mapping)
    # Last, since these wait for their busy contexts.
    while not exiting and (mapping := next_overdue(now)) != NULL:
        end_idling(mapping)
        close_unused(mapping)


cdef inline bint has_work() noexcept nogil:
    return cache.unwanted or first_over_limit() != NULL


cdef void *run_eviction_thread(void *unused) noexcept nogil:
    <void>unused
    pthread_mutex_lock(&cache.lock)
    while not exiting:
        close_due(monotonic_seconds())
        if exiting:
            break
        if has_work():
            wait_until(&evictor.wake_up, &cache.lock, monotonic_seconds() + SECONDS_BETWEEN_ROUNDS)
        else:
            evictor.has_seen_work = False
            pthread_cond_wait(&evictor.wake_up, &cache.lock)
    pthread_mutex_unlock(&cache.lock)
    return NULL


cdef void start_eviction_thread() noexcept nogil:
    if evictor.is_started or exiting:
        return
    use_monotonic_clock(&evictor.wake_up)
    evictor.is_started = start_thread(&evictor.thread, run_eviction_thread) == 0
    if not evictor.is_started:
        log(LOG_WARNING, "ipc: cannot start a thread; idle mappings stay until gpucomm.trim()")


cdef void wake_eviction_thread() noexcept nogil:
    """Call when a mapping has become idle or unwanted."""
    if has_work() and not evictor.has_seen_work:
        pthread_cond_signal(&evictor.wake_up)


def _stop() -> None:
    """The cache goes on working without it, for the messages that MPI's finalisation ends."""
    global exiting
    cdef bint running
    with nogil:
        pthread_mutex_lock(&cache.lock)
        running = evictor.is_started and not exiting
        exiting = True
        pthread_cond_signal(&evictor.wake_up)
        pthread_mutex_unlock(&cache.lock)
        if running:
            pthread_join(evictor.thread, NULL)


atexit.register(_stop)
