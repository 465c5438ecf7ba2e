from libc.stdint cimport int64_t, uint64_t

from gpucomm._driver.pointer cimport Memory
from gpucomm._driver.table cimport Fault, gc_address, gc_ipc_memory


cdef enum:
    # Set in the id of a span. The driver's ids count up from zero, and never reach it.
    SPAN_BIT = 62
    SECRET_SIZE = 16


# A span is a run of whole pieces of VMM memory. Its exporter gives them to whoever has the secret.
cdef struct SpanKey:
    char secret[<int>SECRET_SIZE]
    int64_t piece_count


cdef union IpcKey:
    gc_ipc_memory cuda_ipc
    SpanKey span


# All that another process needs to map one allocation, or one span. Plain bytes, so it can travel.
# Its layout is part of version 1 of sharing's format.
cdef struct IpcHandle:
    IpcKey key
    uint64_t process  # the exporter's `process_identity`
    uint64_t buffer_id  # never reused by that process
    gc_address base  # in the exporter
    uint64_t size


# Both are safe on any thread without the GIL.

# Random, and different in a forked child: pids repeat across containers.
cdef uint64_t process_identity() noexcept nogil
# For MEMORY_DEVICE only. Repeating it for one allocation costs no driver call. -1 on a fault.
cdef int export_memory(const Memory *memory, IpcHandle *ipc_handle, Fault *fault) noexcept nogil


cdef inline bint is_span(uint64_t buffer_id) noexcept nogil:
    return buffer_id >> SPAN_BIT != 0
