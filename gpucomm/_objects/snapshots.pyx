"""Copies of device arrays, queued in a stream, for sends that must not see later changes."""

from gpucomm._arrays.api cimport consumer_stream
from gpucomm._driver.context cimport context_from_handle, leave, order_streams
from gpucomm._driver.devices cimport (
    choose_context, choose_device, context_at, context_of, make_current, make_current_for,
)
from gpucomm._driver.pointer cimport MEMORY_HOST, Memory, query_memory
from gpucomm._driver.table cimport (
    GC_STREAM_LEGACY, GC_STREAM_PER_THREAD, Fault, check, cu, driver_error, failed, gc_context,
)
from gpucomm._kernels.pack cimport queue_pack
from gpucomm._memory.api cimport borrow
from gpucomm._progress.api cimport StreamOrder, place_in_stream


cdef Context *home_of(gc_stream stream, Context *context) except NULL:
    """The stream's context, unless the stream is under capture."""
    cdef Fault fault
    cdef gc_context handle = NULL
    leave(make_current_for(context, stream))
    if stream == GC_STREAM_LEGACY or stream == GC_STREAM_PER_THREAD:
        return context
    check(cu.stream_context(stream, &handle), "cuStreamGetCtx")
    if handle != context.handle:
        context = context_from_handle(handle, &fault)
    if context == NULL:
        raise driver_error(fault)
    return context


cdef int order_after(Context *context, gc_stream later, gc_stream earlier) except -1:
    cdef Fault fault
    if later == earlier:
        return 0
    cdef Context *waiting = home_of(later, context)
    cdef Context *awaited = home_of(earlier, context)
    if order_streams(waiting, later, awaited, earlier, &fault) < 0:
        raise driver_error(fault)
    return 0


cdef Scratch queue_copy(
    Context *context, gc_stream stream, gc_address address, size_t size, Layout layout,
    object owner, bint may_reuse=False,
):
    cdef Fault fault
    cdef bint is_foreign = home_of(stream, context) != context
    cdef StreamOrder order = place_in_stream(stream, context)
    cdef Scratch copy = borrow(context, size, order.stream if may_reuse else 0, order.place)
    cdef gc_stream worker = stream
    cdef bint broken
    copy.source = owner
    cdef int entered = make_current(context)
    try:
        if is_foreign:
            worker = consumer_stream(context)
            order_after(context, worker, stream)
        with nogil:
            if layout is None:
                broken = failed(
                    cu.copy_on_device(copy.address, address, size, worker), "cuMemcpyDtoDAsync",
                    &fault,
                )
            else:
                broken = queue_pack(
                    context, worker, &layout.data, address, copy.address, size, &fault
                ) < 0
        if broken:
            raise driver_error(fault)
        copy.mark_written(worker)
    finally:
        leave(entered)
    order_after(context, stream, worker)
    return copy


def pack(
    gc_address address, dims, size_t itemsize, size_t stream, owner: object
) -> Scratch:
    """The elements of an array that has some. `dims` are (length, byte stride), outermost first."""
    cdef Layout layout = Layout(dims, [(0, itemsize)])
    return queue_copy(
        context_at(address), <gc_stream>stream, address, layout.data.size,
        None if layout.data.is_contiguous else layout, owner,
    )


def make_wait(gc_address address, size_t later, size_t earlier) -> None:
    """Order two streams. The legacy and per-thread handles are those of the address's context."""
    cdef Fault fault
    cdef Memory memory
    cdef Context *context
    if query_memory(address, &memory, &fault) < 0:
        raise driver_error(fault)
    if memory.kind == MEMORY_HOST:  # CuPy can allocate system memory
        context = choose_context(choose_device(None))
    else:
        context = context_of(&memory)
    order_after(context, <gc_stream>later, <gc_stream>earlier)
