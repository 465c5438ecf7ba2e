from libc.stdint cimport uint64_t

from gpucomm._driver.pointer cimport Memory
from gpucomm._driver.table cimport Fault, gc_address, gc_ipc_memory


# All that another process needs to map one allocation. Plain bytes, so it can travel.
cdef struct Exported:
    gc_ipc_memory handle
    uint64_t process  # the exporter's `process_identity`
    uint64_t buffer_id
    gc_address base  # in the exporter
    uint64_t size


# Both are safe on any thread without the GIL.

# Random, and different in a forked child: pids repeat across containers.
cdef uint64_t process_identity() noexcept nogil
# For MEMORY_DEVICE only. Repeating it for one allocation costs no driver call. -1 on a fault.
cdef int export_memory(const Memory *memory, Exported *exported, Fault *fault) noexcept nogil
