from libc.stdint cimport int64_t

from gpucomm._driver.context cimport Context
from gpucomm._driver.table cimport Fault, gc_address, gc_stream
from gpucomm._kernels.layout cimport LayoutData


# All are safe on any thread without the GIL, and make the context current themselves. The first
# use of a context, and of an irregular layout in it, may wait for the whole device.

# Queues the copy of the layout's first `nbytes` (at most its size) between `base` and `packed`.
# Both are device memory, and they and the stream belong to the context. The stream must not be
# under capture. The layout may go once the call returns.
# Returns -1, with nothing left running, on a fault.
cdef int queue_pack(
    Context *context, gc_stream stream, const LayoutData *layout, gc_address base,
    gc_address packed, int64_t nbytes, Fault *fault) noexcept nogil
cdef int queue_unpack(
    Context *context, gc_stream stream, const LayoutData *layout, gc_address base,
    gc_address packed, int64_t nbytes, Fault *fault) noexcept nogil
# The same for the layout's bytes from `first_byte` on, which lie at the start of `packed`. Any
# boundaries work; multiples of 16 are fastest.
cdef int queue_pack_range(
    Context *context, gc_stream stream, const LayoutData *layout, gc_address base,
    gc_address packed, int64_t first_byte, int64_t nbytes, Fault *fault) noexcept nogil
cdef int queue_unpack_range(
    Context *context, gc_stream stream, const LayoutData *layout, gc_address base,
    gc_address packed, int64_t first_byte, int64_t nbytes, Fault *fault) noexcept nogil
# Either, for all of a layout within one allocation, with the context current. A contiguous one is a
# plain copy, and so needs no kernels loaded.
cdef int queue_whole_array(
    Context *context, gc_stream stream, const LayoutData *layout, gc_address base,
    gc_address packed, bint unpack, Fault *fault) noexcept nogil

# Does that first use's work now, since a progress pass must not.
cdef int prepare_layout(Context *context, const LayoutData *layout, Fault *fault) noexcept nogil
# True where there are no kernels: the calls above may then wait for the work that is already
# in their stream, so give them an idle one.
cdef bint queueing_may_block(Context *context) noexcept nogil
