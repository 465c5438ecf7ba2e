"""Queues the copies and fills of a `DeviceArray`, between any strides."""

cimport cython

from gpucomm._arrays.description cimport Description
from gpucomm._driver.context cimport (
    UPLOAD_STREAM, Context, context_of_stream, internal_stream, leave, order_streams,
    relax_capture, restore_capture,
)
from gpucomm._driver.devices cimport context_at, make_current_for, wait_for_stream
from gpucomm._driver.table cimport Fault, check, cu, driver_error, gc_address, gc_stream
from gpucomm._kernels.layout cimport Layout
from gpucomm._kernels.pack cimport queue_whole_array
from gpucomm._memory.api cimport Scratch, borrow


def wait_for(Description array not None, size_t stream) -> None:
    """Blocks until a stream, of the array's context if it is a default one, has caught up."""
    wait_for_stream(<gc_stream>stream, context_at(array.address))


@cython.final
cdef class Writer:
    """Writes to one array, which is not empty, inside one stream. Use it as a context manager."""

    cdef Context *context
    cdef gc_stream stream
    cdef Description target
    cdef list borrowed
    cdef int entered, capture_mode

    def __init__(self, Description target not None, size_t stream):
        cdef Fault fault
        self.target, self.stream, self.borrowed = target, <gc_stream>stream, []
        self.context = context_at(target.address)
        cdef Context *of_stream = context_of_stream(self.context, self.stream, &fault)
        if of_stream == NULL:
            raise driver_error(fault)
        if of_stream != self.context:
            raise ValueError(
                f"the stream is on device {of_stream.device}, and the array on "
                f"{self.context.device}, or else their contexts differ"
            )

    def __enter__(self):
        self.entered = make_current_for(self.context, self.stream)
        self.capture_mode = relax_capture()
        return self

    def __exit__(self, *_error):
        try:
            while self.borrowed:
                (<Scratch>self.borrowed.pop()).mark_written(self.stream)
        finally:
            restore_capture(self.capture_mode)
            leave(self.entered)

    def can_read(self, Description source not None) -> bool:
        return context_at(source.address) == self.context

    def come_after(self, size_t earlier) -> None:
        cdef Fault fault
        if order_streams(self.context, self.stream, self.context, <gc_stream>earlier, &fault) < 0:
            raise driver_error(fault)

    cdef gc_address scratch(self, size_t size) except 0:
        self.borrowed.append(borrow(self.context, size))
        return self.borrowed[-1].address

    def stage(self, size_t host, size_t size) -> int:
        """The address of a copy of host bytes. It does not wait for the stream, as an upload from
        pageable memory inside that would."""
        cdef Fault fault
        cdef gc_address address = self.scratch(size)
        cdef gc_stream upload = internal_stream(self.context, UPLOAD_STREAM, &fault)
        if upload == NULL:
            raise driver_error(fault)
        with nogil:
            check(cu.copy_to_device(address, <void *>host, size, upload), "cuMemcpyHtoDAsync")
            check(cu.stream_synchronize(upload), "cuStreamSynchronize")
        return address

    def set_bytes(self, unsigned char value) -> None:
        """Of a contiguous target."""
        cdef Description target = self.target
        with nogil:
            check(
                cu.fill_bytes(target.address, value, target.nbytes, self.stream), "cuMemsetD8Async"
            )

    def copy(self, gc_address source, strides) -> None:
        """From elements in the target's shape, which may overlap it."""
        cdef Description target = self.target
        cdef int step = 1 if target.c_contiguous or not target.f_contiguous else -1
        element = [(0, target.element.itemsize)]
        cdef Layout read = Layout(list(zip(target.shape, strides))[::step], element)
        cdef Layout written = Layout(list(zip(target.shape, target.strides))[::step], element)
        cdef bint overlaps = (
            source + read.data.low < target.address + written.data.high
            and target.address + written.data.low < source + read.data.high
        )
        if written.data.is_contiguous and not overlaps:
            self.move(read, source, target.address, True)
            return
        cdef gc_address packed = source
        if overlaps or not read.data.is_contiguous:
            packed = self.scratch(target.nbytes)
            self.move(read, source, packed, True)
        self.move(written, target.address, packed, False)

    cdef int move(self, Layout layout, gc_address base, gc_address packed, bint packs) except -1:
        cdef Fault fault
        cdef int result
        with nogil:
            result = queue_whole_array(
                self.context, self.stream, &layout.data, base, packed, not packs, &fault
            )
        if result < 0:
            raise driver_error(fault)
        return 0
