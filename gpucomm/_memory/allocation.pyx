"""The driver calls behind `DeviceArray`, whose work all goes on the legacy default stream."""

cimport cython

from gpucomm._driver.context cimport (
    Context, free_memory, leave, order_streams, relax_capture, restore_capture,
)
from gpucomm._driver.devices cimport (
    choose_context, choose_device, context_at, make_current, make_current_for,
)
from gpucomm._driver.table cimport (
    GC_NOT_SUPPORTED, GC_STREAM_LEGACY, Fault, check, cu, driver_error, gc_address, gc_result,
    gc_stream,
)
from gpucomm._driver.vmm cimport Reservation, allocate_pieces, free_reservation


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


@cython.final
cdef class VmmAllocation:
    """Exportable pieces, as frameworks make them. Freeing them waits for no work."""

    cdef Reservation reservation
    cdef Context *context

    def __init__(self, size_t size, size_t piece_size, device):
        cdef Fault fault
        cdef int result
        self.context = choose_context(choose_device(device))
        if cu.vmm_create == NULL:
            check(GC_NOT_SUPPORTED, "cuMemCreate")
        cdef int entered = make_current(self.context)
        with nogil:
            result = allocate_pieces(
                &self.reservation, self.context.device, size, piece_size, &fault
            )
            leave(entered)
        if result < 0:
            raise driver_error(fault)

    @property
    def address(self):
        return self.reservation.base

    def __dealloc__(self):
        if self.reservation.size:
            with nogil:
                free_reservation(self.context, &self.reservation)


cdef int copy(gc_address device, size_t host, size_t size, bint to_device) except -1:
    if size == 0:
        return 0
    cdef int entered = make_current_for(context_at(device), GC_STREAM_LEGACY)
    with nogil:
        mode = relax_capture()
        try:
            if to_device:
                check(cu.copy_to_device(device, <void *>host, size, GC_STREAM_LEGACY),
                      "cuMemcpyHtoDAsync")
            else:
                check(cu.copy_to_host(<void *>host, device, size, GC_STREAM_LEGACY),
                      "cuMemcpyDtoHAsync")
            check(cu.stream_synchronize(GC_STREAM_LEGACY), "cuStreamSynchronize")
        finally:
            restore_capture(mode)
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
