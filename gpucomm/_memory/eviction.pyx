"""The thread that closes idle mappings: the unwanted ones, and those over the cache's limit.

A close waits for the whole device, and the driver holds up other threads' copies meanwhile. So it
deadlocks with a running kernel that depends on a later message, and no driver call tells whether
there is one. The janitor therefore closes nothing for its age, and nothing while it can see work,
unless an exporter is short of memory.
"""

from libc.string cimport memset

from gpucomm._base.log cimport LOG_WARNING, log
from gpucomm._base.threads cimport (
    monotonic_seconds, pthread_atfork, pthread_cond_signal, pthread_cond_t, pthread_cond_wait,
    pthread_join, pthread_mutex_lock, pthread_mutex_unlock, pthread_t, start_thread,
    use_monotonic_clock, wait_until,
)
from gpucomm._driver.context cimport Context, enter, is_alive, leave, relax_capture, restore_capture
from gpucomm._driver.table cimport GC_CAPTURE_IMPLICIT, GC_NOT_READY, GC_STREAM_LEGACY, Fault, cu
from gpucomm._memory.mappings cimport Mapping, cache, close_unused, end_idling, first_over_limit

import atexit


cdef struct Janitor:
    pthread_t thread
    pthread_cond_t alarm
    bint is_started
    bint has_seen_work  # in its last round, so that an early one would be of no use


# A busy context is asked once a round, and no oftener, since a query can ruin a capture that
# begins just after `is_visibly_busy` has looked for one.
cdef double SECONDS_BETWEEN_ROUNDS = 0.25
# Lets the message that has found a mapping stale go first, by another route.
cdef double SHORTEST_DELAY = 1
cdef double LONGEST_URGENT_DELAY = 4

# Under the cache's lock, which everything below is called with.
cdef Janitor janitor
cdef bint exiting = False


cdef bint is_visibly_busy(Context *context) noexcept nogil:
    """Only the default stream can be asked: any other of the program's may have been destroyed."""
    cdef Fault fault
    cdef int capturing = 0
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
    janitor.has_seen_work = True
    while mapping != NULL:
        if mapping.context == context:
            mapping.last_round = now
        mapping = mapping.newer


cdef void close_due(double now) noexcept nogil:
    cdef Mapping *mapping
    cdef Context *context
    janitor.has_seen_work = False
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


cdef void *run(void *unused) noexcept nogil:
    <void>unused
    pthread_mutex_lock(&cache.lock)
    while not exiting:
        close_due(monotonic_seconds())
        if exiting:
            break
        if has_work():
            wait_until(&janitor.alarm, &cache.lock, monotonic_seconds() + SECONDS_BETWEEN_ROUNDS)
        else:
            janitor.has_seen_work = False
            pthread_cond_wait(&janitor.alarm, &cache.lock)
    pthread_mutex_unlock(&cache.lock)
    return NULL


cdef void start_janitor() noexcept nogil:
    if janitor.is_started or exiting:
        return
    use_monotonic_clock(&janitor.alarm)
    janitor.is_started = start_thread(&janitor.thread, run) == 0
    if not janitor.is_started:
        log(LOG_WARNING, "ipc: cannot start a thread; idle mappings stay until gpucomm.trim()")


cdef void alert_janitor() noexcept nogil:
    if has_work() and not janitor.has_seen_work:
        pthread_cond_signal(&janitor.alarm)


def _stop() -> None:
    """The cache goes on working without it, for the messages that MPI's finalisation ends."""
    global exiting
    cdef bint running
    with nogil:
        pthread_mutex_lock(&cache.lock)
        running = janitor.is_started and not exiting
        exiting = True
        pthread_cond_signal(&janitor.alarm)
        pthread_mutex_unlock(&cache.lock)
        if running:
            pthread_join(janitor.thread, NULL)


cdef void after_fork_in_child() noexcept nogil:
    memset(&janitor, 0, sizeof(janitor))


pthread_atfork(NULL, NULL, after_fork_in_child)
atexit.register(_stop)
