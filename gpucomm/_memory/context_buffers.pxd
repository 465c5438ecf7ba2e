from libc.stdint cimport int64_t

from gpucomm._base.threads cimport pthread_mutex_t
from gpucomm._driver.context cimport Context, ContextSlot
from gpucomm._driver.table cimport Fault, gc_address
from gpucomm._driver.worker cimport Job


# The first field of a record in one of a context's slots, which lasts as long as the process.
cdef struct ContextBuffer:
    Job job  # that allocates it for a progress pass
    void *kind  # its ContextBuffers
    gc_address address  # valid for a user
    Context *context
    Fault refusal  # set by `prepare` if trying again is of no use
    # Under its kind's lock.
    bint is_ready
    bint is_allocating
    int users


# One kind of buffer. Its owner sets the first four fields, once.
cdef struct ContextBuffers:
    ContextSlot slot
    size_t record_size
    size_t size
    # Readies new memory, in its context.
    int (*prepare)(ContextBuffer *buffer, Fault *fault) noexcept nogil
    pthread_mutex_t lock  # never held across a driver call
    int64_t held_bytes, growths  # atomic


# Safe on any thread without the GIL.

# 1, with `found` set. The first use in a context allocates, and so may wait for the device; a
# progress pass then gets 0, and must ask again.
cdef int acquire_context_buffer(
    ContextBuffers *kind, Context *context, ContextBuffer **found, Fault *fault) noexcept nogil
cdef void release_context_buffer(ContextBuffer *buffer) noexcept nogil
# Frees the memory of those that have no user.
cdef void trim_context_buffers(ContextBuffers *kind) noexcept nogil
# For the child of a fork, which cannot wait for the lock.
cdef void forget_context_buffers(ContextBuffers *kind) noexcept nogil
