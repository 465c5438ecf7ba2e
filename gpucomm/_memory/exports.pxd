from libc.stdint cimport uint64_t

from gpucomm._driver.context cimport Context
from gpucomm._driver.pointer cimport Memory
from gpucomm._driver.table cimport Fault, gc_address
from gpucomm._memory.ipc_handle cimport IpcHandle


# Asks a process to close its mapping of that allocation, or with 0 all that it can spare. It fails
# if the process cannot be reached.
ctypedef int (*Notifier)(uint64_t process, uint64_t buffer_id) noexcept nogil


# All are safe on any thread without the GIL.

# A handle that reaches those bytes, of any kind of memory. Call it for every use, since VMM memory
# may be replaced. 1 once it is filled in, or -1; only a progress pass gets 0, and asks again.
# vmm_spans.pxd explains `is_exact`.
cdef int export_range(
    const Memory *memory, gc_address address, size_t size, bint is_exact, IpcHandle *ipc_handle,
    Fault *fault) noexcept nogil
# After that has failed: why no export of such memory can work. If NULL, the fault has the cause.
cdef const char *why_not_exportable(const Memory *memory, gc_address address) noexcept nogil

# Call after each use by which that process may have mapped the allocation.
cdef void add_importer(
    uint64_t process, const IpcHandle *ipc_handle, Context *context) noexcept nogil
# For one thread alone, about once a second. It calls the driver, so not with the progress lock.
cdef void check_exports(Notifier notify) noexcept nogil
