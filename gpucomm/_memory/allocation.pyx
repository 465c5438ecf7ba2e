"""The driver calls behind `DeviceArray`, whose work all goes on the legacy default stream."""

cimport cython

from gpucomm._driver.context cimport (
    Context, context_of_memory, enter, free_memory, leave, order_streams, relax_capture,
    restore_capture,
)
from gpucomm._driver.devices cimport choose_context, choose_device
from gpucomm._driver.pointer cimport Memory, is_on_device, query_memory
from gpucomm._driver.table cimport (
    GC_STREAM_LEGACY, Fault, check, cu, driver_error, gc_address, gc_result, gc_stream,
)
from gpucomm._memory.consumers cimport wait_for_stream
from gpucomm._memory.description cimport Description

from gpucomm._base.errors import BufferAccessError


cdef int make_current(Context *context) except -1:
    cdef Fault fault
    cdef int entered = enter(context, &fault)
    if entered < 0:
        raise driver_error(fault)
    return entered


cdef Context *context_at(gc_address address) except NULL:
    cdef Fault fault
    cdef Memory memory
    cdef Context *context
    if query_memory(address, &memory, &fault) < 0:
        raise driver_error(fault)
    if not is_on_device(&memory):
        raise BufferAccessError(
            f"there is no device memory at {address:#x} any more: "
            "its context has ended, or this process was forked from its owner"
        )
    with nogil:
        context = context_of_memory(&memory, &fault)
    if context == NULL:
        raise driver_error(fault)
    return context


@cython.final
cdef class Allocation:
    """Device memory, freed with this object. Zero bytes need no context."""

    cdef readonly gc_address address
    cdef readonly int device
    cdef Context *context

    def __init__(self, size_t size, device):
        cdef gc_result code
        cdef gc_address address = 0
        self.device = choose_device(device)
        if size == 0:
            return
        self.context = choose_context(self.device)
        cdef int entered = make_current(self.context)
        with nogil:
            mode = relax_capture()
            code = cu.device_alloc(&address, size)
            restore_capture(mode)
            leave(entered)
        check(code, "cuMemAlloc")
        self.address = address

    def __dealloc__(self):
        if self.address != 0:
            with nogil:
                free_memory(self.context, self.address)


cdef int copy(gc_address device, size_t host, size_t size, bint to_device) except -1:
    if size == 0:
        return 0
    cdef int entered = make_current(context_at(device))
    with nogil:
        try:
            if to_device:
                check(cu.copy_to_device(device, <void *>host, size, GC_STREAM_LEGACY),
                      "cuMemcpyHtoDAsync")
            else:
                check(cu.copy_to_host(<void *>host, device, size, GC_STREAM_LEGACY),
                      "cuMemcpyDtoHAsync")
            check(cu.stream_synchronize(GC_STREAM_LEGACY), "cuStreamSynchronize")
        finally:
            leave(entered)
    return 0


def upload(gc_address target, size_t source, size_t size) -> None:
    copy(target, source, size, True)


def download(size_t target, gc_address source, size_t size) -> None:
    copy(source, target, size, False)


def make_stream_wait(gc_address address, size_t stream) -> None:
    """Order the stream after the legacy stream of the context that owns the address."""
    cdef Fault fault
    cdef Context *context = context_at(address)
    cdef int result
    with nogil:
        result = order_streams(context, <gc_stream>stream, context, GC_STREAM_LEGACY, &fault)
    if result < 0:
        raise driver_error(fault)


def synchronize(Description array not None) -> None:
    """Wait for the work that was queued on a described array's stream."""
    if array.stream != NULL:
        wait_for_stream(array.stream, context_at(array.address))
