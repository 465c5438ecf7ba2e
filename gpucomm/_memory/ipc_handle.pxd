from libc.stdint cimport uint64_t

from gpucomm._driver.context cimport Context
from gpucomm._driver.pointer cimport Memory
from gpucomm._driver.table cimport Fault, gc_address, gc_ipc_memory


# All that another process needs to map one allocation. Plain bytes, so it can travel.
cdef struct IpcHandle:
    gc_ipc_memory handle
    uint64_t process  # the exporter's `process_identity`
    uint64_t buffer_id
    gc_address base  # in the exporter
    uint64_t size


# Both are safe on any thread without the GIL.

# Random, and different in a forked child: pids repeat across containers.
cdef uint64_t process_identity() noexcept nogil
# For MEMORY_DEVICE only. Repeating it for one allocation costs no driver call. -1 on a fault.
cdef int export_memory(const Memory *memory, IpcHandle *ipc_handle, Fault *fault) noexcept nogil


# Asks a process to close its mapping of that allocation, or with 0 all that it can spare. It fails
# if the process cannot be reached.
ctypedef int (*Notifier)(uint64_t process, uint64_t buffer_id) noexcept nogil


# Call after each use by which that process may have mapped the allocation. Safe on any thread.
cdef void add_importer(
    uint64_t process, const IpcHandle *ipc_handle, Context *context) noexcept nogil
# For one thread alone, about once a second. It calls the driver, so not with the progress lock.
cdef void check_exports(Notifier notify) noexcept nogil
