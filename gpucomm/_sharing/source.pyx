"""The exporter's array, and the point in its stream that consumers come after."""

cimport cython

from gpucomm._arrays.api cimport WITH_STREAM, Description, read_array
from gpucomm._driver.context cimport (
    DEVICE_STREAM, Context, enter, internal_stream, is_alive, leave, record_event, recycle_event,
    relax_capture, restore_capture,
)
from gpucomm._driver.devices cimport (
    choose_device, context_of, make_current, make_current_for, wait_for_stream,
)
from gpucomm._driver.pointer cimport MEMORY_DEVICE, is_on_device
from gpucomm._driver.table cimport (
    GC_CONTEXT_IS_DESTROYED, GC_NOT_READY, GC_SUCCESS, Fault, cu, driver_error, failed, gc_address,
    gc_event, gc_stream,
)
from gpucomm._kernels.layout cimport Layout, LayoutData
from gpucomm._kernels.pack cimport queue_pack
from gpucomm._memory.api cimport IpcHandle, export_memory

from gpucomm._base.errors import BufferAccessError, BufferTypeError
from gpucomm._memory.api import Allocation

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


@cython.final
cdef class Source:
    """Call `is_ready` on one thread at a time, and `drop` only once no call can be under way."""

    cdef readonly Description array  # None once dropped
    cdef readonly int device
    cdef IpcHandle exported
    cdef Context *context
    cdef gc_event queued_work  # NULL once it is known to have ended

    def __init__(self, Description array not None):
        cdef Fault fault
        cdef int status
        self.array = array
        self.device = array.memory.device if is_on_device(&array.memory) else array.claimed_device
        if self.device < 0:  # empty, with neither an address nor a device
            self.device = choose_device(None)
        if array.nbytes == 0:
            return
        if array.memory.kind != MEMORY_DEVICE:
            raise BufferAccessError(
                f"the array is in {array.kind} memory, which CUDA IPC cannot export: pass "
                f"copy=True, or {ALLOCATOR_CURES[array.kind]}"
            )
        if array.is_copy:
            raise BufferAccessError("the array exports only copies of itself: pass copy=True")
        self.context = context_of(&array.memory)
        cdef int entered = make_current_for(self.context, array.stream)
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

    def __dealloc__(self):
        self.give_back_event()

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
        return (<char *>&self.exported)[:sizeof(IpcHandle)], self.array.address - self.exported.base

    def drop(self) -> None:
        self.give_back_event()
        self.array = None

    cdef void give_back_event(self) noexcept:
        if self.queued_work != NULL and is_alive(self.context):
            recycle_event(self.context, self.queued_work)
        self.queued_work = NULL


cdef int pack_and_pad(
    Context *context, const LayoutData *layout, gc_address base, gc_address target,
    size_t capacity, Fault *fault,
) noexcept nogil:
    cdef size_t size = layout.size
    cdef gc_stream internal = internal_stream(context, DEVICE_STREAM, fault)
    if internal == NULL:
        return -1
    if layout.is_contiguous:  # which needs no kernels loaded
        if failed(
            cu.copy_on_device(target, base + layout.offset, size, internal), "cuMemcpyDtoDAsync",
            fault
        ):
            return -1
    elif queue_pack(context, internal, layout, base, target, size, fault) < 0:
        return -1
    if size < capacity and failed(
        cu.fill_bytes(target + size, 0, capacity - size, internal), "cuMemsetD8Async", fault
    ):
        return -1
    return -1 if failed(cu.stream_synchronize(internal), "cuStreamSynchronize", fault) else 0


def packed_copy(Description array not None, Layout layout not None, size_t capacity) -> Allocation:
    """The layout's bytes and then zeros, after the work on the array's stream. It waits."""
    cdef Fault fault
    cdef gc_address target
    cdef int result
    cdef Context *context = context_of(&array.memory)
    wait_for_stream(array.stream, context)
    # Allocated in the array's context, so that one kernel can reach both.
    cdef int entered = make_current(context)
    try:
        memory = Allocation(capacity, context.device)
        target = memory.address
        with nogil:
            mode = relax_capture()
            result = pack_and_pad(context, &layout.data, array.address, target, capacity, &fault)
            restore_capture(mode)
    finally:
        leave(entered)
    if result < 0:
        raise driver_error(fault)
    return memory
