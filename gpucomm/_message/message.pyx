"""Reads mpi4py's message forms, by mpi4py's rules."""

cimport cython
from libc.string cimport memset

from gpucomm._arrays.description cimport Description
from gpucomm._arrays.protocols cimport FOR_WRITING, WITH_STREAM, read_array
from gpucomm._driver.pointer cimport is_on_device
from gpucomm._message.datatypes cimport (
    Facts, check_unit, facts_of, facts_of_typecode, infer_facts, reaches_device,
)
from gpucomm._message.forms cimport (
    check_view_form, displaced_bytes, infer_count, lies_within, multiply_overflows, own_copy,
    read_number, split_list,
)
from gpucomm._message.scattered cimport lay_out_on_device, lay_out_view

from mpi4py import MPI

from gpucomm._base.errors import BufferValueError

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
        message.owner = array = read_array(source, purpose)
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

    if is_view:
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
