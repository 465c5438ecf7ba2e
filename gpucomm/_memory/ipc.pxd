from gpucomm._driver.context cimport Context
from gpucomm._driver.table cimport Fault
from gpucomm._memory.exports cimport Exported
from gpucomm._memory.mappings cimport Mapping


# Everything here is safe on any thread without the GIL.

# Maps another process's allocation into `context`; a cache hit costs no driver call. NULL means
# that `fault` is set.
cdef Mapping *acquire_mapping(
    const Exported *exported, Context *context, Fault *fault) noexcept nogil
# Call once no queued copy uses the mapping. Never waits for the GPU.
cdef void release_mapping(Mapping *mapping) noexcept nogil
# The same, but the last user closes it before returning, which may wait for the GPU.
cdef void release_and_close_mapping(Mapping *mapping) noexcept nogil
