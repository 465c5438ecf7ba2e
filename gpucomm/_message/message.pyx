"""Reads mpi4py's message forms, by mpi4py's rules."""

cimport cython
from cpython.number cimport PyNumber_Index
from libc.stdint cimport uint64_t, uintptr_t
from libc.string cimport memset

from gpucomm._arrays.api cimport AS_MESSAGE, FOR_WRITING, WITH_STREAM, read_array
from gpucomm._driver.pointer cimport Memory, is_on_device
from gpucomm._driver.table cimport GC_STREAM_LEGACY
from gpucomm._message.buffer cimport LAYOUT_BYTES, LAYOUT_UNIFORM
from gpucomm._message.datatypes cimport (
    check_unit, facts_of, facts_of_typecode, infer_facts, reaches_device,
)
from gpucomm._mpi.table cimport mpi

from mpi4py import MPI

from gpucomm._base import resources
from gpucomm._base.errors import (
    BufferAccessError, BufferTypeError, BufferValueError, UnsupportedError,
)
from gpucomm._message.allocations import device_allocations
from gpucomm._message.flattening import layout_of
from gpucomm._message.views import (
    OwnedDatatype, bundle_layout, may_overlap, view_datatype, view_layout, would_scramble,
)

cdef type Datatype = MPI.Datatype
cdef object BOTTOM = MPI.BOTTOM
cdef uintptr_t BOTTOM_ADDRESS = int(MPI.BOTTOM)


@cython.no_gc
@cython.freelist(32)
cdef class Message:
    pass


cdef int check_reach(Message message, Facts facts, int64_t length, bint ordered) except -1:
    """For a message that has bytes, with `length` bytes of buffer at its address."""
    cdef Buffer *buffer = &message.buffer
    cdef bint on_device = is_on_device(&buffer.memory)
    if not lies_within(facts, buffer.count, length):
        if not facts.is_derived:
            raise BufferValueError(
                f"the count {buffer.count} is past the buffer: it holds {length} bytes, "
                f"and each item takes {facts.extent}"
            )
        # Legal, and so the blocks may be anywhere: this is how BOTTOM is used.
        on_device = on_device or reaches_device(
            message.datatype, facts, <uintptr_t>buffer.address, buffer.count)
    if on_device and facts.layout != LAYOUT_BYTES:
        lay_out_on_device(message, facts, ordered)
    return 0


cdef Message build(
    object source, object count, object displacement, object datatype, int purpose
):
    cdef Message message = Message.__new__(Message)
    cdef Buffer *buffer = &message.buffer
    cdef Description array = None
    cdef Facts facts
    cdef int64_t length = 0, offset
    cdef bint is_view = False

    if source is None or source is BOTTOM:
        buffer.address = <char *>BOTTOM_ADDRESS
    else:
        message.owner = array = read_array(source, purpose | AS_MESSAGE)
        is_view = not (array.c_contiguous or array.f_contiguous)
        buffer.address = <char *>array.address
        buffer.memory = array.memory
        buffer.stream = array.stream
        length = array.nbytes

    if datatype is None and array is not None:
        facts = infer_facts(array)
        if count is not None or displacement is not None:
            check_unit(array, facts)
        message.datatype = facts.datatype
    elif isinstance(datatype, Datatype):
        facts = facts_of(datatype)
        message.datatype = datatype
    else:
        facts = facts_of_typecode(datatype)
        message.datatype = facts.datatype
    buffer.datatype = facts.handle
    buffer.layout = facts.layout

    if is_view or array is not None and array.members is not None:
        check_view_form(array, facts, displacement)
    elif displacement is not None:
        offset = displaced_bytes(displacement, facts, length)
        buffer.address += offset
        length -= offset
    if count is None:
        buffer.count = infer_count(facts, length)
    else:
        buffer.count = read_number(count, "count")
        if buffer.count and source is None:
            raise BufferValueError(f"the buffer is None, but the count is {buffer.count}")
        if buffer.count and facts.is_null:
            raise MPI.Exception(MPI.ERR_TYPE)
    if multiply_overflows(buffer.count, facts.size, &buffer.size):
        raise BufferValueError(f"the count {buffer.count} is too large for any buffer")

    if buffer.size:
        check_reach(message, facts, length, purpose & WITH_STREAM)
        if is_view:
            lay_out_view(message, array, purpose & FOR_WRITING)
    else:
        if is_on_device(&buffer.memory):
            buffer.address = NULL
        memset(&buffer.memory, 0, sizeof(Memory))
        buffer.stream = NULL
    return message


cdef Message parse_message(object spec, bint writable, bint ordered):
    cdef int purpose = (FOR_WRITING if writable else 0) | (WITH_STREAM if ordered else 0)
    if spec is not None and not isinstance(spec, (list, tuple)):
        return build(spec, None, None, None, purpose)
    source, count, displacement, datatype = split_list(spec, False)
    return build(source, count, displacement, datatype, purpose)


cdef object lasting_spec(object spec):
    if not isinstance(spec, (list, tuple)):
        return spec
    items = [tuple(item) if isinstance(item, list) else item for item in spec]
    if isinstance(items[-1], Datatype) and facts_of(items[-1]).is_derived:
        items[-1] = own_copy(items[-1])
    return tuple(items)


cdef int hold_datatype(Message message) except -1:
    if message.buffer.layout != LAYOUT_BYTES and not message.owns_datatype:
        message.datatype = own_copy(message.datatype)
        message.buffer.datatype = message.datatype.handle
        message.owns_datatype = True
    return 0


def explain(spec, bint writable=False, bint ordered=True) -> dict[str, object]:
    """How a point-to-point message is read, for diagnosis. Its "message" keeps the memory."""
    cdef Message message = parse_message(spec, writable, ordered)
    cdef Buffer *buffer = &message.buffer
    return {
        "message": message,
        "address": <uintptr_t>buffer.address,
        "count": buffer.count,
        "datatype": message.datatype,
        "size": buffer.size,
        "layout": ("bytes", "uniform", "mixed")[<int>buffer.layout],
        "scattered": message.layout,
        "on_device": is_on_device(&buffer.memory),
        "stream": <uintptr_t>buffer.stream or None,
    }


# mpi4py's rules for the items of a message list, which messages and collectives share.


cdef tuple split_list(object spec, bint has_vectors):
    if spec is None:
        raise BufferTypeError("a message is an array, or a list that starts with one, not None")
    count = displacement = datatype = None
    cdef Py_ssize_t items = len(spec)
    if items == 2:
        source, count = spec
        if isinstance(count, Datatype) or isinstance(count, str):
            count, datatype = None, count
    elif items == 3:
        source, count, datatype = spec
    elif items == 4:
        source, count, displacement, datatype = spec
    else:
        raise BufferValueError(f"a message list has 2 to 4 items, not {items}")
    if items < 4 and (isinstance(count, tuple) or isinstance(count, list) and not has_vectors):
        if len(count) != 2:
            raise BufferValueError(f"expected (count, displacement), not {count!r}")
        count, displacement = count
    return source, count, displacement, datatype


cdef int64_t read_number(object number, str what) except -1:
    try:
        index = PyNumber_Index(number)
    except TypeError:
        raise BufferTypeError(f"the {what} must be an integer, not {number!r}") from None
    cdef int64_t value = index
    if value < 0:
        raise BufferValueError(f"the {what} is negative: {value}")
    return value


cdef int require_extent(Facts facts, str purpose) except -1:
    if facts.extent <= 0:
        fault = "is null" if facts.is_null else f"has extent {facts.extent}"
        raise BufferValueError(f"cannot {purpose}: the datatype {fault}")
    return 0


cdef int64_t displaced_bytes(object displacement, Facts facts, int64_t length) except -1:
    cdef int64_t items = read_number(displacement, "displacement")
    if items == 0:
        return 0
    require_extent(facts, "apply a displacement")
    if items > length // facts.extent:
        raise BufferValueError(
            f"the displacement {items} is past the buffer's {length // facts.extent} items"
        )
    return items * facts.extent


cdef int64_t infer_count(Facts facts, int64_t length) except -1:
    if length == 0:
        return 0
    require_extent(facts, "infer the count")
    cdef int64_t count = length // facts.extent
    if count * facts.extent != length:
        raise BufferValueError(
            f"cannot infer the count: the buffer's {length} bytes are not a multiple of the "
            f"datatype's extent, {facts.extent}"
        )
    return count


cdef bint lies_within(Facts facts, int64_t count, int64_t length) noexcept:
    cdef int64_t last = 0
    if facts.true_low < 0 or facts.extent < 0 or multiply_overflows(count - 1, facts.extent, &last):
        return False
    return last <= length - facts.true_high


cdef int check_view_form(Description array, Facts facts, object displacement) except -1:
    if facts.layout != LAYOUT_BYTES:
        problem, cure = "a derived datatype, or one with gaps,", "use it on the whole array"
    elif displacement is not None and read_number(displacement, "displacement"):
        problem, cure = "a displacement", "slice the view"
    else:
        return 0
    if array.members is not None:
        raise BufferAccessError(f"{problem} cannot apply to a bundle")
    raise BufferAccessError(
        f"{problem} cannot apply to a view that is not contiguous (shape {array.shape}, "
        f"strides {array.strides}): {cure} instead"
    )


cdef object own_copy(object datatype):
    # Unlike Dup, this runs none of the program's attribute callbacks. A constructor returns its
    # argument's class, which may free the handle when it is deleted.
    return OwnedDatatype(MPI.Datatype(datatype).Create_contiguous(1).Commit())


# Messages that are not one run of bytes: strided views, and datatypes on device memory.

cdef enum:
    MAX_VIEWS = 1024
    MAX_BUNDLES = 128  # each may have a table on the device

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


cdef dict geometries = {}, bundle_geometries = {}
resources.register_cache(bundle_geometries.clear)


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
    if sent.members is not None and received.members is not None:
        for one, other in zip(sent.members, received.members):
            refuse_mixed_orders(one, other)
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


cdef Geometry geometry_of_bundle(Description whole):
    cdef Description member
    cdef Geometry geometry
    parts = []
    for member in whole.members:
        if member.nbytes:
            parts.append(<int64_t>(member.address - whole.address))
            parts.append(geometry_of(member).layout if is_view(member) else member.nbytes)
    key = tuple(parts)
    if (geometry := <Geometry>bundle_geometries.get(key)) is None:
        geometry = Geometry.__new__(Geometry)
        geometry.layout = bundle_layout(parts[::2], parts[1::2])
        if len(bundle_geometries) >= MAX_BUNDLES:
            bundle_geometries.clear()
        bundle_geometries[key] = geometry
    return geometry


cdef Geometry usable_geometry(Description array, bint writable):
    cdef bint is_bundle = array.members is not None
    cdef Geometry geometry = geometry_of_bundle(array) if is_bundle else geometry_of(array)
    if writable and not geometry.can_receive:
        if is_bundle and may_overlap(geometry.layout):
            raise BufferAccessError(
                "cannot receive into a bundle whose arrays overlap: list each array once"
            )
        if not is_bundle and may_overlap(geometry.layout):
            raise BufferAccessError(
                f"cannot receive into a view that overlaps itself (shape {array.shape}, strides "
                f"{array.strides}): receive into a contiguous array, and assign from that"
            )
        geometry.can_receive = True
    return geometry


cdef Layout layout_of_view(Description array, bint writable):
    return usable_geometry(array, writable).layout


cdef int lay_out_view(Message message, Description array, bint writable) except -1:
    """Each finishes a message that has bytes, and whose count and size are set."""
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


# Messages in gpucomm's own host memory, which serve even when the driver has failed.

cdef Message host_bytes(object owner, char *address, Py_ssize_t size):
    cdef Message message = Message.__new__(Message)
    message.owner = owner
    message.buffer.address = address
    message.buffer.count = message.buffer.size = size
    message.buffer.datatype = mpi.byte
    message.buffer.layout = LAYOUT_BYTES
    return message


def scrap(Py_ssize_t size) -> object:
    """A host buffer for bytes that nobody will read."""
    memory = MPI.buffer.allocate(size)
    return host_bytes(memory, <char *><size_t>memory.address, size)
