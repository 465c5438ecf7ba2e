"""The bounded pools of pinned host memory.

The memory is mapped here and only registered with CUDA. So it outlives the context that
registered it, and a failure to pin costs speed but never a message.
"""

from libc.stdint cimport int64_t
from libc.stdlib cimport calloc, free
from libc.string cimport memset
from posix.mman cimport MAP_ANONYMOUS, MAP_FAILED, MAP_PRIVATE, PROT_READ, PROT_WRITE, mmap, munmap

from gpucomm._base.counters cimport NO_ROUTE, PINNING_FAILED, count_fallback
from gpucomm._base.threads cimport (
    assert_that, atomic_add, atomic_load, atomic_store, pthread_atfork, pthread_mutex_lock,
    pthread_mutex_t, pthread_mutex_unlock, usleep,
)
from gpucomm._driver.context cimport enter, leave, unregister_memory
from gpucomm._driver.table cimport GC_HOST_REGISTER_PORTABLE, GC_OUT_OF_MEMORY, Fault, cu, failed
from gpucomm._driver.worker cimport (
    JOB_IDLE, Job, assert_may_block, is_inside_pass, is_running, start_job,
)

import os

from gpucomm._base import resources, settings

cdef extern from "<sys/mman.h>" nogil:
    int madvise(void *address, size_t size, int advice)
    int MADV_DONTFORK

cdef enum:
    MAX_BLOCK_SLOTS = 16


cdef struct Block:
    size_t slot_count
    Context *context  # that registered it; NULL if it is pageable
    Block *next
    Slot slots[MAX_BLOCK_SLOTS]


cdef struct Pool:
    Job job  # that grows it for a progress pass
    Context *growing_through  # NULL unless a thread is growing it
    bint has_failed_to_grow
    size_t slot_size
    size_t block_slots
    size_t max_slots
    bint may_pin
    size_t slots
    size_t slots_out
    Slot *idle
    Block *blocks


cdef pthread_mutex_t lock  # never held across a driver call
cdef Pool pools[<int>POOL_COUNT]
cdef int64_t pinned_bytes = 0, bytes_in_use = 0, growths = 0


cdef int configure(size_t limit) except -1:
    cdef size_t page = os.sysconf("SC_PAGE_SIZE")
    cdef Pool *pool = &pools[<int>POOL_SMALL]
    pool.slot_size = (<size_t>settings.INLINE_LIMIT + page - 1) // page * page
    pool.max_slots = limit // 8 // pool.slot_size
    pool.block_slots = MAX_BLOCK_SLOTS
    pool.may_pin = True

    cdef size_t left = limit - pool.max_slots * pool.slot_size
    if settings.SHARED_GPU_LIMIT > pool.slot_size:
        pool = &pools[<int>POOL_MEDIUM]
        pool.slot_size = (<size_t>settings.SHARED_GPU_LIMIT + page - 1) // page * page
        pool.max_slots = limit // 16 // pool.slot_size
        pool.block_slots, pool.may_pin = MAX_BLOCK_SLOTS, True
        left -= pool.max_slots * pool.slot_size

    cdef size_t share = left // 2
    cdef int name
    for name in range(<int>POOL_DOWNLOAD, <int>POOL_COUNT):
        pool = &pools[name]
        pool.may_pin = share >= page
        pool.slot_size = settings.CHUNK_SIZE
        if pool.may_pin:
            pool.slot_size = min(pool.slot_size, share // 2)
        pool.slot_size = max(page, pool.slot_size // page * page)
        pool.max_slots = max(<size_t>1, share // pool.slot_size)
        pool.block_slots = 4
    return 0


cdef int pin(char *address, size_t size, Context *context, Fault *fault) noexcept nogil:
    cdef int entered = enter(context, fault)
    assert_may_block("cuMemHostRegister")
    cdef bint broken = entered < 0 or failed(
        cu.host_register(address, size, GC_HOST_REGISTER_PORTABLE), "cuMemHostRegister", fault
    )
    leave(entered)
    return -broken


cdef Block *new_block(const Pool *pool, Fault *fault) noexcept nogil:
    cdef Block *block = <Block *>calloc(1, sizeof(Block))
    cdef size_t count = min(pool.block_slots, pool.max_slots - pool.slots)
    cdef size_t size = count * pool.slot_size, index
    cdef char *address = <char *>MAP_FAILED if block == NULL else <char *>mmap(
        NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0
    )
    if <void *>address == MAP_FAILED:
        failed(GC_OUT_OF_MEMORY, "mmap", fault)
        free(block)
        return NULL
    # Copy-on-write after a fork would part the CPU's pages from the ones that the GPU uses.
    madvise(address, size, MADV_DONTFORK)
    if pool.may_pin and pin(address, size, pool.growing_through, fault) == 0:
        block.context = pool.growing_through
        atomic_add(&pinned_bytes, size)
    elif pool.may_pin:
        count_fallback(
            PINNING_FAILED, "cuMemHostRegister failed, so staging memory is pageable", NO_ROUTE,
            fault.code,
        )
    block.slot_count = count
    for index in range(count):
        block.slots[index] = Slot(
            address + index * pool.slot_size, block.context != NULL, <PoolName>(pool - pools), NULL
        )
    return block


cdef int grow(Job *job, Fault *fault) noexcept nogil:
    """By one thread at a time, without the lock."""
    cdef Pool *pool = <Pool *>job
    cdef Block *block = new_block(pool, fault)
    cdef size_t index
    pthread_mutex_lock(&lock)
    if block != NULL:
        for index in range(block.slot_count):
            block.slots[index].next, pool.idle = pool.idle, &block.slots[index]
        block.next, pool.blocks = pool.blocks, block
        pool.slots += block.slot_count
        atomic_add(&growths, 1)
    pool.growing_through, pool.has_failed_to_grow = NULL, block == NULL
    pthread_mutex_unlock(&lock)
    return -1 if block == NULL else 0


cdef size_t slot_size(PoolName name) noexcept nogil:
    return pools[<int>name].slot_size


cdef bint has_free_slot(PoolName name) noexcept nogil:
    pthread_mutex_lock(&lock)
    cdef bint is_free = pools[<int>name].idle != NULL
    pthread_mutex_unlock(&lock)
    return is_free


cdef Slot *take_or_grow(Pool *pool, Context *context, Shortage *why) noexcept nogil:
    cdef Fault fault
    cdef bint must_grow = False
    pthread_mutex_lock(&lock)
    cdef Slot *slot = pool.idle
    why[0] = GROWING
    if slot != NULL:
        pool.idle = slot.next
        pool.slots_out += 1
        atomic_add(&bytes_in_use, pool.slot_size)
    elif pool.growing_through != NULL or is_running(&pool.job):
        pass
    elif pool.has_failed_to_grow or pool.slots == pool.max_slots:
        why[0], pool.has_failed_to_grow = ALL_OUT if pool.slots_out else CANNOT_GROW, False
    else:
        pool.growing_through, must_grow = context, True
    pthread_mutex_unlock(&lock)
    if must_grow and is_inside_pass():
        start_job(&pool.job, grow)
    elif must_grow:
        grow(&pool.job, &fault)
    elif slot == NULL and why[0] == GROWING and not is_inside_pass():
        usleep(100)
    return slot


cdef Slot *take_slot(PoolName name, Context *context, Shortage *why) noexcept nogil:
    cdef Slot *slot = take_or_grow(&pools[<int>name], context, why)
    while slot == NULL and why[0] == GROWING and not is_inside_pass():
        slot = take_or_grow(&pools[<int>name], context, why)
    return slot


cdef bint stock_pool(PoolName name, Context *context) noexcept nogil:
    cdef Pool *pool = &pools[<int>name]
    cdef Shortage why = CANNOT_GROW
    pthread_mutex_lock(&lock)
    cdef bint is_empty = pool.slots == 0
    pthread_mutex_unlock(&lock)
    cdef Slot *slot = take_or_grow(pool, context, &why) if is_empty else NULL
    if slot != NULL:
        return_slot(slot)
    return slot != NULL or why != GROWING


cdef void return_slot(Slot *slot) noexcept nogil:
    cdef Pool *pool = &pools[<int>slot.pool]
    pthread_mutex_lock(&lock)
    assert_that(pool.slots_out > 0, "a slot is returned once")
    slot.next = pool.idle
    pool.idle = slot
    pool.slots_out -= 1
    atomic_add(&bytes_in_use, -<int64_t>pool.slot_size)
    pthread_mutex_unlock(&lock)


cdef void free_block(Block *block, size_t size) noexcept nogil:
    # Unmapped while registered, its addresses would pass for pinned memory when reused.
    if block.context == NULL or unregister_memory(block.context, block.slots[0].address) == 0:
        munmap(block.slots[0].address, size)
        if block.context != NULL:
            atomic_add(&pinned_bytes, -<int64_t>size)
    free(block)


cdef void trim_pool(Pool *pool) noexcept nogil:
    cdef Block *blocks = NULL
    cdef Block *block
    pthread_mutex_lock(&lock)
    while pool.growing_through != NULL:
        pthread_mutex_unlock(&lock)
        usleep(100)
        pthread_mutex_lock(&lock)
    if pool.slots_out == 0:
        blocks = pool.blocks
        pool.blocks = NULL
        pool.idle = NULL
        pool.slots = 0
    pthread_mutex_unlock(&lock)
    while blocks != NULL:
        block, blocks = blocks, blocks.next
        free_block(block, block.slot_count * pool.slot_size)


def _trim() -> None:
    cdef int name
    with nogil:
        for name in range(<int>POOL_COUNT):
            trim_pool(&pools[name])


def _report() -> dict[str, int]:
    return {
        "bytes": atomic_load(&pinned_bytes),
        "bytes_in_use": atomic_load(&bytes_in_use),
        "growths": atomic_load(&growths),
    }


def _reset() -> None:
    atomic_store(&growths, 0)


cdef void after_fork_in_child() noexcept nogil:
    """The blocks are not inherited, and the child may map something else at their addresses."""
    cdef Pool *pool
    cdef int name
    memset(&lock, 0, sizeof(lock))
    for name in range(<int>POOL_COUNT):
        pool = &pools[name]
        pool.blocks, pool.idle, pool.slots, pool.slots_out = NULL, NULL, 0, 0
        pool.growing_through, pool.job.state = NULL, JOB_IDLE
    atomic_store(&pinned_bytes, 0)
    atomic_store(&bytes_in_use, 0)


configure(settings.PINNED_LIMIT)
pthread_atfork(NULL, NULL, after_fork_in_child)
resources.register("pinned", report=_report, reset=_reset, trim=_trim)
