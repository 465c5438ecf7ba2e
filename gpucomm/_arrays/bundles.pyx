"""Many arrays as one. Each call reads them anew, since their streams and memory may change."""

cimport cython
from libc.stdint cimport int64_t

from gpucomm._arrays.dlpack cimport consumer_stream
from gpucomm._driver.context cimport (
    Context, context_of_stream, leave, order_streams, relax_capture, restore_capture,
)
from gpucomm._driver.devices cimport context_of, make_current
from gpucomm._driver.pointer cimport Memory, is_on_device
from gpucomm._driver.table cimport (
    GC_CAPTURE_IMPLICIT, GC_NOT_READY, Fault, check, cu, driver_error, gc_result, gc_stream,
)

from gpucomm._base.errors import BufferTypeError, BufferValueError, UnsupportedError


@cython.final
cdef class Bundle:
    def __cinit__(self, tuple arrays not None):
        self.arrays = arrays

    def __repr__(self):
        return f"<gpucomm.bundle of {len(self.arrays)} arrays>"


cdef str place_of(const Memory *memory):
    return f"on device {memory.device}" if is_on_device(memory) else "in host memory"


cdef int check_place(Description whole, Description member, int first, int index) except -1:
    cdef const Memory *ours = &whole.memory
    cdef const Memory *theirs = &member.memory
    if is_on_device(ours) != is_on_device(theirs) or is_on_device(ours) and (
        ours.device != theirs.device
    ):
        raise BufferValueError(
            f"a bundle's arrays must be on one device, but number {first} is {place_of(ours)} and "
            f"number {index} is {place_of(theirs)}"
        )
    if is_on_device(ours) and NULL != ours.context != theirs.context != NULL:
        raise BufferValueError(
            f"a bundle's arrays must be in one CUDA context, and number {index} is in another"
        )
    return 0


cdef int wait_if_busy(Context *context, gc_stream waiting, gc_stream stream) except -1:
    cdef Fault fault
    cdef int capturing = 0
    cdef gc_result code = cu.stream_is_capturing(stream, &capturing)
    if capturing or code == GC_CAPTURE_IMPLICIT:
        raise UnsupportedError(
            "an array's stream is under CUDA graph capture, and a message cannot be part of a graph"
        )
    check(code, "cuStreamIsCapturing")
    if (code := cu.stream_query(stream)) != GC_NOT_READY:
        return check(code, "cuStreamQuery")
    cdef Context *home = context_of_stream(context, stream, &fault)
    if home == NULL or order_streams(context, waiting, home, stream, &fault) < 0:
        raise driver_error(fault)
    return 0


cdef gc_stream stream_after(set streams, const Memory *memory) except NULL:
    """One of gpucomm's own, so that none of the program's streams has to wait for another."""
    cdef Context *context = context_of(memory)
    cdef gc_stream waiting
    cdef int entered = make_current(context), mode = relax_capture()
    try:
        waiting = consumer_stream(context)
        for stream in streams:
            wait_if_busy(context, waiting, <gc_stream><size_t>stream)
    finally:
        restore_capture(mode)
        leave(entered)
    return waiting


cdef int join_members(Description whole, tuple members) except -1:
    cdef Description member
    cdef int64_t size = 0, low = 0, high = 0, offset
    cdef int first = -1, index = -1
    cdef bint is_one_run = True
    streams = set()
    whole.owner = whole.members = members
    whole.element = (<Description>members[0]).element
    for member in members:
        index += 1
        if member.element is not whole.element and member.element.name != whole.element.name:
            raise BufferTypeError(
                f"a bundle's arrays must have one dtype, but number 0 is {whole.element.name} and "
                f"number {index} is {member.element.name}: make a bundle for each dtype"
            )
        if member.nbytes == 0:
            continue
        if first < 0:
            first, whole.address, whole.memory = index, member.address, member.memory
        check_place(whole, member, first, index)
        is_one_run &= (
            (member.c_contiguous or member.f_contiguous) and member.address == whole.address + size
            and member.memory.buffer_id == whole.memory.buffer_id
        )
        if whole.memory.context == NULL and member.memory.context != NULL:
            whole.memory = member.memory
        if member.stream != NULL and member.stream != whole.stream:
            whole.stream = member.stream
            streams.add(<size_t>member.stream)
        size, offset = size + member.nbytes, member.address - whole.address
        low, high = min(low, offset + member.low), max(high, offset + member.high)
    whole.set_geometry((size // max(whole.element.itemsize, 1),), None)
    whole.low, whole.high = low, high
    whole.c_contiguous = whole.f_contiguous = is_one_run
    if len(streams) > 1:
        whole.stream = stream_after(streams, &whole.memory)
    return 0
