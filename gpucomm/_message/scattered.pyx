"""Messages that are not one run of bytes: strided views, and datatypes on device memory."""

cimport cython
from libc.stdint cimport int64_t, uint64_t, uintptr_t

from gpucomm._driver.pointer cimport Memory, is_on_device
from gpucomm._driver.table cimport GC_STREAM_LEGACY
from gpucomm._message.message cimport LAYOUT_BYTES, LAYOUT_UNIFORM, Buffer

from mpi4py import MPI

from gpucomm._base.errors import BufferAccessError, BufferValueError, UnsupportedError
from gpucomm._message.allocations import device_allocations
from gpucomm._message.flattening import layout_of
from gpucomm._message.views import may_overlap, view_datatype, view_layout, would_scramble

cdef enum:
    MAX_VIEWS = 1024

cdef object BYTE = MPI.BYTE
cdef uintptr_t BYTE_HANDLE = BYTE.handle


# What all views of one shape, strides and item size have in common.
@cython.final
@cython.internal
cdef class Geometry:
    cdef Layout layout
    cdef bint can_receive  # false until it has been checked
    cdef object datatype  # for the host, the latest one made
    cdef uintptr_t datatype_handle
    cdef int64_t datatype_size


cdef dict geometries = {}


cdef bint is_fortran(Description array) noexcept:
    """Whether its strides grow from axis to axis. A broadcast axis has no say."""
    cdef uint64_t step, previous = 0
    cdef bint grows = False
    cdef int axis
    for axis in range(array.ndim):
        step = array.steps[axis] if array.steps[axis] > 0 else -<uint64_t>array.steps[axis]
        if array.lengths[axis] > 1 and step:
            if step < previous:
                return False
            grows |= 0 < previous < step
            previous = step
    return grows


cdef int refuse_mixed_orders(Description sent, Description received) except -1:
    if not (is_view(sent) or is_view(received)) or sent.nbytes == 0 or received.nbytes == 0:
        return 0  # as in mpi4py, memory order is then the rule
    cdef bint sent_is_fortran = is_fortran(sent), received_is_fortran = is_fortran(received)
    if (sent_is_fortran or received_is_fortran) and would_scramble(
        (sent.shape, sent_is_fortran), (received.shape, received_is_fortran)
    ):
        orders = ["Fortran" if it else "C" for it in (sent_is_fortran, received_is_fortran)]
        raise BufferAccessError(
            f"the send buffer (shape {sent.shape}) travels in {orders[0]} order and the receive "
            f"buffer (shape {received.shape}) in {orders[1]} order, so elements would change "
            "places: use a copy in C order of each that is in Fortran order"
        )
    return 0


cdef Geometry geometry_of(Description array):
    # The steps follow the lengths in memory.
    key = ((<char *>array.lengths)[:2 * array.ndim * sizeof(int64_t)], array.element.itemsize)
    cdef Geometry geometry = <Geometry>geometries.get(key)
    if geometry is None:
        geometry = Geometry.__new__(Geometry)
        geometry.layout = view_layout(
            array.shape, array.strides, array.element.itemsize, is_fortran(array)
        )
        if len(geometries) >= MAX_VIEWS:
            geometries.clear()
        geometries[key] = geometry
    return geometry


cdef Geometry usable_geometry(Description array, bint writable):
    cdef Geometry geometry = geometry_of(array)
    if writable and not geometry.can_receive:
        if may_overlap(geometry.layout):
            raise BufferAccessError(
                f"cannot receive into a view that overlaps itself (shape {array.shape}, strides "
                f"{array.strides}): receive into a contiguous array, and assign from that"
            )
        geometry.can_receive = True
    return geometry


cdef Layout layout_of_view(Description array, bint writable):
    return usable_geometry(array, writable).layout


cdef int lay_out_view(Message message, Description array, bint writable) except -1:
    cdef Buffer *buffer = &message.buffer
    cdef Geometry geometry = usable_geometry(array, writable)
    if is_on_device(&buffer.memory):
        message.layout = geometry.layout
        buffer.scattered = &geometry.layout.data
        return 0
    if geometry.datatype_size == buffer.size:
        datatype, buffer.datatype = geometry.datatype, geometry.datatype_handle
    else:
        datatype = view_datatype(geometry.layout, buffer.size)
        buffer.datatype = datatype.handle
        stale = geometry.datatype  # freeing it lets other threads in, so that comes last
        geometry.datatype, geometry.datatype_handle = datatype, buffer.datatype
        geometry.datatype_size = buffer.size
        del stale
    message.datatype = datatype
    message.owns_datatype = True
    buffer.count = 1
    buffer.layout = LAYOUT_UNIFORM
    return 0


cdef Layout layout_of_items(object datatype, Facts facts, int64_t count):
    try:
        if facts.item_layout is None:
            facts.item_layout = layout_of(datatype)
        return (<Layout>facts.item_layout).repeated(count, facts.extent)
    except OverflowError:
        raise BufferValueError(f"{count} items of the datatype are too large to exist") from None


cdef int check_allocation(const Buffer *buffer, Layout layout) except -1:
    cdef const Memory *memory = &buffer.memory
    cdef int64_t before = <uintptr_t>buffer.address - memory.base
    if memory.size and (
        layout.data.low < -before or layout.data.high > <int64_t>memory.size - before
    ):
        address = <object><uintptr_t>buffer.address
        raise BufferValueError(
            f"the datatype reaches [{address + layout.low:#x}, {address + layout.high:#x}), past "
            f"the buffer's allocation of {memory.size} bytes at {memory.base:#x}; to span several "
            "allocations, use MPI.BOTTOM"
        )
    return 0


cdef int find_memory(Buffer *buffer, Layout layout) except -1:
    """Returns the number of allocations."""
    cdef Description found
    allocations = device_allocations(layout, <uintptr_t>buffer.address)
    buffer.memory = (<Description>allocations[0]).memory
    for found in allocations:
        if buffer.memory.context == NULL and found.memory.device == buffer.memory.device:
            buffer.memory = found.memory
        if found.memory.device != buffer.memory.device or (
            found.memory.context != NULL and found.memory.context != buffer.memory.context
        ):
            raise UnsupportedError(
                "the datatype has blocks in the device memory of several GPUs or contexts: "
                "send one message for each"
            )
    return len(allocations)


cdef int lay_out_on_device(Message message, Facts facts, bint ordered) except -1:
    cdef Buffer *buffer = &message.buffer
    cdef Layout layout = layout_of_items(message.datatype, facts, buffer.count)
    cdef int allocations = 1
    if layout.data.size != buffer.size:
        raise UnsupportedError(
            f"cannot decode the datatype for device memory: MPI counts {buffer.size} bytes, "
            f"and its description has {layout.data.size}"
        )
    if is_on_device(&buffer.memory):
        check_allocation(buffer, layout)
    else:
        allocations = find_memory(buffer, layout)
        buffer.stream = GC_STREAM_LEGACY if ordered else NULL
    if layout.data.is_contiguous and allocations == 1:
        buffer.address += layout.data.offset
    else:
        message.layout = layout
        buffer.scattered = &layout.data
    # MPI never sees the type, so the program may free it at any time.
    message.datatype = BYTE
    buffer.count, buffer.datatype, buffer.layout = buffer.size, BYTE_HANDLE, LAYOUT_BYTES
    return 0
