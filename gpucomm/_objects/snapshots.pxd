from gpucomm._driver.context cimport Context
from gpucomm._driver.table cimport gc_address, gc_stream
from gpucomm._kernels.layout cimport Layout
from gpucomm._memory.api cimport Scratch


# These need the GIL, and refuse a stream under capture. A stream may be in any context; the
# legacy and per-thread handles stand for those of `context`.

# Makes `later` wait for the work that is in `earlier` now.
cdef int order_after(Context *context, gc_stream later, gc_stream earlier) except -1
# Queues a copy of the `size` bytes at `address`, or of those that `layout` picks unless it is None.
# It keeps `owner`. With `may_reuse` it may take scratch that earlier work in the stream has.
cdef Scratch queue_copy(
    Context *context, gc_stream stream, gc_address address, size_t size, Layout layout,
    object owner, bint may_reuse=*)
