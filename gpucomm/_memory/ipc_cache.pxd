from libc.stdint cimport uint64_t

from gpucomm._driver.context cimport Context
from gpucomm._driver.table cimport Fault, gc_address
from gpucomm._driver.worker cimport Job
from gpucomm._memory.ipc_handle cimport IpcHandle


# A progress pass's request for a mapping. Zeroed, it holds nothing.
cdef struct MappingRequest:
    Job job
    Mapping *mapping


# Everything here is safe on any thread without the GIL.

# Maps another process's allocation or span into `context`; a cache hit costs no driver call. NULL
# means that `fault` is set. Other mappings may be in the way, and closing them waits for the GPU.
# Unless it `may_close`, this leaves that to the eviction thread, and fails with ALREADY_MAPPED or
# OUT_OF_MEMORY.
cdef Mapping *acquire_mapping(
    const IpcHandle *ipc_handle, Context *context, bint may_close, Fault *fault) noexcept nogil
# The same for a progress pass, which leaves the open to a worker and closes nothing. 1 once the
# request has its mapping; after 0 it must be asked again.
cdef int request_mapping(
    MappingRequest *request, const IpcHandle *ipc_handle, Context *context, Fault *fault
) noexcept nogil
cdef void release_requested_mapping(MappingRequest *request) noexcept nogil
# False if it is not mapped, and the eviction thread is too far behind the limit for one more.
cdef bint has_room_for(const IpcHandle *ipc_handle, Context *context) noexcept nogil
# Call once no queued copy uses the mapping. Never waits for the GPU.
cdef void release_mapping(Mapping *mapping) noexcept nogil
# The same, but the last user closes it before returning, which may wait for the GPU.
cdef void release_and_close_mapping(Mapping *mapping) noexcept nogil

# These have the eviction thread close mappings.

cdef void forget_freed(uint64_t process, uint64_t buffer_id) noexcept nogil
# For an exporter that is short of memory: all of its that are not in steady use.
cdef void make_room_for(uint64_t process) noexcept nogil
# The idle ones of exporters that can no longer say either. `can_ask` must not block.
cdef void forget_unreachable(bint (*can_ask)(uint64_t process) noexcept nogil) noexcept nogil


# Other modules use `Mapping.base` alone.


cdef struct Exporter


cdef struct Mapping:
    gc_address base  # in this process
    IpcHandle source
    Context *context
    Exporter *exporter
    uint64_t importer  # differs from `process_identity` in a forked child
    bint changing  # a thread is opening or closing it
    bint opens_without_closes  # so that a message may wait for it
    int users
    double idle_since
    # Zero until it is asked for. Any new user shows that it is still of use, and clears both.
    double unwanted_since
    double urgent_since  # its exporter is short of memory
    double last_round  # the latest of the eviction thread's rounds that has considered it
    Mapping *next_in_bucket
    Mapping *older  # these two link the idle mappings
    Mapping *newer


cdef struct Exporter:
    uint64_t process
    int mapping_count
    Mapping *latest  # the idle mapping that the limit does not count
    Exporter *next
