"""Device memory set aside for one purpose: an allocation per context, made at its first use."""

from libc.stdlib cimport calloc
from libc.string cimport memset

from gpucomm._base.threads cimport (
    assert_that, atomic_add, pthread_mutex_lock, pthread_mutex_unlock, usleep,
)
from gpucomm._driver.context cimport enter, free_memory, leave, next_context
from gpucomm._driver.table cimport GC_OUT_OF_MEMORY, cu, failed
from gpucomm._driver.worker cimport (
    assert_may_block, is_idle, is_inside_pass, is_running, poll_job, start_job,
)


cdef int allocate(Job *job, Fault *fault) noexcept nogil:
    """For one that `is_allocating`, which no other thread then touches."""
    cdef ContextBuffer *buffer = <ContextBuffer *>job
    cdef ContextBuffers *kind = <ContextBuffers *>buffer.kind
    cdef int result = -1, entered = enter(buffer.context, fault)
    assert_may_block("cuMemAlloc")
    if (
        entered >= 0
        and not failed(cu.device_alloc(&buffer.address, kind.size), "cuMemAlloc", fault)
    ):
        result = kind.prepare(buffer, fault)
        if result < 0:
            free_memory(buffer.context, buffer.address)
        else:
            atomic_add(&kind.held_bytes, kind.size)
            atomic_add(&kind.growths, 1)
    leave(entered)
    pthread_mutex_lock(&kind.lock)
    buffer.is_ready, buffer.is_allocating = result == 0, False
    pthread_mutex_unlock(&kind.lock)
    return result


cdef ContextBuffer *record_of(ContextBuffers *kind, Context *context) noexcept nogil:
    cdef ContextBuffer *buffer = <ContextBuffer *>context.slots[<int>kind.slot]
    if buffer == NULL and (buffer := <ContextBuffer *>calloc(1, kind.record_size)) != NULL:
        buffer.kind, buffer.context = kind, context
        context.slots[<int>kind.slot] = buffer
    return buffer


cdef int look(ContextBuffer *buffer, bint *must_allocate, Fault *fault) noexcept nogil:
    """Under the lock."""
    if buffer.is_allocating or is_running(&buffer.job):
        return 0
    if not is_idle(&buffer.job) and poll_job(&buffer.job, fault) < 0:
        return -1
    if buffer.refusal.call != NULL:
        fault[0] = buffer.refusal
        return -1
    must_allocate[0] = buffer.is_allocating = not buffer.is_ready
    buffer.users += buffer.is_ready
    return buffer.is_ready


cdef int acquire_context_buffer(
    ContextBuffers *kind, Context *context, ContextBuffer **found, Fault *fault,
) noexcept nogil:
    cdef ContextBuffer *buffer
    cdef bint must_allocate
    cdef int result = 0
    while result == 0:
        must_allocate = False
        pthread_mutex_lock(&kind.lock)
        buffer = record_of(kind, context)
        if buffer == NULL:
            result = -failed(GC_OUT_OF_MEMORY, "calloc", fault)
        else:
            result = look(buffer, &must_allocate, fault)
        pthread_mutex_unlock(&kind.lock)
        if result == 1:
            found[0] = buffer
        elif result == 0 and is_inside_pass():
            if must_allocate:
                start_job(&buffer.job, allocate)
            break
        elif must_allocate:
            result = allocate(&buffer.job, fault)
        elif result == 0:
            usleep(100)
    return result


cdef void release_context_buffer(ContextBuffer *buffer) noexcept nogil:
    cdef ContextBuffers *kind = <ContextBuffers *>buffer.kind
    pthread_mutex_lock(&kind.lock)
    assert_that(buffer.users > 0, "a context's buffer is released by a user")
    buffer.users -= 1
    pthread_mutex_unlock(&kind.lock)


cdef void trim_context_buffers(ContextBuffers *kind) noexcept nogil:
    cdef Context *context = next_context(NULL)
    cdef ContextBuffer *buffer
    cdef gc_address address
    while context != NULL:
        address = 0
        pthread_mutex_lock(&kind.lock)
        buffer = <ContextBuffer *>context.slots[<int>kind.slot]
        if buffer != NULL and buffer.is_ready and buffer.users == 0:
            address, buffer.is_ready = buffer.address, False
        pthread_mutex_unlock(&kind.lock)
        if address:
            atomic_add(&kind.held_bytes, -<int64_t>kind.size)
            free_memory(context, address)
        context = next_context(context)


cdef void forget_context_buffers(ContextBuffers *kind) noexcept nogil:
    memset(&kind.lock, 0, sizeof(kind.lock))
    kind.held_bytes = 0
