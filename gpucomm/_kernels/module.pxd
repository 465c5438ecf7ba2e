from libc.stdint cimport int64_t

from gpucomm._driver.context cimport Context
from gpucomm._driver.table cimport Fault, gc_stream


cdef extern from "gpucomm/kernels/parameters.h" nogil:
    ctypedef enum gc_kernel:
        GC_MOVE_FEW_AXES
        GC_MOVE_MANY_AXES
        GC_COPY_MANY
        GC_REDUCE_INT8
        GC_REDUCE_INT16
        GC_REDUCE_INT32
        GC_REDUCE_INT64
        GC_REDUCE_FLOAT16
        GC_REDUCE_BFLOAT16
        GC_REDUCE_FLOAT32
        GC_REDUCE_FLOAT64
        GC_KERNEL_COUNT

    const char *gc_kernel_name(gc_kernel kernel)


# All are safe on any thread without the GIL.

# NULL if the context has its kernels; else why not, as text for `count_fallback` that is never
# freed. The first call for a context links and loads them, which may wait for the whole device.
cdef const char *why_no_kernels(Context *context) noexcept nogil
# As many as fill the device. The context must have its kernels.
cdef int64_t most_threads(Context *context) noexcept nogil
# Queues a kernel with a thread for each of `items`, up to `most_threads`. The context must be
# current, and have its kernels.
cdef int launch(
    Context *context, gc_stream stream, gc_kernel kernel, void *parameters, int64_t items,
    Fault *fault) noexcept nogil
