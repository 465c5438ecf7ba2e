"""The streams that DLPack producers make wait for their work.

A producer that names no stream of its own orders only a stream that we hand it. Each array gets
an idle one, so that a message waits for its own array and not for the one before.
"""

from gpucomm._driver.context cimport (
    context_from_handle, enter, leave, order_streams, primary_context, relax_capture,
    restore_capture,
)
from gpucomm._driver.table cimport (
    GC_STREAM_NON_BLOCKING, GC_SUCCESS, Fault, check, cu, driver_error, driver_loaded, gc_context,
    gc_device, gc_result,
)

cdef enum:
    MAX_STREAMS = 32

# By context: stream handles, least recently used first.
cdef dict pools = {}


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


cdef gc_stream consumer_stream(Context *context) except NULL:
    cdef list pool = pools.setdefault(<size_t>context, [])
    cdef gc_stream stream = NULL
    cdef gc_result code
    cdef int mode = relax_capture()
    try:
        for index in range(len(pool)):
            if cu.stream_query(<gc_stream><size_t>pool[index]) == GC_SUCCESS:
                stream = <gc_stream><size_t>pool.pop(index)
                break
        if stream == NULL and len(pool) >= MAX_STREAMS:
            stream = <gc_stream><size_t>pool.pop(0)
        if stream == NULL:
            with nogil:
                code = cu.stream_create(&stream, GC_STREAM_NON_BLOCKING)
            check(code, "cuStreamCreate")
    finally:
        restore_capture(mode)
    pool.append(<size_t>stream)
    return stream


cdef gc_stream carry_over(gc_stream stream, Context *source, Context *target) except NULL:
    cdef Fault fault
    cdef gc_stream waiting
    cdef int entered = enter(target, &fault)
    if entered < 0:
        raise driver_error(fault)
    try:
        waiting = consumer_stream(target)
    finally:
        leave(entered)
    if order_streams(target, waiting, source, stream, &fault) < 0:
        raise driver_error(fault)
    return waiting


cdef int wait_for_stream(gc_stream stream, Context *context) except -1:
    cdef Fault fault
    cdef gc_result code
    cdef int entered = enter(context, &fault)
    if entered < 0:
        raise driver_error(fault)
    with nogil:
        code = cu.stream_synchronize(stream)
        leave(entered)
    return check(code, "cuStreamSynchronize")
