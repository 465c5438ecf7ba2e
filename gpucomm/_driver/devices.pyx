"""Finds devices and contexts, and enters them, for callers that can raise."""

from cpython.number cimport PyNumber_Index

from gpucomm._driver.context cimport (
    context_from_handle, context_of_memory, enter, leave, primary_context, relax_capture,
    restore_capture,
)
from gpucomm._driver.pointer cimport MEMORY_HOST, query_memory
from gpucomm._driver.table cimport (
    GC_CAPTURE_IMPLICIT, GC_DEVICE_CAPABILITY_MAJOR, GC_DEVICE_CAPABILITY_MINOR, GC_INVALID_DEVICE,
    GC_SUCCESS, Fault, check, cu, driver_error, driver_loaded, gc_context, gc_device, gc_result,
    gc_uuid, require_driver, result_name,
)

from gpucomm._base.errors import BufferAccessError, DriverError, UnsupportedError
from gpucomm._driver.table import fork_problem

# Lists the devices, and picks the one that new work goes to.

cdef Context *current_context() except? NULL:
    cdef Fault fault
    cdef gc_context handle = NULL
    check(cu.context_current(&handle), "cuCtxGetCurrent")
    if handle == NULL:
        return NULL
    cdef Context *context = context_from_handle(handle, &fault)
    if context == NULL:
        raise driver_error(fault)
    return context


cdef int choose_device(object device) except -1:
    count = device_count()
    cdef Context *context
    if device is None:
        context = current_context()
        return 0 if context == NULL else context.device
    ordinal = PyNumber_Index(device)
    if not 0 <= ordinal < count:
        raise DriverError(
            "cuDeviceGet", GC_INVALID_DEVICE, result_name(GC_INVALID_DEVICE).decode(),
            f"there is no device {ordinal}; this process sees {count}",
        )
    return ordinal


cdef Context *choose_context(int device) except NULL:
    cdef Fault fault
    cdef Context *context = current_context()
    if context == NULL or context.device != device:
        with nogil:
            context = primary_context(device, &fault)
        if context == NULL:
            raise driver_error(fault)
    return context


def device_count() -> int:
    cdef int count = 0
    require_driver()
    check(cu.device_count(&count), "cuDeviceGetCount")
    return count


def current_device() -> int | None:
    """The device of this thread's context, if it has one."""
    require_driver()
    cdef Context *context = current_context()
    return None if context == NULL else context.device


def is_in_use(int device) -> bool:
    """Whether this process has a context there."""
    return context_in_use(device) != NULL


def device_facts(int ordinal) -> tuple[str, bytes, int, tuple[int, int]]:
    """Name, UUID, bytes of memory and compute capability. Creates no context."""
    cdef gc_device device = 0
    cdef char name[256]
    cdef gc_uuid uuid
    cdef size_t memory = 0
    cdef int major = 0, minor = 0
    require_driver()
    check(cu.device_get(&device, ordinal), "cuDeviceGet")
    check(cu.device_name(name, sizeof(name), device), "cuDeviceGetName")
    check(cu.device_uuid(&uuid, device), "cuDeviceGetUuid")
    check(cu.device_total_memory(&memory, device), "cuDeviceTotalMem")
    check(cu.device_attribute(&major, GC_DEVICE_CAPABILITY_MAJOR, device), "cuDeviceGetAttribute")
    check(cu.device_attribute(&minor, GC_DEVICE_CAPABILITY_MINOR, device), "cuDeviceGetAttribute")
    return name.decode(errors="replace"), uuid.bytes[:16], memory, (major, minor)


def can_reach(int ordinal, int other) -> bool:
    """Whether a device's kernels can use another's memory. Creates no context."""
    cdef gc_device device = 0, peer = 0
    cdef int answer = 0
    require_driver()
    check(cu.device_get(&device, ordinal), "cuDeviceGet")
    check(cu.device_get(&peer, other), "cuDeviceGet")
    check(cu.can_access_peer(&answer, device, peer), "cuDeviceCanAccessPeer")
    return answer != 0


def set_device(ordinal: int) -> None:
    """Make the device's primary context current on this thread, as `cudaSetDevice` does."""
    cdef Fault fault
    cdef gc_context previous = NULL
    cdef int device = choose_device(PyNumber_Index(ordinal))
    cdef Context *context
    with nogil:
        context = primary_context(device, &fault)
    if context == NULL:
        raise driver_error(fault)
    if current_context() != NULL:
        check(cu.context_pop(&previous), "cuCtxPopCurrent")
    check(cu.context_push(context.handle), "cuCtxPushCurrent")


# Finding and entering contexts, and waiting for streams, for callers that can raise.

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
