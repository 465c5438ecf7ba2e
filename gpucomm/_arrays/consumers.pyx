"""The streams that DLPack producers make wait for their work.

A producer that names no stream of its own orders only a stream that we hand it. Each array gets
an idle one, so that a message waits for its own array and not for the one before.
"""

from gpucomm._driver.checked cimport make_current
from gpucomm._driver.context cimport leave, order_streams, relax_capture, restore_capture
from gpucomm._driver.table cimport (
    GC_STREAM_NON_BLOCKING, GC_SUCCESS, Fault, check, cu, driver_error, gc_result,
)

from collections import deque

cdef enum:
    MAX_STREAMS = 1024
    MAX_QUERIES = 8  # for one array, however many others are waiting

# By context: stream handles, least recently seen busy first.
cdef dict pools = {}


cdef gc_stream consumer_stream(Context *context) except NULL:
    pool = pools.setdefault(<size_t>context, deque())
    cdef gc_stream stream = NULL
    cdef gc_result code
    cdef int mode = relax_capture()
    try:
        for _ in range(min(len(pool), MAX_QUERIES)):
            if cu.stream_query(<gc_stream><size_t>pool[0]) == GC_SUCCESS:
                stream = <gc_stream><size_t>pool.popleft()
                break
            pool.rotate(-1)
        if stream == NULL and len(pool) >= MAX_STREAMS:
            stream = <gc_stream><size_t>pool.popleft()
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
    cdef int entered = make_current(target)
    try:
        waiting = consumer_stream(target)
    finally:
        leave(entered)
    if order_streams(target, waiting, source, stream, &fault) < 0:
        raise driver_error(fault)
    return waiting
