"""The exporter's arrays: their handles, their copies, and the work that consumers come after."""

cimport cython
from libc.string cimport memcmp

from gpucomm._arrays.api cimport WITH_STREAM, Description, read_array
from gpucomm._driver.context cimport (
    DEVICE_STREAM, Context, enter, internal_stream, is_alive, leave, record_event, recycle_event,
    relax_capture, restore_capture,
)
from gpucomm._driver.devices cimport (
    choose_device, context_of, make_current, make_current_for, wait_for_stream,
)
from gpucomm._driver.pointer cimport MEMORY_VMM, is_on_device
from gpucomm._driver.table cimport (
    GC_CONTEXT_IS_DESTROYED, GC_NOT_READY, GC_SUCCESS, Fault, check, cu, driver_error, gc_address,
    gc_event, gc_stream,
)
from gpucomm._driver.vmm cimport PieceId, identify_piece
from gpucomm._kernels.layout cimport Layout, LayoutData
from gpucomm._kernels.pack cimport queue_whole_array
from gpucomm._memory.api cimport IpcHandle, export_range, why_not_exportable

from gpucomm._base.errors import BufferAccessError, BufferTypeError
from gpucomm._memory.api import Allocation

cdef enum:
    SMALLEST_PIECE = 2 << 20

cdef dict ALLOCATOR_CURES = {
    "pool": (
        "switch off the stream-ordered allocator (PyTorch: remove backend:cudaMallocAsync from "
        "PYTORCH_CUDA_ALLOC_CONF; CuPy: MemoryPool, not MemoryAsyncPool)"
    ),
    "VMM": (
        "change the allocator (PyTorch: unset TORCH_CUDA_EXPANDABLE_SEGMENTS_IPC, or set "
        "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:False)"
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


def device_of(Description array not None) -> int:
    device = array.memory.device if is_on_device(&array.memory) else array.claimed_device
    return choose_device(None) if device < 0 else device  # empty, with neither address nor device


def context_number(Description array not None) -> int:
    """The same for the arrays of one context. The array must not be empty."""
    return <size_t>context_of(&array.memory)


def joins(Description array not None, gc_address end) -> bool:
    """Whether one handle serves for it and for the bytes before `end`, in the same allocation.

    In VMM memory that must take in no piece between them, which its owner could unmap.
    """
    cdef gc_address start = array.address + array.low
    cdef PieceId last, first
    cdef Fault fault
    if array.memory.kind != MEMORY_VMM or start < end + SMALLEST_PIECE:
        return True
    if identify_piece(end - 1, &last, &fault) < 0 or identify_piece(start, &first, &fault) < 0:
        raise driver_error(fault)
    return memcmp(&last, &first, sizeof(PieceId)) == 0


def export_from(Description array not None, gc_address end) -> tuple[bytes, int]:
    """What maps the memory from the array's first byte to `end`, and the base of all it maps."""
    cdef gc_address start = array.address + array.low
    cdef IpcHandle exported
    cdef Fault fault
    cdef int result
    with nogil:
        result = export_range(&array.memory, start, end - start, True, &exported, &fault)
    if result > 0:
        return (<char *>&exported)[:sizeof(IpcHandle)], exported.base
    cdef const char *why = why_not_exportable(&array.memory, start)
    if why != NULL:
        raise BufferAccessError(f"{why.decode()}: pass copy=True, or {ALLOCATOR_CURES[array.kind]}")
    error = driver_error(fault)
    raise BufferAccessError(
        f"the array cannot be exported: {error}. If it is another library's view of another "
        "process's memory, pass copy=True"
    ) from error


def is_own_copy(Description array not None) -> bool:
    """Whether its producer has copied it for the export."""
    return array.is_copy


@cython.final
cdef class QueuedWork:
    """What is in an array's stream now. Call `is_done` on one thread at a time."""

    cdef Context *context
    cdef gc_event event  # NULL once it is known to have ended

    def __init__(self, Description array not None):
        cdef Fault fault
        cdef bint is_idle
        self.context = context_of(&array.memory)
        cdef int entered = make_current_for(self.context, array.stream)
        with nogil:
            # An idle stream spares the first open the driver calls of `is_done`.
            mode = relax_capture()
            is_idle = cu.stream_query(array.stream) == GC_SUCCESS
            restore_capture(mode)
            self.event = NULL if is_idle else record_event(self.context, array.stream, &fault)
            leave(entered)
        if self.event == NULL and not is_idle:
            raise driver_error(fault)

    def __dealloc__(self):
        self.give_back_event()

    def is_done(self) -> bool:
        cdef Fault fault = Fault("cuEventQuery", GC_CONTEXT_IS_DESTROYED)
        cdef int entered, capture_mode
        if self.event == NULL:
            return True
        with nogil:
            entered = enter(self.context, &fault) if is_alive(self.context) else -1
            if entered >= 0:
                capture_mode = relax_capture()
                fault.code = cu.event_query(self.event)
                restore_capture(capture_mode)
                leave(entered)
        if fault.code == GC_NOT_READY:
            return False
        if fault.code != GC_SUCCESS:
            raise driver_error(fault)
        self.give_back_event()
        return True

    cdef void give_back_event(self) noexcept:
        if self.event != NULL and is_alive(self.context):
            recycle_event(self.context, self.event)
        self.event = NULL


cdef int queue_copy(
    Context *context, gc_stream stream, gc_address source, Layout layout, gc_address target,
    gc_address spare,
) except -1:
    """With `spare`, the bytes go through that and keep their places. Else they are packed."""
    cdef Fault fault
    cdef const LayoutData *data = &layout.data
    cdef int result
    with nogil:
        result = queue_whole_array(context, stream, data, source, spare or target, False, &fault)
        if result == 0 and spare:
            result = queue_whole_array(context, stream, data, target, spare, True, &fault)
    if result < 0:
        raise driver_error(fault)
    return 0


def copy_into_zeros(list copies not None, size_t capacity) -> Allocation:
    """Each is an array, the layout to take, an offset, and whether it keeps its gaps. The arrays
    are of one context. It waits for their streams, and for the copies."""
    cdef Description array = copies[0][0]
    cdef Context *context = context_of(&array.memory)
    cdef Fault fault
    cdef gc_stream internal = NULL
    cdef gc_address target
    cdef int code
    for stream in {array.stream_handle for array, _, _, _ in copies}:
        wait_for_stream(<gc_stream><size_t>stream, context)
    # Allocated in the arrays' context, so that one kernel can reach both.
    cdef int entered = make_current(context), mode = relax_capture()
    try:
        memory = Allocation(capacity, context.device)
        spare = Allocation(
            max([(<Layout>layout).data.size * has_gaps for _, layout, _, has_gaps in copies]),
            context.device,
        )
        target = memory.address
        if (internal := internal_stream(context, DEVICE_STREAM, &fault)) == NULL:
            raise driver_error(fault)
        check(cu.fill_bytes(target, 0, capacity, internal), "cuMemsetD8Async")
        for array, layout, offset, has_gaps in copies:
            queue_copy(
                context, internal, array.address, layout, target + offset, spare.address * has_gaps
            )
    finally:
        with nogil:
            code = GC_SUCCESS if internal == NULL else cu.stream_synchronize(internal)
            restore_capture(mode)
            leave(entered)
    check(code, "cuStreamSynchronize")
    return memory
