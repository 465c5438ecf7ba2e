"""Bare driver calls for the baselines, which must not be slowed by ctypes or by gpucomm's checks.

All work goes on the default stream of the current device, and is waited for
unless the function's name says `queue`.
"""

from cpython.buffer cimport PyBuffer_FillInfo
from libc.stdint cimport int64_t
from libc.string cimport memset

from gpucomm._driver.context cimport Context
from gpucomm._driver.devices cimport context_at
from gpucomm._driver.table cimport (
    GC_MEMORY_TYPE_DEVICE, GC_NOT_SUPPORTED, GC_STREAM_LEGACY, Fault, check, cu, driver_error,
    gc_address, gc_copy_2d,
)
from gpucomm._kernels.reduce cimport (
    GC_FLOAT32, GC_MAX_LISTED, GC_SUM, Copy, Sources, Targets, queue_copies, queue_reduce,
)


cdef class _Pinned:
    cdef void *memory
    cdef Py_ssize_t size

    def __init__(self, Py_ssize_t size):
        check(cu.pinned_alloc(&self.memory, size, 0), "cuMemHostAlloc")
        self.size = size

    def __dealloc__(self):
        if self.memory != NULL:
            cu.pinned_free(self.memory)

    def __getbuffer__(self, Py_buffer *view, int flags):
        PyBuffer_FillInfo(view, self, self.memory, self.size, 0, flags)


def pinned(Py_ssize_t size):
    """Page-locked host memory, freed with the last view of it."""
    return memoryview(_Pinned(size))


cdef int wait() except -1:
    with nogil:
        return check(cu.stream_synchronize(GC_STREAM_LEGACY), "cuStreamSynchronize")


def synchronize():
    wait()


def download(size_t host, gc_address device, size_t size):
    check(cu.copy_to_host(<void *>host, device, size, GC_STREAM_LEGACY), "cuMemcpyDtoHAsync")
    wait()


def upload(gc_address device, size_t host, size_t size):
    check(cu.copy_to_device(device, <void *>host, size, GC_STREAM_LEGACY), "cuMemcpyHtoDAsync")
    wait()


def copy(gc_address target, gc_address source, size_t size):
    check(cu.copy_on_device(target, source, size, GC_STREAM_LEGACY), "cuMemcpyDtoDAsync")
    wait()


def queue_2d_copy(
    gc_address target, size_t target_pitch, gc_address source, size_t source_pitch, size_t width,
    size_t height,
):
    cdef gc_copy_2d rows
    memset(&rows, 0, sizeof(rows))
    rows.source.type = rows.target.type = GC_MEMORY_TYPE_DEVICE
    rows.source.device, rows.source.pitch = source, source_pitch
    rows.target.device, rows.target.pitch = target, target_pitch
    rows.width, rows.height = width, height
    code = GC_NOT_SUPPORTED if cu.copy_2d == NULL else cu.copy_2d(&rows, GC_STREAM_LEGACY)
    check(code, "cuMemcpy2DAsync")


MOST_LISTED = GC_MAX_LISTED


def sum_floats(list targets, list sources, int64_t size, int repeats):
    """The reduction kernel, on up to MOST_LISTED addresses of each kind. One source is copied."""
    launch_sums(targets, sources, size, repeats, True)


def queue_sum_floats(list targets, list sources, int64_t size):
    launch_sums(targets, sources, size, 1, False)


cdef int launch_sums(list targets, list sources, int64_t size, int repeats, bint waits) except -1:
    cdef gc_address operands[<int>GC_MAX_LISTED]
    cdef gc_address results[<int>GC_MAX_LISTED]
    cdef Fault fault
    cdef int index
    for index in range(len(sources)):
        operands[index] = sources[index]
    for index in range(len(targets)):
        results[index] = targets[index]
    cdef Sources read = Sources(0, 0, len(sources), -1, 0, False, False, &operands[0])
    cdef Targets written = Targets(&results[0], len(targets), 0)
    cdef Context *context = context_at(results[0])
    for _ in range(repeats):
        if queue_reduce(
            context, GC_STREAM_LEGACY, GC_SUM, GC_FLOAT32, 0, &written, &read, size // 4, &fault
        ) < 0:
            raise driver_error(fault)
        if waits:
            wait()
    return 0


def copy_each(list copies, int repeats):
    """The copy kernel, on up to MOST_LISTED of (target, source, size)."""
    cdef Copy listed[<int>GC_MAX_LISTED]
    cdef Fault fault
    cdef int index
    for index, (target, source, size) in enumerate(copies):
        listed[index] = Copy(target, source, size)
    cdef Context *context = context_at(listed[0].target)
    for _ in range(repeats):
        if queue_copies(context, GC_STREAM_LEGACY, listed, len(copies), &fault) < 0:
            raise driver_error(fault)
        wait()


def clear(gc_address device, size_t size):
    check(cu.fill_bytes(device, 0, size, GC_STREAM_LEGACY), "cuMemsetD8Async")
    wait()
