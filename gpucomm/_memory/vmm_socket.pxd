from gpucomm._driver.context cimport Context
from gpucomm._driver.table cimport Fault, gc_address
from gpucomm._memory.ipc_handle cimport IpcHandle


# Both are safe on any thread without the GIL, and give -1 on a fault.

# Call before a span's handle leaves the process. Only the first call does anything.
cdef int start_serving_pieces(Fault *fault) noexcept nogil
# Maps another process's span, for the current context's device. It waits for that process's thread,
# and fails with EINTR if a signal has come and that is slow to answer.
cdef int map_span(
    const IpcHandle *ipc_handle, Context *context, gc_address *base, Fault *fault) noexcept nogil
