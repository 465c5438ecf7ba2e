"""An operation's dealings with the GPU: coming after the user's stream, and copying.

The engine waits for a user's stream on the host and only then copies, on a lane of its own. So a
busy stream never holds up the transfers of another.
"""

from gpucomm._driver.context cimport (
    LANE_DOWNLOAD, LANE_UPLOAD, context_from_handle, context_of_memory, enter, lane_stream, leave,
    order_streams, record_event, recycle_event,
)
from gpucomm._driver.table cimport (
    GC_CAPTURE_IMPLICIT, GC_NOT_READY, GC_STREAM_LEGACY, GC_STREAM_PER_THREAD, GC_SUCCESS, cu,
    failed, gc_address, gc_context, gc_result,
)
from gpucomm._progress.operation cimport UNSUPPORTED_FAILURE, fail, fail_driver
from gpucomm._progress.trace cimport FOR_STREAM


cdef Context *context_of_stream(Context *context, gc_stream stream, Fault *fault) noexcept nogil:
    """An event can be recorded only in its own context's streams."""
    cdef gc_context handle = NULL
    if stream == GC_STREAM_LEGACY or stream == GC_STREAM_PER_THREAD:
        return context
    if failed(cu.stream_context(stream, &handle), "cuStreamGetCtx", fault):
        return NULL
    return context if handle == context.handle else context_from_handle(handle, fault)


cdef int refuse_capture(Operation *operation, gc_stream stream) noexcept nogil:
    cdef Fault fault
    cdef int capturing = 0
    cdef gc_result code = cu.stream_is_capturing(stream, &capturing)
    if capturing or code == GC_CAPTURE_IMPLICIT:
        return fail(
            operation, UNSUPPORTED_FAILURE,
            "the stream is under CUDA graph capture, and a message cannot be part of a graph",
        )
    return fail_driver(operation, &fault) if failed(code, "cuStreamIsCapturing", &fault) else 0


cdef int find_work(Operation *operation, gc_stream stream, Context **home) noexcept nogil:
    """1 if the stream is busy, and then `home` is its context. Needs the operation's context."""
    cdef Fault fault
    if refuse_capture(operation, stream) < 0:
        return -1
    cdef gc_result code = cu.stream_query(stream)
    if code != GC_NOT_READY:
        return fail_driver(operation, &fault) if failed(code, "cuStreamQuery", &fault) else 0
    home[0] = context_of_stream(operation.context, stream, &fault)
    return fail_driver(operation, &fault) if home[0] == NULL else 1


cdef int mark_stream(Operation *operation, gc_stream stream, Marker *marker) noexcept nogil:
    cdef Fault fault
    if stream == NULL:
        return 0
    cdef int entered = enter(operation.context, &fault)
    if entered < 0:
        return fail_driver(operation, &fault)
    cdef int is_busy = find_work(operation, stream, &marker.context)
    leave(entered)
    if is_busy <= 0:
        return is_busy
    entered = enter(marker.context, &fault)
    if entered >= 0:
        marker.event = record_event(marker.context, stream, &fault)
    leave(entered)
    return fail_driver(operation, &fault) if marker.event == NULL else 0


cdef int chain(Operation *operation, gc_stream earlier, gc_stream later) noexcept nogil:
    cdef Fault fault
    cdef Context *home = NULL
    if refuse_capture(operation, later) < 0:
        return -1
    cdef int is_busy = find_work(operation, earlier, &home)
    if is_busy <= 0:
        return is_busy
    if order_streams(operation.context, later, home, earlier, &fault) < 0:
        return fail_driver(operation, &fault)
    return 0


cdef int bind_to_stream(
    Operation *operation, Buffer *buffer, gc_stream view_stream,
) noexcept nogil:
    cdef Fault fault
    cdef gc_stream own_stream = buffer.stream
    operation.context = context_of_memory(&buffer.memory, &fault)
    if operation.context == NULL:
        return fail_driver(operation, &fault)
    if view_stream == NULL or view_stream == own_stream:
        return 0
    buffer.stream = view_stream
    if own_stream == NULL:
        return 0
    cdef int entered = enter(operation.context, &fault)
    if entered < 0:
        return fail_driver(operation, &fault)
    cdef int result = chain(operation, own_stream, view_stream)
    leave(entered)
    return result


cdef int copy_and_mark(
    Context *context, Lane lane, gc_stream stream, void *target, const void *source, size_t size,
    Marker *marker, Fault *fault,
) noexcept nogil:
    cdef gc_address target_address = <gc_address><size_t>target
    cdef gc_address source_address = <gc_address><size_t>source
    cdef gc_result code
    if lane == LANE_DOWNLOAD:
        code = cu.copy_to_host(target, source_address, size, stream)
        failed(code, "cuMemcpyDtoHAsync", fault)
    elif lane == LANE_UPLOAD:
        code = cu.copy_to_device(target_address, source, size, stream)
        failed(code, "cuMemcpyHtoDAsync", fault)
    else:
        code = cu.copy_on_device(target_address, source_address, size, stream)
        failed(code, "cuMemcpyDtoDAsync", fault)
    return mark_work(context, stream, marker, fault) if code == GC_SUCCESS else -1


cdef int mark_work(Context *context, gc_stream stream, Marker *marker, Fault *fault) noexcept nogil:
    marker.context = context
    marker.event = record_event(context, stream, fault)
    if marker.event != NULL:
        return 0
    # The work is running with nothing to mark its end, so its memory is safe only after this.
    return -1 if failed(cu.stream_synchronize(stream), "cuStreamSynchronize", fault) else 0


cdef int start_copy(
    Context *context, Lane lane, gc_stream stream, void *target, const void *source, size_t size,
    Marker *marker, Fault *fault,
) noexcept nogil:
    cdef int result = -1
    cdef int entered = enter(context, fault)
    if entered < 0:
        return -1
    if stream == NULL:
        stream = lane_stream(context, lane, fault)
    if stream != NULL:
        result = copy_and_mark(context, lane, stream, target, source, size, marker, fault)
    leave(entered)
    return result


cdef int stream_takes_work(Operation *operation, gc_stream stream) noexcept nogil:
    cdef Fault fault
    cdef int entered = enter(operation.context, &fault)
    if entered < 0:
        return fail_driver(operation, &fault)
    cdef int result = refuse_capture(operation, stream)
    if result == 0:
        result = context_of_stream(operation.context, stream, &fault) == operation.context
    leave(entered)
    return result


cdef int download_in_stream(
    Operation *operation, gc_stream stream, void *target, const void *source, size_t size,
    Marker *marker,
) noexcept nogil:
    cdef Fault fault
    cdef Context *context = operation.context
    cdef int entered = enter(context, &fault)
    if entered < 0:
        return fail_driver(operation, &fault)
    cdef int result = refuse_capture(operation, stream)
    if result == 0 and context_of_stream(context, stream, &fault) == context:
        result = 1
        if copy_and_mark(context, LANE_DOWNLOAD, stream, target, source, size, marker, &fault) < 0:
            result = fail_driver(operation, &fault)
    leave(entered)
    return result


cdef bint wait_blocking(Marker *marker) noexcept nogil:
    """Unless the context is lost, the copy behind a failed query may still be using its memory."""
    cdef Fault fault
    cdef int entered = enter(marker.context, &fault)
    cdef bint passed = cu.event_synchronize(marker.event) == GC_SUCCESS
    leave(entered)
    return passed


cdef bint has_passed(Operation *operation, Marker *marker) noexcept nogil:
    cdef Fault fault
    if marker.event == NULL:
        return True
    cdef gc_result code = cu.event_query(marker.event)
    if code == GC_NOT_READY:
        operation.activity.obstacles |= FOR_STREAM
        return False
    if failed(code, "cuEventQuery", &fault) and not wait_blocking(marker):
        fail_driver(operation, &fault)
    drop_marker(marker)
    return True


cdef void drop_marker(Marker *marker) noexcept nogil:
    if marker.event != NULL:
        recycle_event(marker.context, marker.event)
        marker.event = NULL
