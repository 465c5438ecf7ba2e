"""Reads the buffers of collectives, by mpi4py's rules."""

cimport cython
from cpython.number cimport PyIndex_Check, PyNumber_Index
from libc.limits cimport INT_MAX, INT_MIN
from libc.stdint cimport uintptr_t
from libc.stdlib cimport calloc, free
from libc.string cimport memcpy

from gpucomm._arrays.api cimport AS_MESSAGE, FOR_WRITING, WITH_STREAM, WITHOUT_DRIVER, read_array
from gpucomm._driver.pointer cimport is_on_device
from gpucomm._kernels.layout cimport Layout
from gpucomm._message.buffer cimport LAYOUT_BYTES
from gpucomm._message.datatypes cimport (
    check_unit, facts_of, facts_of_typecode, infer_facts, is_stand_in, reaches_device,
)
from gpucomm._message.message cimport (
    Message, check_view_form, displaced_bytes, infer_count, is_view, lay_out_on_device,
    layout_of_view, lies_within, multiply_overflows, own_copy, read_number, split_list,
)
from gpucomm._mpi.table cimport mpi

from mpi4py import MPI

from gpucomm._base.errors import BufferTypeError, BufferValueError, UnsupportedError

cdef type Datatype = MPI.Datatype, RawPointer = MPI.buffer
cdef object BOTTOM = MPI.BOTTOM
cdef uintptr_t BOTTOM_ADDRESS = int(MPI.BOTTOM)
# Most MPIs have no such type. mpi4py then has a null one, which only its identity tells apart.
cdef object BFLOAT16 = getattr(MPI, "BFLOAT16_T", None)
cdef object FLOAT16 = getattr(MPI, "FLOAT16_T", None)  # both came with mpi4py 4.1


@cython.final
@cython.no_gc
@cython.freelist(16)
cdef class Argument:
    def __dealloc__(self):
        free(self.arrays)

    cdef int hold_datatypes(self) except -1:
        # MPI keeps a type for as long as another is made from it. The program's own handle stays
        # in use, because a user-defined operation is told which type it is given.
        if self.derived_types is not None:
            keep(self, [own_copy(datatype) for datatype in self.derived_types])
            self.derived_types = None
        return 0

    cdef bint has_stand_in_type(self) except -1:
        is_inferred = self.facts is not None and self.datatype is None
        return self.names_null_type or is_inferred and is_stand_in(self.array, self.facts)

    cdef bint is_bundle(self) noexcept:
        return self.array is not None and self.array.members is not None


cdef int keep(Argument argument, object value) except -1:
    if argument.kept is None:
        argument.kept = []
    argument.kept.append(value)
    return 0


cdef inline char *address_of(Argument argument) noexcept:
    return <char *>(BOTTOM_ADDRESS if argument.array is None else argument.array.address)


cdef inline int64_t length_of(Argument argument) noexcept:
    return 0 if argument.array is None else argument.array.nbytes


cdef int read_source(Argument argument, object source) except -1:
    if source is not None and source is not BOTTOM:
        argument.array = read_array(source, argument.purpose | AS_MESSAGE)
        argument.side.stream = argument.array.stream
    argument.side.operand.address = <uintptr_t>address_of(argument)
    return 0


cdef Facts read_datatype(Argument argument, object datatype):
    cdef Facts facts
    if datatype is None and argument.array is not None:
        return infer_facts(argument.array)
    if not isinstance(datatype, Datatype):
        return facts_of_typecode(datatype)
    facts = facts_of(datatype)
    if facts.is_null and (datatype is BFLOAT16 or datatype is FLOAT16):
        argument.names_null_type = True
        return facts_of(MPI.UINT16_T)
    if facts.is_derived:
        if argument.derived_types is None:
            argument.derived_types = []
        argument.derived_types.append(datatype)
    return facts


cdef int refuse_overrun(Argument argument, int64_t offset, int64_t count) except -1:
    raise BufferValueError(
        f"{count} items at byte {offset} are past the buffer, which holds "
        f"{length_of(argument)} bytes"
    )


cdef int note_device_block(Argument argument, Block *block) except -1:
    cdef Side *side = &argument.side
    if not is_on_device(&side.memory):
        side.memory = block.memory
    elif side.memory.device != block.memory.device or side.memory.context != block.memory.context:
        raise UnsupportedError("the buffer has blocks on several GPUs, or in several contexts")
    side.suits_mpi = False
    return 0


cdef int lay_out_typed(
    Argument argument, Block *block, int64_t count, Facts facts, object datatype,
) except -1:
    cdef Message message = Message.__new__(Message)
    message.datatype = datatype
    message.buffer.address, message.buffer.memory = block.address, block.memory
    message.buffer.count, message.buffer.size = count, block.size
    lay_out_on_device(message, facts, argument.purpose & WITH_STREAM)
    block.address, block.memory = message.buffer.address, message.buffer.memory
    block.layout = message.buffer.scattered
    if argument.side.stream == NULL:
        argument.side.stream = message.buffer.stream
    return keep(argument, message.layout)


cdef int place(
    Argument argument, Block *block, int64_t offset, int64_t count, Facts facts, object named,
) except -1:
    """Fills in the block of `count` items that lie `offset` bytes into the buffer."""
    cdef Description array = argument.array
    cdef int64_t length = length_of(argument)
    cdef Layout layout
    if count and facts.is_null:
        raise MPI.Exception(MPI.ERR_TYPE)
    if multiply_overflows(count, facts.size, &block.size):
        raise BufferValueError(f"the count {count} is too large for any buffer")
    if block.size == 0:
        return 0
    if argument.purpose & WITHOUT_DRIVER:
        argument.side.suits_mpi = False
        return 0
    cdef bint is_within = 0 <= offset <= length and lies_within(facts, count, length - offset)
    datatype = named if facts.is_derived else facts.datatype
    block.address = <char *>(<uintptr_t>address_of(argument) + offset)
    if array is not None:
        block.memory = array.memory

    if is_view(array) or argument.is_bundle():
        check_view_form(array, facts, None)
    if is_view(array):
        if not is_within:
            refuse_overrun(argument, offset, count)
        layout = layout_of_view(array, argument.purpose & FOR_WRITING)
        block.address, block.layout, block.offset = address_of(argument), &layout.data, offset
        argument.side.suits_mpi = False
        keep(argument, layout)
    elif is_on_device(&block.memory):
        if not (is_within or facts.is_derived or isinstance(array.owner, RawPointer)):
            refuse_overrun(argument, offset, count)
        if not is_within or facts.layout != LAYOUT_BYTES:
            lay_out_typed(argument, block, count, facts, datatype)
    elif not is_within and reaches_device(datatype, facts, <uintptr_t>block.address, count):
        lay_out_typed(argument, block, count, facts, datatype)
    elif facts.layout != LAYOUT_BYTES:
        block.count, block.datatype, block.packing = count, facts.handle, facts.layout
    argument.side.is_scattered |= block.layout != NULL
    return note_device_block(argument, block) if is_on_device(&block.memory) else 0


cdef int parse_equal(Argument argument, source, count, displacement, int blocks) except -1:
    cdef Side *side = &argument.side
    cdef Facts facts = argument.facts
    cdef int64_t length = length_of(argument), offset = 0, items, total = 0
    if displacement is not None:
        offset = displaced_bytes(displacement, facts, length)
    if count is not None:
        items = read_number(count, "count")
        if items and source is None:
            raise BufferValueError(f"the buffer is None, but the count is {items}")
    else:
        items = infer_count(facts, length - offset)
        if blocks > 1:
            if items % blocks:
                raise BufferValueError(
                    f"cannot infer the count: the buffer's {items} items are not a multiple of "
                    f"its {blocks} blocks"
                )
            items //= blocks
    if multiply_overflows(items, blocks, &total):
        raise BufferValueError(f"the count {items} is too large for any buffer")
    if argument.peers != NULL:
        return place_apart(argument, offset, items, blocks)
    side.blocks = &argument.only_block
    place(argument, side.blocks, offset, total, facts, argument.datatype)
    side.block_size = items * facts.size if blocks else 0
    side.operand.address += offset
    side.operand.count, side.operand.datatype = items, facts.handle
    side.suits_mpi &= items <= INT_MAX
    return 0


# The arrays of a v or w form, all in one allocation.
cdef struct Vectors:
    int64_t *counts
    int64_t *displacements
    char *datatypes
    int *narrow_counts
    int *narrow_displacements


cdef int make_vectors(Argument argument, int blocks, Vectors *vectors) except -1:
    cdef Side *side = &argument.side
    argument.arrays = calloc(blocks + 1, sizeof(Block) + 3 * sizeof(int64_t) + 2 * sizeof(int))
    if argument.arrays == NULL:
        raise MemoryError
    side.blocks = <Block *>argument.arrays
    vectors.counts = <int64_t *>(side.blocks + blocks)
    vectors.displacements = vectors.counts + blocks
    vectors.datatypes = <char *>(vectors.displacements + blocks)
    vectors.narrow_counts = <int *>(vectors.displacements + 2 * blocks)
    vectors.narrow_displacements = vectors.narrow_counts + blocks
    side.operand.count = <uintptr_t>vectors.narrow_counts
    side.operand.displacements = <uintptr_t>vectors.narrow_displacements
    return 0


cdef int place_apart(Argument argument, int64_t offset, int64_t items, int blocks) except -1:
    cdef Vectors vectors
    cdef int index
    make_vectors(argument, blocks, &vectors)
    argument.side.form = FORM_V
    for index in range(blocks):
        vectors.counts[index] = items
        vectors.displacements[index] = offset + <object>index * items * argument.facts.extent
        place_vector(argument, &vectors, index, 1, argument.facts, argument.datatype)
    return 0


cdef int read_integers(object sequence, int length, int64_t *numbers) except -1:
    cdef int index
    if len(sequence) != length:
        raise BufferValueError(f"expected {length} counts or displacements, got {len(sequence)}")
    for index in range(length):
        numbers[index] = PyNumber_Index(sequence[index])
    return 0


cdef int place_vector(
    Argument argument, Vectors *vectors, int index, int64_t unit, Facts facts, object named,
) except -1:
    cdef int64_t count = vectors.counts[index], displacement = vectors.displacements[index]
    cdef int64_t offset = 0
    if argument.peers != NULL and argument.peers[index] == mpi.proc_null:
        return 0
    if count < 0:
        raise MPI.Exception(MPI.ERR_COUNT)
    if multiply_overflows(displacement, unit, &offset):
        raise BufferValueError(f"the displacement {displacement} is too large for any buffer")
    place(argument, &argument.side.blocks[index], offset, count, facts, named)
    vectors.narrow_counts[index], vectors.narrow_displacements[index] = count, displacement
    argument.side.suits_mpi &= count <= INT_MAX and INT_MIN <= displacement <= INT_MAX
    return 0


cdef inline bint is_integer(object value):
    return PyIndex_Check(value) and not getattr(value, "ndim", 0)


cdef int parse_v(Argument argument, counts, displacements, int blocks) except -1:
    cdef Vectors vectors
    cdef Facts facts = argument.facts
    cdef int64_t number
    cdef int index
    make_vectors(argument, blocks, &vectors)
    if counts is None:
        number = infer_count(facts, length_of(argument))
        for index in range(blocks):
            vectors.counts[index] = number // blocks + (number % blocks > index)
    elif is_integer(counts):
        for index in range(blocks):
            vectors.counts[index] = PyNumber_Index(counts)
    else:
        read_integers(counts, blocks, vectors.counts)
    if displacements is None:
        for index in range(1, blocks):
            vectors.displacements[index] = (
                <uintptr_t>vectors.displacements[index - 1] + vectors.counts[index - 1]
            )
    elif is_integer(displacements):
        for index in range(blocks):
            vectors.displacements[index] = index * PyNumber_Index(displacements)
    else:
        read_integers(displacements, blocks, vectors.displacements)
    for index in range(blocks):
        place_vector(argument, &vectors, index, facts.extent, facts, argument.datatype)
    argument.side.operand.datatype = facts.handle
    return 0


cdef int parse_w(Argument argument, spec, int blocks) except -1:
    cdef Vectors vectors
    cdef Facts facts
    cdef int index
    counts = displacements = None
    if len(spec) == 2:
        source, datatypes = spec
    elif len(spec) == 3:
        source, (counts, displacements), datatypes = spec
    elif len(spec) == 4:
        source, counts, displacements, datatypes = spec
    else:
        raise BufferValueError(f"a message list has 2 to 4 items, not {len(spec)}")
    read_source(argument, source)
    make_vectors(argument, blocks, &vectors)
    if argument.array is None and (counts is None or displacements is None):
        raise BufferValueError("BOTTOM needs counts and displacements")
    if counts is None and displacements is None:
        counts, displacements = [1] * blocks, [0] * blocks
    read_integers(counts, blocks, vectors.counts)
    read_integers(displacements, blocks, vectors.displacements)
    if len(datatypes) != blocks:
        raise BufferValueError(f"expected {blocks} datatypes, got {len(datatypes)}")
    for index in range(blocks):
        datatype = datatypes[index]
        if not isinstance(datatype, Datatype):
            raise BufferTypeError(f"expected an MPI datatype, not {datatype!r}")
        facts = read_datatype(argument, datatype)
        place_vector(argument, &vectors, index, 1, facts, datatype)
        memcpy(vectors.datatypes + index * mpi.datatype_size, &facts.handle, mpi.datatype_size)
    argument.side.operand.datatype = <uintptr_t>vectors.datatypes
    return 0


cdef int parse_typed_once(Argument argument, spec, Form form, int blocks) except -1:
    source = spec
    count = displacement = datatype = None
    if spec is None or isinstance(spec, (list, tuple)):
        source, count, displacement, datatype = split_list(spec, form == FORM_V)
    read_source(argument, source)
    argument.facts, argument.datatype = read_datatype(argument, datatype), datatype
    if datatype is None and (count is not None or displacement is not None):
        check_unit(argument.array, argument.facts)
    if form == FORM_V:
        return parse_v(argument, count, displacement, blocks)
    return parse_equal(argument, source, count, displacement, blocks)


cdef Argument parse_blocks(object spec, Form form, int block_count, const int *peers, int purpose):
    cdef Argument argument = Argument.__new__(Argument)
    cdef Side *side = &argument.side
    argument.purpose, argument.peers = purpose, peers
    side.form, side.block_count, side.suits_mpi = form, block_count, True
    if form == FORM_W:
        parse_w(argument, spec, block_count)
    else:
        parse_typed_once(argument, spec, form, block_count)
    if argument.array is not None and not is_on_device(&side.memory):
        side.memory = argument.array.memory
        if is_on_device(&side.memory):
            # No byte of it is used. MPI gets a harmless address, which no other buffer has.
            side.memory, side.stream = argument.only_block.memory, NULL
            side.operand.address = <uintptr_t>side
    return argument
