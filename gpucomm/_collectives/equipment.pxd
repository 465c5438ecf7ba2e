from gpucomm._collectives.collective cimport Collective
from gpucomm._collectives.planning cimport Call
from gpucomm._driver.pointer cimport MEMORY_PINNED, is_on_device
from gpucomm._driver.table cimport gc_stream
from gpucomm._message.blocks cimport Side


# Whether the call has any dealings with a GPU, or copies to make for MPI's own collective.
cdef bint needs_equipment(Call call) noexcept
# Marks the streams and takes the memory, on the caller's thread. A driver's failure goes into
# the operation, which must still run, since the other ranks will.
cdef int equip(Collective *collective, Call call) except -1


cdef inline bint involves_gpu(const Side *side, gc_stream view_stream) noexcept nogil:
    """Pinned memory counts on an `on_stream` view, where a queued copy may be using it."""
    if side == NULL:
        return False
    return is_on_device(&side.memory) or side.memory.kind == MEMORY_PINNED and view_stream != NULL
