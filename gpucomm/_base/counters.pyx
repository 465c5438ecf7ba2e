"""Messages and bytes per route, and why faster ways were passed over."""

from cpython.bytes cimport PyBytes_AsString
from libc.string cimport memset, strcmp, strdup

from gpucomm._base.log cimport LOG_INFO, log
from gpucomm._base.threads cimport (
    atomic_add, atomic_load, atomic_store, pthread_atfork, pthread_mutex_lock, pthread_mutex_t,
    pthread_mutex_unlock,
)

from gpucomm._base import route_table

cdef enum:
    MAX_FALLBACKS = 1024


cdef struct Fallback:
    const char *text
    Reason reason
    int route
    int result
    int64_t count  # atomic


cdef dict REASON_NAMES = {
    DRIVER_FAILED: "driver failed",
    IPC_FAILED: "ipc failed",
    VMM_FAILED: "vmm failed",
    NOT_EXPORTABLE: "not exportable",
    PEER_CHECK_FAILED: "peer check failed",
    MAPPINGS_OVER_LIMIT: "mappings over limit",
    RECEIVES_ON_HOST: "receives on host",
    NOT_ALLOWED: "not allowed",
    NOT_FOR_THIS_MPI: "not for this mpi",
    PINNING_FAILED: "pinning failed",
    NO_PINNED_SLOT: "no pinned slot",
    NO_IPC_EVENTS: "no ipc events",
    NO_KERNEL: "no kernel",
    NO_SCRATCH: "no scratch",
}
cdef list name_owners = [name.encode() for name in route_table.NAMES]
cdef const char *names[MAX_ROUTES]
for _route, _name in enumerate(name_owners):
    names[<int>_route] = PyBytes_AsString(_name)

cdef int64_t messages[MAX_ROUTES]
cdef int64_t sizes[MAX_ROUTES]

# Only ever appended to, so readers need no lock.
cdef pthread_mutex_t append_lock
cdef int64_t known_count = 1
cdef Fallback known[MAX_FALLBACKS]
known[0] = Fallback(b"other reasons", DRIVER_FAILED, NO_ROUTE, 0, 0)


cdef const char *route_name(int route) noexcept nogil:
    return names[route]


cdef void count_message(int route, int64_t size) noexcept nogil:
    atomic_add(&messages[route], 1)
    atomic_add(&sizes[route], size)


cdef int64_t index_of(Fallback fallback) noexcept nogil:
    cdef int64_t index
    for index in range(known_count):
        if strcmp(known[index].text, fallback.text) == 0:
            return index
    log(LOG_INFO, "fallback: %s", fallback.text)
    if known_count == MAX_FALLBACKS:
        return 0
    fallback.text = strdup(fallback.text)
    known[known_count] = fallback
    return 0 if fallback.text == NULL else atomic_add(&known_count, 1) - 1


cdef void count_fallback(
    Reason reason, const char *text, int route=NO_ROUTE, int result=0,
) noexcept nogil:
    pthread_mutex_lock(&append_lock)
    atomic_add(&known[index_of(Fallback(text, reason, route, result, 0))].count, 1)
    pthread_mutex_unlock(&append_lock)


def routes() -> dict[str, dict[str, int]]:
    return {
        name: {"messages": atomic_load(&messages[route]), "bytes": atomic_load(&sizes[route])}
        for route, name in enumerate(route_table.NAMES)
    }


def fallbacks() -> dict[str, int]:
    return {
        known[index].text.decode(errors="replace"): atomic_load(&known[index].count)
        for index in range(atomic_load(&known_count))
        if atomic_load(&known[index].count)
    }


def fallback_causes() -> list[tuple[str | None, str, str, int]]:
    """For each of those: the route that was refused, if any, the text, the reason's code, and the
    driver's result."""
    return [
        (
            None if known[index].route == NO_ROUTE else route_table.NAMES[known[index].route],
            known[index].text.decode(errors="replace"), REASON_NAMES[known[index].reason],
            known[index].result,
        )
        for index in range(atomic_load(&known_count))
        if atomic_load(&known[index].count)
    ]


def reset() -> None:
    for route in range(<int>MAX_ROUTES):
        atomic_store(&messages[route], 0)
        atomic_store(&sizes[route], 0)
    for index in range(atomic_load(&known_count)):
        atomic_store(&known[index].count, 0)


cdef void after_fork_in_child() noexcept nogil:
    memset(&append_lock, 0, sizeof(append_lock))


pthread_atfork(NULL, NULL, after_fork_in_child)
