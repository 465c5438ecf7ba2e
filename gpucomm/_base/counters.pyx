"""Messages and bytes per route, and why faster ways were passed over."""

from libc.string cimport memset, strcmp, strdup

from gpucomm._base.log cimport LOG_INFO, log
from gpucomm._base.threads cimport (
    atomic_add, atomic_load, atomic_store, pthread_atfork, pthread_mutex_lock, pthread_mutex_t,
    pthread_mutex_unlock,
)

cdef enum:
    MAX_REASONS = 1024

cdef const char *names[<int>ROUTE_COUNT]
names[:] = [b"host", b"inline", b"local", b"ipc", b"bounce", b"passthrough", b"staged"]

cdef int64_t messages[<int>ROUTE_COUNT]
cdef int64_t sizes[<int>ROUTE_COUNT]

# Reasons are only ever appended, so readers need no lock.
cdef pthread_mutex_t append_lock
cdef int64_t reason_count = 1
cdef const char *reasons[MAX_REASONS]
cdef int64_t occurrences[MAX_REASONS]
reasons[0] = b"other reasons"


cdef const char *route_name(Route route) noexcept nogil:
    return names[<int>route]


cdef void count_message(Route route, int64_t size) noexcept nogil:
    atomic_add(&messages[<int>route], 1)
    atomic_add(&sizes[<int>route], size)


cdef int64_t index_of(const char *reason) noexcept nogil:
    cdef int64_t index
    for index in range(reason_count):
        if strcmp(reasons[index], reason) == 0:
            return index
    log(LOG_INFO, "fallback: %s", reason)
    if reason_count == MAX_REASONS:
        return 0
    reasons[reason_count] = strdup(reason)
    return 0 if reasons[reason_count] == NULL else atomic_add(&reason_count, 1) - 1


cdef void count_fallback(const char *reason) noexcept nogil:
    pthread_mutex_lock(&append_lock)
    atomic_add(&occurrences[index_of(reason)], 1)
    pthread_mutex_unlock(&append_lock)


def routes() -> dict[str, dict[str, int]]:
    return {
        names[route].decode(): {
            "messages": atomic_load(&messages[route]), "bytes": atomic_load(&sizes[route])
        }
        for route in range(<int>ROUTE_COUNT)
    }


def fallbacks() -> dict[str, int]:
    return {
        reasons[index].decode(errors="replace"): atomic_load(&occurrences[index])
        for index in range(atomic_load(&reason_count))
        if atomic_load(&occurrences[index])
    }


def reset() -> None:
    for route in range(<int>ROUTE_COUNT):
        atomic_store(&messages[route], 0)
        atomic_store(&sizes[route], 0)
    for index in range(atomic_load(&reason_count)):
        atomic_store(&occurrences[index], 0)


cdef void after_fork_in_child() noexcept nogil:
    memset(&append_lock, 0, sizeof(append_lock))


pthread_atfork(NULL, NULL, after_fork_in_child)
