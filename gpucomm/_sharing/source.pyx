"""The exporter's array, and the point in its stream that consumers come after."""

cimport cython
from libc.stdint cimport int64_t

from gpucomm._driver.context cimport (
    Context, context_of_memory, enter, is_alive, leave, record_event, recycle_event,
    relax_capture, restore_capture,
)
from gpucomm._driver.pointer cimport MEMORY_DEVICE, is_on_device
from gpucomm._driver.table cimport (
    GC_CAPTURE_IMPLICIT, GC_CONTEXT_IS_DESTROYED, GC_NOT_READY, GC_SUCCESS, Fault, check, cu,
    driver_error, gc_address, gc_event, gc_result,
)
from gpucomm._memory.description cimport Description
from gpucomm._memory.exports cimport Exported, export_memory
from gpucomm._memory.protocols cimport WITH_STREAM, read_array

from gpucomm._base.errors import BufferAccessError, BufferTypeError, UnsupportedError

cdef dict ALLOCATOR_CURES = {
    "pool": (
        "switch off the stream-ordered allocator (PyTorch: remove backend:cudaMallocAsync from "
        "PYTORCH_CUDA_ALLOC_CONF; CuPy: MemoryPool, not MemoryAsyncPool)"
    ),
    "VMM": (
        "switch off the virtual memory allocator (PyTorch: "
        "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:False; JAX 0.11 uses it by default)"
    ),
    "managed": (
        "switch off the managed allocator (CuPy: MemoryPool without malloc_managed; Numba: "
        "device_array, not managed_array; JAX: unset TF_FORCE_UNIFIED_MEMORY)"
    ),
}


def describe_device_array(array) -> Description:
    cdef Description found = read_array(array, WITH_STREAM)
    if not (is_on_device(&found.memory) or (found.nbytes == 0 and found.claims_cuda)):
        raise BufferTypeError(
            f"share takes device arrays, and this {type(array).__name__} is in host memory: "
            "use multiprocessing.shared_memory, or move it with gpucomm.to_device"
        )
    return found


cdef Context *context_of(Description array) except NULL:
    cdef Fault fault
    cdef Context *context
    with nogil:
        context = context_of_memory(&array.memory, &fault)
    if context == NULL:
        raise driver_error(fault)
    return context


cdef int enter_for_stream(Context *context, Description array) except -1:
    """Makes the context current, unless the array's stream is recording a graph."""
    cdef Fault fault
    cdef int status = 0
    cdef int entered = enter(context, &fault)
    if entered < 0:
        raise driver_error(fault)
    cdef gc_result code = cu.stream_is_capturing(array.stream, &status)
    if code == GC_SUCCESS and status == 0:
        return entered
    leave(entered)
    if code != GC_CAPTURE_IMPLICIT:
        check(code, "cuStreamIsCapturing")
    raise UnsupportedError("cannot share an array while its stream is being captured into a graph")


@cython.final
cdef class Source:
    """Call `is_ready` on one thread at a time, and `drop` only once no call can be under way."""

    cdef readonly Description array  # None once dropped
    cdef readonly int device
    cdef Exported exported
    cdef Context *context
    cdef gc_event queued_work  # NULL once it is known to have ended

    def __init__(self, Description array not None):
        cdef Fault fault
        cdef int status
        self.array = array
        self.device = array.memory.device if is_on_device(&array.memory) else array.claimed_device
        if array.nbytes == 0:
            return
        if array.memory.kind != MEMORY_DEVICE:
            raise BufferAccessError(
                f"the array is in {array.kind} memory, which CUDA IPC cannot export: pass "
                f"copy=True, or {ALLOCATOR_CURES[array.kind]}"
            )
        if array.is_copy:
            raise BufferAccessError("the array exports only copies of itself: pass copy=True")
        self.context = context_of(array)
        cdef int entered = enter_for_stream(self.context, array)
        with nogil:
            status = export_memory(&array.memory, &self.exported, &fault)
            if status == 0:
                self.queued_work = record_event(self.context, array.stream, &fault)
            leave(entered)
        if status < 0:
            error = driver_error(fault)
            raise BufferAccessError(
                f"the array cannot be exported: {error}. If it is a view of another process's "
                "memory, pass on the handle that it came from, or pass copy=True"
            ) from error
        if self.queued_work == NULL:
            raise driver_error(fault)

    def is_ready(self) -> bool:
        """Whether the work that was queued before `share` has ended."""
        cdef Fault fault = Fault("cuEventQuery", GC_CONTEXT_IS_DESTROYED)
        cdef int entered, capture_mode
        if self.queued_work == NULL:
            return True
        with nogil:
            entered = enter(self.context, &fault) if is_alive(self.context) else -1
            if entered >= 0:
                capture_mode = relax_capture()
                fault.code = cu.event_query(self.queued_work)
                restore_capture(capture_mode)
                leave(entered)
        if fault.code == GC_NOT_READY:
            return False
        if fault.code != GC_SUCCESS:
            raise driver_error(fault)
        self.give_back_event()
        return True

    def location(self) -> tuple[bytes, int]:
        """What maps the allocation, and the array's offset in it."""
        if self.context == NULL:
            return b"", 0
        return (<char *>&self.exported)[:sizeof(Exported)], self.array.address - self.exported.base

    def drop(self) -> None:
        self.give_back_event()
        self.array = None

    cdef void give_back_event(self) noexcept:
        if self.queued_work != NULL and is_alive(self.context):
            recycle_event(self.context, self.queued_work)
        self.queued_work = NULL


@cython.boundscheck(False)
@cython.wraparound(False)
def gather(
    Description array not None, const int64_t[::1] offsets, size_t run, gc_address target,
    size_t capacity,
) -> None:
    """Pack the runs at those offsets into `target`, zero the rest of it, and wait for both.

    All of it comes after the work on the array's stream.
    """
    cdef Py_ssize_t index
    cdef size_t filled = run * <size_t>offsets.shape[0]
    cdef int entered = enter_for_stream(context_of(array), array)
    with nogil:
        try:
            for index in range(offsets.shape[0]):
                check(
                    cu.copy_on_device(
                        target + index * run, array.address + offsets[index], run, array.stream
                    ),
                    "cuMemcpyDtoDAsync",
                )
            if filled < capacity:
                check(
                    cu.fill_bytes(target + filled, 0, capacity - filled, array.stream),
                    "cuMemsetD8Async",
                )
            check(cu.stream_synchronize(array.stream), "cuStreamSynchronize")
        finally:
            leave(entered)
