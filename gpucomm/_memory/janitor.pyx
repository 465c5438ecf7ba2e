"""The thread that closes idle mappings.

A close waits for the whole device, and the driver holds up other threads' copies meanwhile. So it
deadlocks with a running kernel that depends on a later message, and no driver call tells whether
there is one. But a mapping holds no memory until its exporter frees the allocation, which caching
allocators hardly ever do. So the janitor asks exporters, and leaves the other mappings alone for
as long as messages keep coming.
"""

from libc.math cimport INFINITY
from libc.stdint cimport uint64_t
from libc.string cimport memset
from posix.time cimport CLOCK_MONOTONIC, timespec

from gpucomm._base.log cimport LOG_WARNING, log
from gpucomm._base.threads cimport (
    monotonic_seconds, pthread_atfork, pthread_cond_signal, pthread_cond_t, pthread_cond_timedwait,
    pthread_cond_wait, pthread_join, pthread_mutex_lock, pthread_mutex_unlock, pthread_t,
    start_thread,
)
from gpucomm._driver.context cimport (
    Context, enter, is_alive, leave, relax_capture, restore_capture,
)
from gpucomm._driver.table cimport GC_CAPTURE_IMPLICIT, GC_NOT_READY, GC_STREAM_LEGACY, Fault, cu
from gpucomm._memory.exports cimport Exported
from gpucomm._memory.liveness cimport MAX_QUESTIONS, Question, ask_exporter
from gpucomm._memory.mappings cimport (
    Mapping, cache, close_unused, end_idling, find_mapping, first_over_limit,
)

import atexit

from gpucomm._base import settings

cdef extern from "<pthread.h>" nogil:
    ctypedef struct pthread_condattr_t:
        pass
    int pthread_condattr_init(pthread_condattr_t *attributes)
    int pthread_condattr_setclock(pthread_condattr_t *attributes, int clock)
    int pthread_cond_init(pthread_cond_t *condition, const pthread_condattr_t *attributes)


cdef struct Janitor:
    pthread_t thread
    pthread_cond_t alarm
    bint is_started
    bint is_parked
    double next_inquiry


# An idle mapping is asked about within twice this time, and then once in each.
cdef double INQUIRY_SECONDS = 3
# As long as PyTorch lets an NCCL call wait.
cdef double SILENCE_SECONDS = 600
cdef double BUSY_PAUSE_SECONDS = 0.02
# If nonzero, it takes the place of both the inquiries and the silence.
cdef double idle_timeout = settings.IPC_IDLE_TIMEOUT or 0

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


cdef double expiry() noexcept nogil:
    """When the oldest idle mapping is to be closed, whatever its exporter says."""
    if idle_timeout:
        return cache.oldest_idle.idle_since + idle_timeout
    return cache.last_release + SILENCE_SECONDS


cdef Mapping *next_to_close() noexcept nogil:
    cdef Mapping *mapping = first_over_limit()
    if mapping != NULL or cache.oldest_idle == NULL:
        return mapping
    mapping = cache.oldest_idle
    if monotonic_seconds() < expiry():
        while mapping != NULL and not mapping.is_orphan:
            mapping = mapping.newer
    return mapping


cdef bint ask_one_exporter(double began) noexcept nogil:
    """About the long idle mappings that this inquiry has not covered. False if there are none."""
    cdef Question questions[MAX_QUESTIONS]
    cdef Context *contexts[MAX_QUESTIONS]
    cdef Exported source
    cdef uint64_t process = 0
    cdef int count = 0, index
    cdef Mapping *mapping = cache.oldest_idle
    while mapping != NULL and mapping.idle_since + INQUIRY_SECONDS <= began:
        if mapping.asked_at != began and (count == 0 or mapping.source.process == process):
            process, mapping.asked_at = mapping.source.process, began
            questions[count] = Question(mapping.source.base, mapping.source.buffer_id, False)
            contexts[count] = mapping.context
            count += 1
        mapping = mapping.newer if count < MAX_QUESTIONS else NULL
    if count == 0:
        return False
    pthread_mutex_unlock(&cache.lock)
    ask_exporter(process, questions, count)
    pthread_mutex_lock(&cache.lock)
    for index in range(count):
        source.process, source.buffer_id = process, questions[index].buffer_id
        mapping = find_mapping(&source, contexts[index])
        if mapping != NULL and mapping.idle_since < began:
            mapping.is_orphan = questions[index].is_gone
    return True


cdef double tidy() noexcept nogil:
    """Does one thing that is due, and returns when to look again."""
    cdef double now = monotonic_seconds()
    cdef Mapping *mapping = next_to_close()
    cdef Context *context
    if mapping != NULL:
        context = mapping.context
        if is_visibly_busy(context):
            return now + BUSY_PAUSE_SECONDS
        mapping = next_to_close()
        if mapping != NULL and mapping.context == context:
            end_idling(mapping)
            close_unused(mapping)
        return now
    if cache.oldest_idle == NULL:
        # Staying on a timer while there is traffic spares each release the wake-up call.
        if now < cache.last_release + (idle_timeout or INQUIRY_SECONDS):
            return cache.last_release + (idle_timeout or INQUIRY_SECONDS)
        return INFINITY
    if idle_timeout:
        return expiry()
    if now < janitor.next_inquiry:
        return janitor.next_inquiry
    janitor.next_inquiry = now + INQUIRY_SECONDS
    while not exiting and ask_one_exporter(now):
        pass
    return now


cdef void *run(void *unused) noexcept nogil:
    cdef double due
    cdef timespec deadline
    <void>unused
    pthread_mutex_lock(&cache.lock)
    while not exiting:
        due = tidy()
        if due == INFINITY:
            janitor.is_parked = True
            pthread_cond_wait(&janitor.alarm, &cache.lock)
            janitor.is_parked = False
        elif not exiting and monotonic_seconds() < due:
            deadline.tv_sec = <long>due
            deadline.tv_nsec = <long>((due - <double>deadline.tv_sec) * 1e9)
            pthread_cond_timedwait(&janitor.alarm, &cache.lock, &deadline)
    pthread_mutex_unlock(&cache.lock)
    return NULL


cdef void start_janitor() noexcept nogil:
    cdef pthread_condattr_t attributes
    if janitor.is_started or exiting:
        return
    pthread_condattr_init(&attributes)
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC)
    pthread_cond_init(&janitor.alarm, &attributes)
    janitor.is_started = start_thread(&janitor.thread, run) == 0
    if not janitor.is_started:
        log(LOG_WARNING, "ipc: cannot start a thread; idle mappings stay until gpucomm.trim()")


cdef void alert_janitor() noexcept nogil:
    if janitor.is_parked or first_over_limit() != NULL:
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
