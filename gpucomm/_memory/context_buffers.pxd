from libc.stdint cimport int64_t

from gpucomm._base.threads cimport pthread_mutex_t
from gpucomm._driver.context cimport Context
from gpucomm._driver.table cimport Fault, gc_address


# The first field of a record that lasts as long as the process.
cdef struct Reserve:
    gc_address address  # 0 before its first use, and after a trim
    Context *context
    Fault refusal  # set by `prepare` if trying again is of no use
    int users
    Reserve *next


# One kind of reserve. Its owner sets the first three fields, once.
cdef struct Reserves:
    size_t record_size
    size_t size
    # Readies new memory, under the lock and in its context. -1 if `fault` is set.
    int (*prepare)(Reserve *reserve, Fault *fault) noexcept nogil
    pthread_mutex_t lock
    Reserve *first
    int64_t held_bytes, growths  # atomic


# Safe on any thread without the GIL.

# The first use in a context allocates, and so may wait for the GPU. NULL if `fault` is set.
cdef Reserve *acquire_reserve(Reserves *reserves, Context *context, Fault *fault) noexcept nogil
cdef void release_reserve(Reserves *reserves, Reserve *reserve) noexcept nogil
# Frees the memory of those that have no user.
cdef void trim_reserves(Reserves *reserves) noexcept nogil
# For the child of a fork.
cdef void forget_reserves(Reserves *reserves) noexcept nogil
