from libc.stdint cimport int64_t, uint64_t

from gpucomm._driver.context cimport Context
from gpucomm._memory.ipc_handle cimport Exported
from gpucomm._progress.wire cimport NoteKind

# False if the process cannot be reached.
ctypedef bint (*Notifier)(uint64_t process, NoteKind kind, int64_t number) noexcept nogil


# Call after each use by which that process may have mapped the allocation. Safe on any thread.
cdef void add_importer(uint64_t process, const Exported *exported, Context *context) noexcept nogil
# For one thread alone, about once a second. It calls the driver, so not with the engine's lock.
cdef void check_exports(Notifier notify) noexcept nogil
