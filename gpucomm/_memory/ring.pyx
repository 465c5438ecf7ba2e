"""The device rings of the bounce route."""

from libc.stdint cimport int64_t
from libc.stdlib cimport calloc
from libc.string cimport memset

from gpucomm._base.threads cimport (
    atomic_add, atomic_load, atomic_store, pthread_atfork, pthread_mutex_lock, pthread_mutex_t,
    pthread_mutex_unlock,
)
from gpucomm._driver.context cimport enter, free_memory, leave
from gpucomm._driver.pointer cimport Memory, query_memory
from gpucomm._driver.table cimport GC_OUT_OF_MEMORY, cu, failed
from gpucomm._memory.exports cimport export_memory

from gpucomm._base import resources, settings

cdef size_t ring_size = settings.BOUNCE_SIZE
cdef pthread_mutex_t lock
cdef Ring *rings = NULL
cdef int64_t held_bytes = 0, growths = 0


cdef int allocate(Ring *ring, Fault *fault) noexcept nogil:
    cdef Memory memory
    cdef gc_address address = 0
    cdef int entered = enter(ring.context, fault)
    if entered < 0:
        return -1
    if not failed(cu.device_alloc(&address, ring_size), "cuMemAlloc", fault):
        if (
            query_memory(address, &memory, fault) == 0
            and export_memory(&memory, &ring.exported, fault) == 0
        ):
            ring.address = address
            atomic_add(&held_bytes, ring_size)
            atomic_add(&growths, 1)
        else:
            free_memory(ring.context, address)
            if fault.code != GC_OUT_OF_MEMORY:
                ring.fault = fault[0]
    leave(entered)
    return 0 if ring.address else -1


cdef Ring *ring_of(Context *context) noexcept nogil:
    global rings
    cdef Ring *ring = rings
    while ring != NULL and ring.context != context:
        ring = ring.next
    if ring == NULL:
        ring = <Ring *>calloc(1, sizeof(Ring))
        if ring != NULL:
            ring.context = context
            ring.slot_size = ring_size // RING_SLOTS // 256 * 256
            ring.next = rings
            rings = ring
    return ring


cdef Ring *acquire_ring(Context *context, Fault *fault) noexcept nogil:
    pthread_mutex_lock(&lock)
    cdef Ring *ring = ring_of(context)
    if ring == NULL:
        failed(GC_OUT_OF_MEMORY, "calloc", fault)
    elif ring.fault.call != NULL:
        fault[0] = ring.fault
        ring = NULL
    elif ring.address == 0 and allocate(ring, fault) < 0:
        ring = NULL
    else:
        ring.users += 1
    pthread_mutex_unlock(&lock)
    return ring


cdef void release_ring(Ring *ring) noexcept nogil:
    pthread_mutex_lock(&lock)
    ring.users -= 1
    pthread_mutex_unlock(&lock)


cdef int take_ring_slot(Ring *ring) noexcept nogil:
    cdef int index = 0
    pthread_mutex_lock(&lock)
    while index < RING_SLOTS and ring.slots_out & (1u << index):
        index += 1
    if index < RING_SLOTS:
        ring.slots_out |= 1u << index
    pthread_mutex_unlock(&lock)
    return index if index < RING_SLOTS else -1


cdef void return_ring_slot(Ring *ring, int index) noexcept nogil:
    pthread_mutex_lock(&lock)
    ring.slots_out &= ~(1u << index)
    pthread_mutex_unlock(&lock)


cdef void trim_ring(Ring *ring) noexcept nogil:
    cdef gc_address address = 0
    pthread_mutex_lock(&lock)
    if ring.users == 0:
        address, ring.address = ring.address, 0
    pthread_mutex_unlock(&lock)
    if address == 0:
        return
    atomic_add(&held_bytes, -<int64_t>ring_size)
    free_memory(ring.context, address)


def _trim() -> None:
    cdef Ring *ring
    with nogil:
        pthread_mutex_lock(&lock)
        ring = rings  # rings are only ever added, at the front
        pthread_mutex_unlock(&lock)
        while ring != NULL:
            trim_ring(ring)
            ring = ring.next


def _report() -> dict[str, int]:
    return {"bytes": atomic_load(&held_bytes), "growths": atomic_load(&growths)}


def _reset() -> None:
    atomic_store(&growths, 0)


cdef void after_fork_in_child() noexcept nogil:
    """The fork cannot wait for the lock, whose holder may be waiting for the GPU."""
    global rings, held_bytes
    memset(&lock, 0, sizeof(lock))
    rings, held_bytes = NULL, 0


pthread_atfork(NULL, NULL, after_fork_in_child)
resources.register("bounce", report=_report, reset=_reset, trim=_trim)
