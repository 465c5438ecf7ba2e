"""Host receive buffers: where MPI puts a message that cannot go straight into the receive buffer.

A device receive must be able to take a host message of its full size, but usually gets only an
RTS. So an area is address space, neither pinned nor touched, and is reused because fresh
pages are three times slower. It ends in a guard page, since Open MPI writes a message that is
too long past the end of the buffer. That takes two memory maps, of which Linux allows some 65,000,
so when thousands of receives are posted the rest are cut from the heap.
"""

from libc.stdint cimport int64_t
from libc.stdlib cimport calloc, free, malloc
from posix.mman cimport (
    MAP_ANONYMOUS, MAP_FAILED, MAP_NORESERVE, MAP_PRIVATE, PROT_NONE, PROT_READ, PROT_WRITE, mmap,
    mprotect, munmap,
)

from gpucomm._base.threads cimport (
    atomic_add, atomic_load, atomic_store, pthread_atfork, pthread_mutex_lock, pthread_mutex_t,
    pthread_mutex_unlock,
)

import os

from gpucomm._base import resources, settings

cdef enum:
    SIZE_CLASSES = 63
    MAX_IDLE_AREAS = 1024
    MAX_GUARDED_AREAS = 4096
    LARGEST_UNGUARDED = 1 << 30

cdef size_t page = os.sysconf("SC_PAGE_SIZE")
cdef size_t inline_limit = settings.INLINE_LIMIT
cdef int64_t idle_limit = settings.LANDING_LIMIT
cdef pthread_mutex_t lock
cdef HostRecvBuffer *idle[SIZE_CLASSES]
cdef int64_t guarded_areas = 0, idle_areas = 0, idle_bytes = 0, mappings_made = 0


cdef int size_class(size_t size) noexcept nogil:
    cdef int bits = 12
    while bits < SIZE_CLASSES - 1 and (<size_t>1 << bits) < max(size, page):
        bits += 1
    return bits


cdef HostRecvBuffer *map_recv_buffer(size_t capacity) noexcept nogil:
    cdef HostRecvBuffer *recv_buffer = <HostRecvBuffer *>calloc(1, sizeof(HostRecvBuffer))
    if recv_buffer == NULL:
        return NULL
    recv_buffer.capacity, recv_buffer.is_guarded = capacity, True
    recv_buffer.address = <char *>mmap(
        NULL, capacity + page, PROT_READ | PROT_WRITE,
        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0,
    )
    if <void *>recv_buffer.address == MAP_FAILED:
        free(recv_buffer)
        return NULL
    mprotect(recv_buffer.address + capacity, page, PROT_NONE)
    atomic_add(&guarded_areas, 1)
    atomic_add(&mappings_made, 1)
    return recv_buffer


cdef void unmap_recv_buffer(HostRecvBuffer *recv_buffer) noexcept nogil:
    munmap(recv_buffer.address, recv_buffer.capacity + page)
    atomic_add(&guarded_areas, -1)
    free(recv_buffer)


cdef HostRecvBuffer *take_idle(int bits, size_t least) noexcept nogil:
    cdef HostRecvBuffer **link = &idle[bits]
    pthread_mutex_lock(&lock)
    while link[0] != NULL and link[0].capacity < least:
        link = &link[0].next
    cdef HostRecvBuffer *recv_buffer = link[0]
    if recv_buffer != NULL:
        link[0] = recv_buffer.next
        atomic_add(&idle_areas, -1)
        atomic_add(&idle_bytes, -<int64_t>recv_buffer.capacity)
    pthread_mutex_unlock(&lock)
    return recv_buffer


cdef HostRecvBuffer *cut_from_heap(size_t capacity) noexcept nogil:
    cdef HostRecvBuffer *recv_buffer = <HostRecvBuffer *>malloc(sizeof(HostRecvBuffer) + capacity)
    if recv_buffer != NULL:
        recv_buffer[0] = HostRecvBuffer(<char *>(recv_buffer + 1), capacity, False, NULL)
    return recv_buffer


cdef HostRecvBuffer *take_recv_buffer(size_t least) noexcept nogil:
    cdef size_t capacity = (max(least, inline_limit) + page - 1) // page * page
    cdef HostRecvBuffer *recv_buffer = take_idle(size_class(capacity), capacity)
    if recv_buffer != NULL:
        return recv_buffer
    if atomic_load(&guarded_areas) >= MAX_GUARDED_AREAS and least <= LARGEST_UNGUARDED:
        return cut_from_heap(least + 2)
    return map_recv_buffer(capacity)


cdef void return_recv_buffer(HostRecvBuffer *recv_buffer) noexcept nogil:
    cdef int bits = size_class(recv_buffer.capacity)
    if not recv_buffer.is_guarded:
        free(recv_buffer)
        return
    pthread_mutex_lock(&lock)
    cdef bint kept = (
        idle_areas < MAX_IDLE_AREAS and idle_bytes + <int64_t>recv_buffer.capacity <= idle_limit
    )
    if kept:
        recv_buffer.next = idle[bits]
        idle[bits] = recv_buffer
        atomic_add(&idle_areas, 1)
        atomic_add(&idle_bytes, recv_buffer.capacity)
    pthread_mutex_unlock(&lock)
    if not kept:
        unmap_recv_buffer(recv_buffer)


def _trim() -> None:
    cdef HostRecvBuffer *recv_buffer
    cdef int bits
    with nogil:
        for bits in range(SIZE_CLASSES):
            while (recv_buffer := take_idle(bits, 0)) != NULL:
                unmap_recv_buffer(recv_buffer)


def _report() -> dict[str, int]:
    return {"idle_bytes": atomic_load(&idle_bytes), "growths": atomic_load(&mappings_made)}


def _reset() -> None:
    atomic_store(&mappings_made, 0)


cdef void before_fork() noexcept nogil:
    """A child inherits the areas, so it needs the lists whole. The lock's holders never wait."""
    pthread_mutex_lock(&lock)


cdef void after_fork() noexcept nogil:
    pthread_mutex_unlock(&lock)


pthread_atfork(before_fork, after_fork, after_fork)
resources.register("landing", report=_report, reset=_reset, trim=_trim)
