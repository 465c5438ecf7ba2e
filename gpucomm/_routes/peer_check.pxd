from libc.stdint cimport uint64_t

from gpucomm._driver.context cimport Context
from gpucomm._driver.table cimport Fault
from gpucomm._memory.context_buffers cimport Reserve
from gpucomm._memory.ipc_handle cimport Exported

# A known pattern in a context's memory, followed by room for a copy of another's.
ctypedef Reserve Sample


cdef enum Verdict:
    UNCHECKED
    SOUND
    CORRUPT


# Safe on any thread without the GIL. NULL, -1 or UNCHECKED from a check means that `fault` is set.

# The first use in a context allocates, and so may wait for the GPU.
cdef Sample *acquire_sample(Context *context, Fault *fault) noexcept nogil
cdef void release_sample(Sample *sample) noexcept nogil
# For `check_copies`. Within one process it needs no CUDA IPC.
cdef int describe_sample(
    const Sample *sample, bint is_for_peer, Exported *described, Fault *fault) noexcept nogil

# These two need one lock to be held throughout, the same for every caller.

# What is known of copies from that GPU of that process into the context. Costs no driver call.
cdef Verdict verdict_on(uint64_t process, uint64_t gpu, Context *context) noexcept nogil
# Copies a sample on that GPU as a message would be copied, waits, and remembers the outcome.
cdef Verdict check_copies(
    const Exported *sample, uint64_t gpu, Context *context, Fault *fault) noexcept nogil
