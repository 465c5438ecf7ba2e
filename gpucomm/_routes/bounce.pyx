"""The device rings of the bounce route."""

from libc.stdint cimport int64_t

from gpucomm._base.threads cimport (
    atomic_load, atomic_store, pthread_atfork, pthread_mutex_lock, pthread_mutex_unlock,
)
from gpucomm._driver.pointer cimport Memory, query_memory
from gpucomm._driver.table cimport GC_OUT_OF_MEMORY
from gpucomm._memory.context_buffers cimport (
    Reserves, acquire_reserve, forget_reserves, release_reserve, trim_reserves,
)
from gpucomm._memory.ipc_handle cimport export_memory

from gpucomm._base import resources, settings

cdef Reserves rings
cdef int64_t lacked_memory = 0  # atomic


cdef int export_ring(Reserve *reserve, Fault *fault) noexcept nogil:
    cdef Ring *ring = <Ring *>reserve
    cdef Memory memory
    ring.slot_size = rings.size // RING_SLOTS // 256 * 256
    if (
        query_memory(reserve.address, &memory, fault) == 0
        and export_memory(&memory, &ring.exported, fault) == 0
    ):
        return 0
    if fault.code != GC_OUT_OF_MEMORY:
        reserve.refusal = fault[0]
    return -1


cdef Ring *acquire_ring(Context *context, Fault *fault) noexcept nogil:
    return <Ring *>acquire_reserve(&rings, context, fault)


cdef void set_ring_aside(Context *context) noexcept nogil:
    cdef Fault fault
    if atomic_load(&lacked_memory):
        return
    cdef Ring *ring = acquire_ring(context, &fault)
    if ring != NULL:
        release_ring(ring)
    elif fault.code == GC_OUT_OF_MEMORY:
        atomic_store(&lacked_memory, 1)


cdef void release_ring(Ring *ring) noexcept nogil:
    release_reserve(&rings, &ring.reserve)


cdef int take_ring_slot(Ring *ring) noexcept nogil:
    cdef int index = 0
    pthread_mutex_lock(&rings.lock)
    while index < RING_SLOTS and ring.slots_out & (1u << index):
        index += 1
    if index < RING_SLOTS:
        ring.slots_out |= 1u << index
    pthread_mutex_unlock(&rings.lock)
    return index if index < RING_SLOTS else -1


cdef void return_ring_slot(Ring *ring, int index) noexcept nogil:
    pthread_mutex_lock(&rings.lock)
    ring.slots_out &= ~(1u << index)
    pthread_mutex_unlock(&rings.lock)


def _trim() -> None:
    atomic_store(&lacked_memory, 0)
    with nogil:
        trim_reserves(&rings)


def _report() -> dict[str, int]:
    return {"bytes": atomic_load(&rings.held_bytes), "growths": atomic_load(&rings.growths)}


def _reset() -> None:
    atomic_store(&rings.growths, 0)


cdef void after_fork_in_child() noexcept nogil:
    forget_reserves(&rings)


rings.record_size, rings.size, rings.prepare = sizeof(Ring), settings.BOUNCE_SIZE, export_ring
pthread_atfork(NULL, NULL, after_fork_in_child)
resources.register("bounce", report=_report, reset=_reset, trim=_trim)
