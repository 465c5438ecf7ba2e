from libc.stdint cimport int64_t

from gpucomm._base.threads cimport atomic_load, atomic_publish
from gpucomm._progress.communicator cimport RECENT_CALLS, CallSize, Channel


# Under the engine's lock, for a peer's word that it has waited in that collective's agreement.
cdef void abort_if_it_was_small(Channel *channel, int rank, CallSize call) noexcept nogil


cdef inline void record(CallSize *call, int64_t number, int64_t size) noexcept nogil:
    atomic_publish(&call.number, 0)
    atomic_publish(&call.size, size)
    atomic_publish(&call.number, number)


cdef inline CallSize read_record(const CallSize *call) noexcept nogil:
    """With the number 0 if it is being written."""
    cdef int64_t number = atomic_load(&call.number), size = atomic_load(&call.size)
    return CallSize(number if atomic_load(&call.number) == number else 0, size)


cdef inline void record_agreeing(Channel *channel, int64_t number, int64_t size) noexcept nogil:
    record(&channel.agreeing, number, size)


cdef inline void record_small_call(Channel *channel, int64_t number, int64_t size) noexcept nogil:
    record(&channel.small_calls[number % RECENT_CALLS], number, size)
