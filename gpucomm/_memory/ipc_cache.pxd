from libc.stdint cimport uint64_t

from gpucomm._driver.context cimport Context
from gpucomm._driver.table cimport Fault
from gpucomm._memory.ipc_handle cimport Exported
from gpucomm._memory.mappings cimport Mapping


# Everything here is safe on any thread without the GIL.

# Maps another process's allocation into `context`; a cache hit costs no driver call. NULL means
# that `fault` is set. Other mappings may be in the way, and closing them waits for the GPU. Unless
# it `may_close`, this leaves that to the janitor, and fails with ALREADY_MAPPED or OUT_OF_MEMORY.
cdef Mapping *acquire_mapping(
    const Exported *exported, Context *context, bint may_close, Fault *fault) noexcept nogil
# False if it is not mapped, and the janitor is too far behind the limit for one more.
cdef bint has_room_for(const Exported *exported, Context *context) noexcept nogil
# Call once no queued copy uses the mapping. Never waits for the GPU.
cdef void release_mapping(Mapping *mapping) noexcept nogil
# The same, but the last user closes it before returning, which may wait for the GPU.
cdef void release_and_close_mapping(Mapping *mapping) noexcept nogil

# These have the janitor close mappings.

cdef void forget_freed(uint64_t process, uint64_t buffer_id) noexcept nogil
# For an exporter that is short of memory: all of its that are not in steady use.
cdef void make_room_for(uint64_t process) noexcept nogil
# The idle ones of exporters that can no longer say either. `can_ask` must not block.
cdef void forget_unreachable(bint (*can_ask)(uint64_t process) noexcept nogil) noexcept nogil
