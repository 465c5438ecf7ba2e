from libc.stdint cimport uint64_t

from gpucomm._driver.context cimport Context
from gpucomm._driver.table cimport Fault, gc_address
from gpucomm._driver.vmm cimport Shareable
from gpucomm._memory.ipc_handle cimport IpcHandle


# All are safe on any thread without the GIL, and wait for nothing. They give -1 on a fault.

# Names a span that has those bytes, after checking each piece under them. It may be a longer one
# that was exported earlier, whose other pieces may go at any time. One that `is_exact` has no
# others, and so can be mapped for as long as the bytes live.
cdef int export_span(
    Context *context, gc_address address, size_t size, bint is_exact, IpcHandle *ipc_handle,
    Fault *fault) noexcept nogil
# Whether any of its pieces has been unmapped or replaced. If so, it is forgotten.
cdef bint is_span_gone(uint64_t id) noexcept nogil
# Exports the piece that starts at that offset. It fails with ESTALE if there is no such piece, span
# or secret, without saying which.
cdef int export_piece_of(
    uint64_t id, const char *secret, uint64_t offset, uint64_t *size, Shareable *shareable,
    Fault *fault) noexcept nogil
