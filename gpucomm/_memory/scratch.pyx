"""A pool of device memory for copies that last as long as one transfer.

The GIL guards the pool. Any allocation of a Python object may run a destructor that returns a
block, so each change to it is one step that leaves it whole.
"""

cimport cython

from gpucomm._driver.context cimport (
    is_alive, leave, record_event, recycle_event, relax_capture, restore_capture,
)
from gpucomm._driver.devices cimport choose_context, choose_device, make_current
from gpucomm._driver.pointer cimport query_memory
from gpucomm._driver.table cimport (
    GC_NOT_READY, GC_OUT_OF_MEMORY, GC_STREAM_LEGACY, Fault, cu, driver_error, gc_result,
)

from gpucomm._base import resources, settings
from gpucomm._base.errors import DriverError
from gpucomm._memory.allocation import Allocation

cdef enum:
    SMALLEST_BLOCK = 512
    COARSE_SIZES_END = 1 << 20
    RESERVE_SIZE = 16 << 20

cdef size_t idle_limit = settings.SCRATCH_LIMIT
# Lists of idle blocks by (context, capacity), the least recently returned to first.
cdef dict idle = {}
cdef dict reserves = {}  # by context: an allocation, and how much of it has become blocks
cdef size_t idle_bytes = 0
cdef size_t held_bytes = 0
cdef size_t growths = 0


@cython.final
@cython.no_gc
cdef class ScratchBlock:
    def __dealloc__(self):
        global held_bytes
        held_bytes -= self.capacity
        if self.last_write != NULL and is_alive(self.context):
            recycle_event(self.context, self.last_write)


cdef size_t capacity_for(size_t size) noexcept:
    """A power of two; above 1 MiB, one of eight steps from each power of two to the next."""
    cdef size_t step = SMALLEST_BLOCK
    while step < size:
        step *= 2
    if step > COARSE_SIZES_END:
        step //= 16
    return max((size + step - 1) // step * step, step)


cdef bint is_quiet(ScratchBlock block) noexcept:
    if block.last_write == NULL:
        return True
    cdef int mode = relax_capture()
    cdef gc_result code = cu.event_query(block.last_write)
    restore_capture(mode)
    if code == GC_NOT_READY:
        return False
    recycle_event(block.context, block.last_write)
    block.last_write, block.stream_name = NULL, 0
    return True


cdef ScratchBlock take_idle(tuple key, uint64_t stream_name, int64_t place):
    global idle_bytes
    cdef list blocks = idle.get(key)
    cdef ScratchBlock block
    cdef Py_ssize_t index
    for index in range(0 if blocks is None else len(blocks)):
        block = blocks[len(blocks) - 1 - index]
        if 0 != stream_name == block.stream_name and block.place < place or is_quiet(block):
            del blocks[len(blocks) - 1 - index]
            idle_bytes -= block.capacity
            return block
    return None


cdef int shrink_to(size_t limit) except -1:
    global idle_bytes
    cdef ScratchBlock block
    cdef list blocks
    if idle_bytes <= limit:
        return 0
    for blocks in list(idle.copy().values()):
        while blocks and idle_bytes > limit:
            block = blocks.pop()
            idle_bytes -= block.capacity
    return 0


cdef object allocate(Context *context, size_t size):
    cdef int entered = make_current(context)
    try:
        return Allocation(size, context.device)
    except DriverError as error:
        if error.code != GC_OUT_OF_MEMORY or idle_bytes == 0:
            raise
        shrink_to(0)
        return Allocation(size, context.device)
    finally:
        leave(entered)


cdef int reserve_scratch(Context *context) except -1:
    if <size_t>context not in reserves and idle_limit >= RESERVE_SIZE:
        reserves.setdefault(<size_t>context, [allocate(context, RESERVE_SIZE), 0])
    return 0


cdef ScratchBlock grow(Context *context, size_t capacity, tuple key, bint may_use_reserve):
    global growths, held_bytes
    cdef ScratchBlock block = ScratchBlock.__new__(ScratchBlock)
    cdef list reserve = reserves.get(<size_t>context) if may_use_reserve else None
    cdef size_t offset = RESERVE_SIZE if reserve is None else reserve[1]
    if offset + capacity <= RESERVE_SIZE:
        block.allocation, reserve[1] = reserve[0], offset + capacity
    else:
        block.allocation, offset = allocate(context, capacity), 0
    block.address = block.allocation.address + offset
    block.context, block.capacity, block.key = context, capacity, key
    held_bytes += capacity
    growths += 1
    return block


cdef int give_back(ScratchBlock block) except -1:
    global idle_bytes
    if block.capacity > idle_limit:
        return 0
    cdef list blocks = []
    blocks = idle.pop(block.key, blocks)
    idle[block.key] = blocks
    blocks.append(block)
    idle_bytes += block.capacity
    return shrink_to(idle_limit)


@cython.final
@cython.no_gc
cdef class Scratch:
    """`size` bytes of the pool, until this object goes; an array of bytes whose stream is the one
    that last wrote it. Whoever transfers it keeps it alive until the transfer is over."""

    def __dealloc__(self):
        if self.block is not None:
            give_back(self.block)

    cdef const Memory *memory(self) except NULL:
        cdef Fault fault
        cdef Memory *memory = &self.block.memory
        if memory.size == 0 and query_memory(self.address, memory, &fault) < 0:
            raise driver_error(fault)
        return memory

    cdef int mark_written(
        self, gc_stream stream, uint64_t stream_name=0, int64_t place=0,
    ) except -1:
        cdef Fault fault
        cdef ScratchBlock block = self.block
        if block.last_write != NULL:
            recycle_event(block.context, block.last_write)
        block.last_write = record_event(block.context, stream, &fault)
        if block.last_write == NULL:
            self.block = None  # nothing would tell when it is safe to lend again
            raise driver_error(fault)
        self.stream, block.stream_name, block.place = stream, stream_name, place
        return 0

    @property
    def __cuda_array_interface__(self):
        return {
            "version": 3,
            "shape": (self.size,),
            "typestr": "|u1",
            "data": (self.address, False),
            "stream": <size_t>self.stream,
        }


cdef Scratch borrow(Context *context, size_t size, uint64_t stream_name=0, int64_t place=0):
    cdef size_t capacity = capacity_for(size)
    cdef tuple key = (<size_t>context, capacity)
    cdef Scratch scratch = Scratch.__new__(Scratch)
    cdef ScratchBlock block = take_idle(key, stream_name, place)
    if block is None:
        block = grow(context, capacity, key, stream_name != 0)
    scratch.block, scratch.address, scratch.size = block, block.address, size
    scratch.stream = GC_STREAM_LEGACY
    return scratch


cdef bint is_overdrawn() noexcept:
    return held_bytes - idle_bytes > idle_limit


cdef bint would_overdraw(size_t size) noexcept:
    return held_bytes - idle_bytes + capacity_for(size) > idle_limit


def borrow_on(device: int, size_t size) -> Scratch:
    return borrow(choose_context(choose_device(device)), size)


def _report() -> dict[str, int]:
    unused = sum([RESERVE_SIZE - taken for _, taken in list(reserves.values())])
    return {"bytes": held_bytes + unused, "idle_bytes": idle_bytes + unused, "growths": growths}


def _reset() -> None:
    global growths
    growths = 0


def _trim() -> None:
    reserves.clear()
    shrink_to(0)


resources.register("scratch", report=_report, reset=_reset, trim=_trim)
