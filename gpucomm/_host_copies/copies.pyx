"""A device buffer's bytes on the host, as a message that has the same type signature."""

cimport cython
from libc.stdint cimport uintptr_t

from gpucomm._arrays.api cimport FOR_WRITING, WITH_STREAM
from gpucomm._driver.context cimport (
    DEVICE_STREAM, DOWNLOAD_STREAM, UPLOAD_STREAM, enter, internal_stream, leave, relax_capture,
    restore_capture,
)
from gpucomm._driver.devices cimport context_of, wait_for_stream
from gpucomm._driver.pointer cimport is_on_device
from gpucomm._driver.table cimport cu, driver_error, failed, gc_stream
from gpucomm._kernels.pack cimport queue_pack_range, queue_unpack_range
from gpucomm._memory.api cimport borrow
from gpucomm._message.blocks cimport FORM_EQUAL, FORM_V, FORM_W, Block, parse_blocks, stored_blocks
from gpucomm._message.buffer cimport LAYOUT_BYTES
from gpucomm._message.datatypes cimport Facts, facts_of
from gpucomm._message.message cimport own_copy
from gpucomm._p2p.api cimport peek_on_host, unpack_on_host

import itertools

import numpy as np
from mpi4py import MPI

from gpucomm._base.errors import BufferTypeError, BufferValueError, UnsupportedError
from gpucomm._host_copies.datatypes import compact
from gpucomm._mpi import workarounds

cdef int64_t LARGEST_SCRATCH = 16 << 20
cdef dict FORMS = {"": <int>FORM_EQUAL, "v": <int>FORM_V, "w": <int>FORM_W}
cdef tuple LACKING_ARITHMETIC = (
    (getattr(MPI, "FLOAT16_T", None),) if workarounds.FLOAT16_ARITHMETIC_ABORTS else ()
)


cdef int queue_between(
    Context *context, gc_stream stream, const Block *block, int64_t start, int64_t size,
    gc_address packed, bint into_block, Fault *fault,
) noexcept nogil:
    """Some of a block's bytes, to or from contiguous device memory."""
    cdef gc_address address = <uintptr_t>block.address
    if block.layout == NULL:
        return -failed(
            cu.copy_on_device(address + start, packed, size, stream) if into_block
            else cu.copy_on_device(packed, address + start, size, stream),
            "cuMemcpyDtoDAsync", fault,
        )
    start += block.offset
    if into_block:
        return queue_unpack_range(
            context, stream, block.layout, address, packed, start, size, fault
        )
    return queue_pack_range(context, stream, block.layout, address, packed, start, size, fault)


cdef int queue_across(
    gc_stream stream, gc_address device, char *host, int64_t size, bint to_device, Fault *fault,
) noexcept nogil:
    if to_device:
        return -failed(cu.copy_to_device(device, host, size, stream), "cuMemcpyHtoDAsync", fault)
    return -failed(cu.copy_to_host(host, device, size, stream), "cuMemcpyDtoHAsync", fault)


cdef int queue_block(
    const Copying *copying, gc_stream stream, const Block *block, char *host, int64_t size,
    bint to_device, Fault *fault,
) noexcept nogil:
    cdef Context *context = <Context *>copying.context
    cdef gc_address scratch = copying.scratch
    cdef int64_t start = 0, part
    if block.layout == NULL:
        return queue_across(stream, <uintptr_t>block.address, host, size, to_device, fault)
    while start < size:
        part = min(size - start, LARGEST_SCRATCH)
        if (
            to_device and queue_across(stream, scratch, host + start, part, True, fault) < 0
            or queue_between(context, stream, block, start, part, scratch, to_device, fault) < 0
            or not to_device and queue_across(stream, scratch, host + start, part, False, fault) < 0
        ):
            return -1
        start += part
    return 0


cdef int finish(gc_stream stream, int result, Fault *fault) noexcept nogil:
    """After a failure too, and twice if need be, since the memory is about to be freed."""
    cdef Fault later
    if stream == NULL:
        return -1
    if not failed(cu.stream_synchronize(stream), "cuStreamSynchronize", &later):
        return result
    if result == 0:
        fault[0] = later
    cu.stream_synchronize(stream)
    return -1


cdef int copy_blocks(
    const Copying *copying, bint to_device, int64_t size, Fault *fault,
) noexcept nogil:
    cdef Context *context = <Context *>copying.context
    cdef const Block *block
    cdef gc_stream stream = NULL
    cdef int64_t start = 0, part
    cdef int index, result = 0
    if size == 0:
        return 0
    cdef int mode = relax_capture(), entered = enter(context, fault)
    if entered >= 0:
        stream = internal_stream(context, UPLOAD_STREAM if to_device else DOWNLOAD_STREAM, fault)
    for index in range(0 if stream == NULL else stored_blocks(copying.side)):
        block = &copying.side.blocks[index]
        if result == 0 and (part := min(block.size, size - start)) > 0:
            result = queue_block(
                copying, stream, block, copying.packed + start, part, to_device, fault
            )
            start += part
    result = finish(stream, result, fault)
    leave(entered)
    restore_capture(mode)
    return result


cdef int repack(const Copying *copying, int64_t size, Fault *fault) noexcept nogil:
    if size == 0 or copying.expanded.size == 0:
        return 0
    return peek_on_host(&copying.expanded, copying.packed, size, fault)


cdef object error_of(const Fault *fault):
    return MPI.Exception(fault.code) if fault.call == NULL else driver_error(fault[0])


cdef Context *await_stream(Argument argument) except? NULL:
    """Its context, which is NULL if it has no bytes on a device."""
    if not is_on_device(&argument.side.memory):
        return NULL
    cdef Context *context = context_of(&argument.side.memory)
    if argument.side.stream != NULL:
        wait_for_stream(argument.side.stream, context)
    return context


cdef object compacted(datatype, bint keeps_pairs):
    cdef Facts facts = facts_of(datatype)
    if facts.is_null:  # with no bytes, or one of the 16-bit floats
        return MPI.UINT16_T
    return datatype if facts.layout == LAYOUT_BYTES else compact(datatype, keeps_pairs)


@cython.final
cdef class HostCopy:
    """`spec` is for mpi4py, in the place of the one given, and is valid while this lives.

    `form` is "v" or "w" for those of collectives. `op` is what MPI will combine the items with; a
    program's own sees the datatype that it was given. Making one waits for the array's stream.
    `written` is how many bytes `upload` copies back: at first all, or none unless `is_written`.
    """

    def __init__(self, spec, bint is_written, str form="", int blocks=1, op=None):
        self.parsing = (spec, FORMS[form], blocks, WITH_STREAM | FOR_WRITING * is_written)
        self.parse()
        cdef Argument argument = self.argument
        self.written = self.copying.size if is_written else 0
        packed = np.empty(self.copying.size, np.uint8)
        self.kept = [packed]
        self.copying.packed = <char *><uintptr_t>packed.ctypes.data
        memory = MPI.buffer.fromaddress(<uintptr_t>self.copying.packed, self.copying.size)
        sizes = [argument.side.blocks[index].size for index in range(stored_blocks(&argument.side))]
        if form == "w":
            datatypes = [compacted(datatype, False) for datatype in spec[-1]]
            counts = [size and size // it.size for size, it in zip(sizes, datatypes)]
            self.spec = [memory, counts, [0, *itertools.accumulate(sizes)][:-1], datatypes]
            return
        is_own_op = isinstance(op, MPI.Op) and not op.is_predefined
        computes = not is_own_op and op not in (None, MPI.REPLACE, MPI.NO_OP)
        datatype = self.given_items[1]
        if computes and (argument.has_stand_in_type() or datatype in LACKING_ARITHMETIC):
            raise BufferTypeError(
                "cannot reduce these elements, for which this MPI has no arithmetic: convert the "
                "array, name a datatype, or define an operation"
            )
        if not is_own_op:
            datatype = compacted(datatype, op is not None)
        if self.copying.size and (
            datatype.extent != datatype.size or is_own_op and argument.facts.is_derived
        ):
            memory = self.make_room(datatype, self.copying.size // datatype.size)
        if form == "v":
            counts = [size and size // datatype.size for size in sizes]
            self.spec = [memory, counts, [0, *itertools.accumulate(counts)][:-1], datatype]
        else:
            self.spec = [memory, argument.side.operand.count, datatype]

    cdef int parse(self) except -1:
        spec, form, blocks, purpose = self.parsing
        cdef Argument argument = parse_blocks(spec, form, blocks, NULL, purpose)
        cdef const Block *block
        cdef int64_t size = 0
        cdef int index
        for index in range(stored_blocks(&argument.side)):
            block = &argument.side.blocks[index]
            if block.size and not is_on_device(&block.memory):
                raise UnsupportedError("the buffer has blocks both on the host and on a device")
            size += block.size
        if self.argument is not None and size != self.copying.size:
            raise BufferValueError("the array's size has changed since its request was made")
        self.copying.context = await_stream(argument)
        self.argument, self.copying.side, self.copying.size = argument, &argument.side, size
        if argument.side.is_scattered:
            self.scratch = borrow(self.copying.context, min(size, LARGEST_SCRATCH))
            self.copying.scratch = self.scratch.address
        return 0

    cdef object make_room(self, datatype, int64_t count):
        """For items that keep their gaps. Pages that none of them touches take no memory."""
        last = (count - 1) * datatype.extent
        low, high = datatype.true_lb + min(last, 0), datatype.true_ub + max(last, 0)
        room, own = np.zeros(high - low, np.uint8), own_copy(datatype)
        self.kept += [room, own]
        cdef Buffer *expanded = &self.copying.expanded
        expanded.address = <char *><uintptr_t>((room.ctypes.data - low) % 2**64)
        expanded.count, expanded.datatype, expanded.size = count, own.handle, self.copying.size
        expanded.layout = facts_of(own).layout
        return MPI.buffer.fromaddress(<uintptr_t>expanded.address, count * max(datatype.extent, 0))

    @property
    def size(self) -> int:
        return self.copying.size

    @property
    def given_items(self) -> tuple[int, MPI.Datatype]:
        """The count and the datatype that the program has named, or that its array has."""
        cdef Argument argument = self.argument
        datatype = argument.datatype if argument.facts.is_derived else argument.facts.datatype
        return argument.side.operand.count, datatype

    def wait_for(self, stream: int) -> None:
        """For a stream besides the array's."""
        if self.copying.context != NULL:
            wait_for_stream(<gc_stream><uintptr_t>stream, self.copying.context)

    def read_anew(self) -> None:
        """For a persistent request's start. It waits for the array's present stream."""
        self.parse()

    def download(self) -> None:
        cdef Copying *copying = &self.copying
        cdef Fault fault
        cdef int result
        with nogil:
            result = copy_blocks(copying, False, copying.size, &fault)
            if result == 0 and copying.expanded.size:
                result = unpack_on_host(&copying.expanded, copying.packed, copying.size, &fault)
        if self.written == 0:
            self.scratch = None
        if result < 0:
            raise error_of(&fault)

    def upload(self) -> None:
        cdef Fault fault
        cdef int64_t size = min(self.written, self.copying.size)
        cdef int result
        with nogil:
            result = repack(&self.copying, size, &fault)
            result = result or copy_blocks(&self.copying, True, size, &fault)
        if result < 0:
            raise error_of(&fault)


def pack_on_device(typed, flat, bint is_unpacking) -> bool:
    """Moves a message's bytes to or from as many others. False unless both are in one context."""
    cdef Argument items = parse_blocks(
        typed, FORM_EQUAL, 1, NULL, WITH_STREAM | FOR_WRITING * is_unpacking
    )
    cdef Argument packed = parse_blocks(
        flat, FORM_EQUAL, 1, NULL, WITH_STREAM | FOR_WRITING * (not is_unpacking)
    )
    cdef Context *context = await_stream(items)
    cdef const Block *block = packed.side.blocks
    cdef Fault fault
    cdef gc_stream stream = NULL
    cdef int mode, entered, result = -1
    if context == NULL or await_stream(packed) != context or block.layout != NULL:
        return False
    with nogil:
        mode, entered = relax_capture(), enter(context, &fault)
        if entered >= 0 and (stream := internal_stream(context, DEVICE_STREAM, &fault)) != NULL:
            result = queue_between(
                context, stream, items.side.blocks, 0, block.size, <uintptr_t>block.address,
                is_unpacking, &fault,
            )
        result = finish(stream, result, &fault)
        leave(entered)
        restore_capture(mode)
    if result < 0:
        raise driver_error(fault)
    return True
