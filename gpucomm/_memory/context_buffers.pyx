"""Device memory set aside for one purpose: an allocation per context, made at its first use."""

from libc.stdlib cimport calloc
from libc.string cimport memset

from gpucomm._base.threads cimport atomic_add, pthread_mutex_lock, pthread_mutex_unlock
from gpucomm._driver.context cimport enter, free_memory, leave
from gpucomm._driver.table cimport GC_OUT_OF_MEMORY, cu, failed


cdef int allocate(Reserves *reserves, Reserve *reserve, Fault *fault) noexcept nogil:
    cdef gc_address address = 0
    cdef int entered = enter(reserve.context, fault)
    if entered < 0:
        return -1
    if not failed(cu.device_alloc(&address, reserves.size), "cuMemAlloc", fault):
        reserve.address = address
        if reserves.prepare(reserve, fault) == 0:
            atomic_add(&reserves.held_bytes, reserves.size)
            atomic_add(&reserves.growths, 1)
        else:
            reserve.address = 0
            free_memory(reserve.context, address)
    leave(entered)
    return 0 if reserve.address else -1


cdef Reserve *reserve_of(Reserves *reserves, Context *context) noexcept nogil:
    cdef Reserve *reserve = reserves.first
    while reserve != NULL and reserve.context != context:
        reserve = reserve.next
    if reserve == NULL:
        reserve = <Reserve *>calloc(1, reserves.record_size)
        if reserve != NULL:
            reserve.context, reserve.next = context, reserves.first
            reserves.first = reserve
    return reserve


cdef Reserve *acquire_reserve(Reserves *reserves, Context *context, Fault *fault) noexcept nogil:
    pthread_mutex_lock(&reserves.lock)
    cdef Reserve *reserve = reserve_of(reserves, context)
    if reserve == NULL:
        failed(GC_OUT_OF_MEMORY, "calloc", fault)
    elif reserve.refusal.call != NULL:
        fault[0] = reserve.refusal
        reserve = NULL
    elif reserve.address == 0 and allocate(reserves, reserve, fault) < 0:
        reserve = NULL
    else:
        reserve.users += 1
    pthread_mutex_unlock(&reserves.lock)
    return reserve


cdef void release_reserve(Reserves *reserves, Reserve *reserve) noexcept nogil:
    pthread_mutex_lock(&reserves.lock)
    reserve.users -= 1
    pthread_mutex_unlock(&reserves.lock)


cdef void trim_reserves(Reserves *reserves) noexcept nogil:
    cdef gc_address address
    pthread_mutex_lock(&reserves.lock)
    cdef Reserve *reserve = reserves.first
    while reserve != NULL:
        if reserve.users == 0 and reserve.address != 0:
            address, reserve.address = reserve.address, 0
            # The free waits for the GPU. Records are only ever added, at the front.
            pthread_mutex_unlock(&reserves.lock)
            atomic_add(&reserves.held_bytes, -<int64_t>reserves.size)
            free_memory(reserve.context, address)
            pthread_mutex_lock(&reserves.lock)
        reserve = reserve.next
    pthread_mutex_unlock(&reserves.lock)


cdef void forget_reserves(Reserves *reserves) noexcept nogil:
    """The fork cannot wait for the lock, whose holder may be waiting for the GPU."""
    memset(&reserves.lock, 0, sizeof(reserves.lock))
    reserves.first, reserves.held_bytes = NULL, 0
