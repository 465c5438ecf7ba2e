from libc.stdint cimport uint64_t

from gpucomm._driver.worker cimport Job
from gpucomm._memory.api cimport ContextBuffer, IpcHandle
from gpucomm._routes.route cimport Refusal, Transfer


# The receiver's part in one check. Zeroed, it has not begun.
cdef struct PeerCheck:
    Job job
    bint was_requested
    bint has_pattern
    IpcHandle pattern
    uint64_t gpu
    ContextBuffer *own  # this end's pattern, which the job releases
    bint is_sound  # the job's result


# The sender's. Zeroed, it holds nothing.
cdef struct ShownPattern:
    ContextBuffer *buffer
    IpcHandle ipc_handle


# All need the progress lock. An int is as from a route's functions.

# FINISHED once copies from the key's GPU are known to be sound. It must be called again for as long
# as `job` is not idle. The caller stores the sender's answer in `pattern`.
cdef int check_peer(Transfer *transfer, PeerCheck *check, Refusal *refusal) noexcept nogil
# Answers a CHECK_REQUEST. A route that cannot be checked counts as refused.
cdef int show_pattern(Transfer *transfer, ShownPattern *shown, Refusal *refusal) noexcept nogil
cdef void release_pattern(Transfer *transfer, ShownPattern *shown) noexcept nogil


cdef inline bint awaits_pattern(const PeerCheck *check) noexcept nogil:
    return check.was_requested and not check.has_pattern
