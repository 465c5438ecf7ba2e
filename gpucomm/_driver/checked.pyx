"""Finding and entering contexts, and waiting for streams, for callers that can raise."""

from gpucomm._driver.context cimport (
    context_from_handle, context_of_memory, enter, leave, primary_context, relax_capture,
    restore_capture,
)
from gpucomm._driver.pointer cimport MEMORY_HOST, query_memory
from gpucomm._driver.table cimport (
    GC_CAPTURE_IMPLICIT, GC_SUCCESS, Fault, check, cu, driver_error, driver_loaded, gc_context,
    gc_device, gc_result,
)

from gpucomm._base.errors import BufferAccessError, UnsupportedError
from gpucomm._driver.table import fork_problem


cdef Context *context_of(const Memory *memory) except NULL:
    cdef Fault fault
    cdef Context *context
    with nogil:
        context = context_of_memory(memory, &fault)
    if context == NULL:
        raise driver_error(fault)
    return context


cdef Context *context_at(gc_address address) except NULL:
    cdef Fault fault
    cdef Memory memory
    if query_memory(address, &memory, &fault) < 0:
        raise driver_error(fault)
    if memory.kind == MEMORY_HOST:
        raise BufferAccessError(
            f"there is no device memory at {address:#x} any more: "
            + (fork_problem() or "its context has ended")
        )
    return context_of(&memory)


cdef Context *context_in_use(int device) except? NULL:
    cdef Fault fault
    cdef gc_context current = NULL
    cdef gc_device handle = 0
    cdef unsigned flags = 0
    cdef int is_active = 0
    cdef Context *context
    if not driver_loaded or cu.context_current(&current) != GC_SUCCESS:
        return NULL
    if current != NULL:
        context = context_from_handle(current, &fault)
        if context != NULL and device in (context.device, -1):
            return context
    if cu.device_get(&handle, device) != GC_SUCCESS:
        return NULL
    if cu.primary_state(handle, &flags, &is_active) != GC_SUCCESS or not is_active:
        return NULL
    with nogil:
        context = primary_context(device, &fault)
    if context == NULL:
        raise driver_error(fault)
    return context


cdef int make_current(Context *context) except -1:
    cdef Fault fault
    cdef int entered = enter(context, &fault)
    if entered < 0:
        raise driver_error(fault)
    return entered


cdef int make_current_for(Context *context, gc_stream stream) except -1:
    cdef int capturing = 0
    cdef int entered = make_current(context)
    cdef gc_result code = cu.stream_is_capturing(stream, &capturing)
    if code == GC_SUCCESS and not capturing:
        return entered
    leave(entered)
    if code != GC_CAPTURE_IMPLICIT:
        check(code, "cuStreamIsCapturing")
    raise UnsupportedError(
        "the stream is under CUDA graph capture, and gpucomm's work cannot be captured"
    )


cdef int wait_for_stream(gc_stream stream, Context *context) except -1:
    cdef gc_result code
    cdef int entered = make_current_for(context, stream)
    with nogil:
        mode = relax_capture()
        code = cu.stream_synchronize(stream)
        restore_capture(mode)
        leave(entered)
    return check(code, "cuStreamSynchronize")
