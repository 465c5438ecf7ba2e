from libc.stdint cimport uint64_t

from gpucomm._driver.context cimport Context
from gpucomm._driver.table cimport Fault
from gpucomm._driver.worker cimport Job
from gpucomm._memory.api cimport ContextBuffer, IpcHandle
from gpucomm._routes.route cimport Refusal, Transfer


cdef enum Verdict:
    UNCHECKED
    CHECKING
    SOUND
    CORRUPT


# The receiver's part in one check. Zeroed, it has not begun.
cdef struct PeerCheck:
    Job job
    bint was_requested
    bint has_pattern
    IpcHandle pattern
    uint64_t gpu
    ContextBuffer *own  # this end's pattern, which the job releases
    bint is_of_kernels  # their loads and stores, and not the driver's copies
    bint is_sound  # the job's result


# The sender's. Zeroed, it holds nothing.
cdef struct ShownPattern:
    ContextBuffer *buffer
    IpcHandle ipc_handle


# Outside a pass, ahead of the first check.
cdef void allocate_pattern(Context *context) noexcept nogil

# The rest needs the progress lock. An int is as from a route's functions.

# FINISHED once copies from the key's GPU are known to be sound. It must be called again for as long
# as `job` is not idle. The caller stores the sender's answer in `pattern`.
cdef int check_peer(Transfer *transfer, PeerCheck *check, Refusal *refusal) noexcept nogil
# Answers a CHECK_REQUEST. A route that cannot be checked counts as refused.
cdef int show_pattern(Transfer *transfer, ShownPattern *shown, Refusal *refusal) noexcept nogil
cdef void release_pattern(Transfer *transfer, ShownPattern *shown) noexcept nogil

# The same for a direct collective, whose ranks exchange patterns unasked.

# 1 once `shown` is filled in; after 0 it must be asked again. Release its buffer afterwards.
cdef int export_pattern(Context *context, ShownPattern *shown, Fault *fault) noexcept nogil
# CHECKING until there is a verdict on what the context's kernels read and write there. UNCHECKED
# means that `fault` is set.
cdef Verdict check_kernels(
    Context *context, PeerCheck *check, uint64_t gpu, const IpcHandle *pattern, Fault *fault
) noexcept nogil


cdef inline bint awaits_pattern(const PeerCheck *check) noexcept nogil:
    return check.was_requested and not check.has_pattern
