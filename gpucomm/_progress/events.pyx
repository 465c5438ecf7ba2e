"""An operation's dealings with the GPU: coming after the user's stream, and copying.

The engine waits for a user's stream on the host and only then copies, on a stream of its own. So a
busy stream never holds up the transfers of another.
"""

from gpucomm._base.threads cimport atomic_add
from gpucomm._driver.context cimport (
    DOWNLOAD_STREAM, UPLOAD_STREAM, context_of_memory, context_of_stream, enter, internal_stream,
    leave, order_streams, record_event, recycle_event,
)
from gpucomm._driver.table cimport (
    GC_CAPTURE_IMPLICIT, GC_NOT_READY, GC_STREAM_LEGACY, GC_STREAM_PER_THREAD, GC_SUCCESS, cu,
    failed, gc_address, gc_result,
)
from gpucomm._progress.operation cimport UNSUPPORTED_FAILURE, fail, fail_with
from gpucomm._progress.trace cimport FOR_STREAM


cdef extern from "<sys/syscall.h>":
    enum: SYS_gettid

cdef extern from "<unistd.h>" nogil:
    long syscall(long number, ...)

cdef int64_t places = 0  # atomic


cdef int refuse_capture(Operation *operation, gc_stream stream) noexcept nogil:
    cdef Fault fault
    cdef int capturing = 0
    cdef gc_result code = cu.stream_is_capturing(stream, &capturing)
    if capturing or code == GC_CAPTURE_IMPLICIT:
        return fail(
            operation, UNSUPPORTED_FAILURE,
            "the stream is under CUDA graph capture, and a message cannot be part of a graph",
        )
    return fail_with(operation, &fault) if failed(code, "cuStreamIsCapturing", &fault) else 0


cdef int find_work(Operation *operation, gc_stream stream, Context **home) noexcept nogil:
    """1 if the stream is busy, and then `home` is its context. Needs the operation's context."""
    cdef Fault fault
    if refuse_capture(operation, stream) < 0:
        return -1
    cdef gc_result code = cu.stream_query(stream)
    if code != GC_NOT_READY:
        return fail_with(operation, &fault) if failed(code, "cuStreamQuery", &fault) else 0
    home[0] = context_of_stream(operation.context, stream, &fault)
    return fail_with(operation, &fault) if home[0] == NULL else 1


cdef bint has_no_work(const Buffer *buffer) noexcept nogil:
    cdef Fault fault
    cdef int capturing = 0
    if buffer.stream == NULL:
        return True
    cdef Context *context = context_of_memory(&buffer.memory, &fault)
    cdef int entered = -1 if context == NULL else enter(context, &fault)
    cdef bint is_idle = (
        entered >= 0 and cu.stream_is_capturing(buffer.stream, &capturing) == GC_SUCCESS
        and not capturing and cu.stream_query(buffer.stream) == GC_SUCCESS
    )
    leave(entered)
    return is_idle


cdef int record_ready_event(Operation *operation, gc_stream stream, Event *event) noexcept nogil:
    cdef Fault fault
    if stream == NULL:
        return 0
    cdef int entered = enter(operation.context, &fault)
    if entered < 0:
        return fail_with(operation, &fault)
    cdef int is_busy = find_work(operation, stream, &event.context)
    leave(entered)
    if is_busy <= 0:
        return is_busy
    entered = enter(event.context, &fault)
    if entered >= 0:
        event.handle = record_event(event.context, stream, &fault)
    leave(entered)
    return fail_with(operation, &fault) if event.handle == NULL else 0


cdef int chain(Operation *operation, gc_stream earlier, gc_stream later) noexcept nogil:
    cdef Fault fault
    cdef Context *home = NULL
    if refuse_capture(operation, later) < 0:
        return -1
    cdef int is_busy = find_work(operation, earlier, &home)
    if is_busy <= 0:
        return is_busy
    if order_streams(operation.context, later, home, earlier, &fault) < 0:
        return fail_with(operation, &fault)
    return 0


cdef int bind_to_stream(
    Operation *operation, Buffer *buffer, gc_stream view_stream,
) noexcept nogil:
    cdef Fault fault
    cdef gc_stream own_stream = buffer.stream
    operation.context = context_of_memory(&buffer.memory, &fault)
    if operation.context == NULL:
        return fail_with(operation, &fault)
    if view_stream == NULL or view_stream == own_stream:
        return 0
    buffer.stream = view_stream
    if own_stream == NULL:
        return 0
    cdef int entered = enter(operation.context, &fault)
    if entered < 0:
        return fail_with(operation, &fault)
    cdef int result = chain(operation, own_stream, view_stream)
    leave(entered)
    return result


cdef int copy_and_record(
    Context *context, StreamRole role, gc_stream stream, void *target, const void *source,
    size_t size, Event *event, Fault *fault, Context *source_context,
) noexcept nogil:
    cdef gc_address target_address = <gc_address><size_t>target
    cdef gc_address source_address = <gc_address><size_t>source
    cdef gc_result code
    if role == DOWNLOAD_STREAM:
        code = cu.copy_to_host(target, source_address, size, stream)
        failed(code, "cuMemcpyDtoHAsync", fault)
    elif role == UPLOAD_STREAM:
        code = cu.copy_to_device(target_address, source, size, stream)
        failed(code, "cuMemcpyHtoDAsync", fault)
    elif source_context != NULL:
        code = cu.copy_from_peer(
            target_address, context.handle, source_address, source_context.handle, size, stream
        )
        failed(code, "cuMemcpyPeerAsync", fault)
    else:
        code = cu.copy_on_device(target_address, source_address, size, stream)
        failed(code, "cuMemcpyDtoDAsync", fault)
    return record_done_event(context, stream, event, fault) if code == GC_SUCCESS else -1


cdef int record_done_event(
    Context *context, gc_stream stream, Event *event, Fault *fault,
) noexcept nogil:
    event.context = context
    event.handle = record_event(context, stream, fault)
    if event.handle != NULL:
        return 0
    # The work is running with nothing to mark its end, so its memory is safe only after this.
    return -1 if failed(cu.stream_synchronize(stream), "cuStreamSynchronize", fault) else 0


cdef int start_copy(
    Context *context, StreamRole role, gc_stream stream, void *target, const void *source,
    size_t size, Event *event, Fault *fault, Context *source_context=NULL,
) noexcept nogil:
    cdef int result = -1
    cdef int entered = enter(context, fault)
    if entered < 0:
        return -1
    if stream == NULL:
        stream = internal_stream(context, role, fault)
    if stream != NULL:
        result = copy_and_record(
            context, role, stream, target, source, size, event, fault, source_context
        )
    leave(entered)
    return result


cdef int stream_takes_work(Operation *operation, gc_stream stream) noexcept nogil:
    cdef Fault fault
    cdef int entered = enter(operation.context, &fault)
    if entered < 0:
        return fail_with(operation, &fault)
    cdef int result = refuse_capture(operation, stream)
    if result == 0:
        result = context_of_stream(operation.context, stream, &fault) == operation.context
    leave(entered)
    return result


cdef int download_in_stream(
    Operation *operation, gc_stream stream, void *target, const void *source, size_t size,
    Event *event,
) noexcept nogil:
    cdef Fault fault
    cdef Context *context = operation.context
    cdef int entered = enter(context, &fault)
    if entered < 0:
        return fail_with(operation, &fault)
    cdef int result = refuse_capture(operation, stream)
    if result == 0 and context_of_stream(context, stream, &fault) == context:
        result = 1
        if copy_and_record(
            context, DOWNLOAD_STREAM, stream, target, source, size, event, &fault, NULL
        ) < 0:
            result = fail_with(operation, &fault)
    leave(entered)
    return result


cdef bint wait_blocking(Event *event) noexcept nogil:
    """Unless the context is lost, the copy behind a failed query may still be using its memory."""
    cdef Fault fault
    cdef int entered = enter(event.context, &fault)
    cdef bint passed = cu.event_synchronize(event.handle) == GC_SUCCESS
    leave(entered)
    return passed


cdef bint is_complete(Operation *operation, Event *event) noexcept nogil:
    cdef Fault fault
    if event.handle == NULL:
        return True
    cdef gc_result code = cu.event_query(event.handle)
    if code == GC_NOT_READY:
        operation.activity.obstacles |= FOR_STREAM
        return False
    if failed(code, "cuEventQuery", &fault) and not wait_blocking(event):
        fail_with(operation, &fault)
    release_event(event)
    return True


cdef void release_event(Event *event) noexcept nogil:
    if event.handle != NULL:
        recycle_event(event.context, event.handle)
        event.handle = NULL


cdef StreamOrder place_in_stream(gc_stream stream, const Context *context) noexcept nogil:
    cdef uint64_t name = <size_t>stream
    if stream == GC_STREAM_LEGACY:  # each context has its own
        name = <size_t>context
    elif stream == GC_STREAM_PER_THREAD:  # a pthread_t may be that of a thread which has just ended
        name = 1ULL << 63 ^ <uint64_t>syscall(SYS_gettid) << 40 ^ <size_t>context
    return StreamOrder(0, name, atomic_add(&places, 1))
