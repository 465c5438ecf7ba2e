"""Where an array's elements lie, and what memory that is."""

cimport cython
from cpython.buffer cimport PyBuffer_Release
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from cpython.number cimport PyNumber_Index
from posix.unistd cimport close, pipe, write

from gpucomm._arrays.elements cimport element_of
from gpucomm._driver.pointer cimport MEMORY_HOST, is_on_device, kind_name, query_memory
from gpucomm._driver.table cimport Fault, driver_error, driver_loaded

from gpucomm._base.errors import BufferAccessError, BufferValueError
from gpucomm._driver.table import fork_problem, unavailable_reason

cdef extern from *:
    bint add_overflows "__builtin_add_overflow"(int64_t left, int64_t right, int64_t *result)
    bint multiply_overflows "__builtin_mul_overflow"(int64_t left, int64_t right, int64_t *result)

cdef enum:
    MAX_RANK = 64
    NULL_PAGE = 4096


cdef int cpu_can_read(gc_address address) except -1:
    """The kernel reports a bad address as an error, where a load would end the process."""
    cdef int ends[2]
    if pipe(ends) != 0:
        raise BufferAccessError("cannot check the array's address: no file descriptor is free")
    cdef bint readable = write(ends[1], <void *>address, 1) == 1
    close(ends[0])
    close(ends[1])
    return readable


cdef str why_unknown():
    if not driver_loaded:
        return f"there is no CUDA driver: {unavailable_reason()}"
    return fork_problem() or "the driver does not know its address (freed, or from another driver?)"


@cython.final
@cython.no_gc
@cython.freelist(32)
cdef class Description:
    """Any array, whichever protocol it came by. The memory stays valid while this object lives."""

    def __dealloc__(self):
        if self.deleter != NULL:
            self.deleter(self.managed)
        if self.has_view:
            PyBuffer_Release(&self.view)
        if self.lengths != self.inline_numbers:
            PyMem_Free(self.lengths)

    cdef int set_rank(self, Py_ssize_t ndim) except -1:
        if not 0 <= ndim <= MAX_RANK:
            raise BufferValueError(f"an array cannot have {ndim} dimensions")
        self.lengths = self.inline_numbers
        if ndim > INLINE_RANK:
            self.lengths = <int64_t *>PyMem_Malloc(2 * ndim * sizeof(int64_t))
            if self.lengths == NULL:
                raise MemoryError
        self.steps = self.lengths + ndim
        self.ndim = ndim
        return 0

    cdef int measure(self, bint has_steps) except -1:
        cdef int64_t itemsize = self.element.itemsize
        cdef int64_t dense = itemsize, low = 0, high = itemsize, length, reach = 0
        cdef bint overflow = False, is_empty = itemsize == 0, c_order = True, f_order = True
        cdef int axis
        for axis in range(self.ndim - 1, -1, -1):
            length = self.lengths[axis]
            if length < 0:
                raise BufferValueError(f"the shape {self.shape} has a negative length")
            if not has_steps:
                self.steps[axis] = dense
            if length == 0:
                is_empty = True
            elif length > 1:
                c_order &= self.steps[axis] == dense
                overflow |= multiply_overflows(dense, length, &dense)
                overflow |= multiply_overflows(self.steps[axis], length - 1, &reach)
                if reach < 0:
                    overflow |= add_overflows(low, reach, &low)
                else:
                    overflow |= add_overflows(high, reach, &high)
        if overflow:
            raise BufferValueError(f"an array of shape {self.shape} is too large to exist")
        if is_empty:
            self.c_contiguous = self.f_contiguous = True
            return 0
        self.nbytes = dense
        self.low = low
        self.high = high
        dense = itemsize
        for axis in range(self.ndim):
            f_order &= self.lengths[axis] == 1 or self.steps[axis] == dense
            dense *= self.lengths[axis]
        self.c_contiguous = c_order
        self.f_contiguous = f_order
        return 0

    cdef int set_geometry(self, object shape, object strides) except -1:
        cdef int axis
        self.set_rank(len(shape))
        if strides is not None and len(strides) != self.ndim:
            raise BufferValueError(f"the strides {strides} do not fit the shape {shape}")
        try:
            for axis in range(self.ndim):
                self.lengths[axis] = PyNumber_Index(shape[axis])
                if strides is not None:
                    self.steps[axis] = PyNumber_Index(strides[axis])
        except OverflowError:
            raise BufferValueError(f"an array of shape {shape} is too large to exist") from None
        return self.measure(strides is not None)

    cdef int locate(self) except -1:
        cdef Fault fault
        cdef gc_address first = self.address + self.low, end = self.address + self.high
        if self.is_unlocated:
            return 0
        if query_memory(self.address, &self.memory, &fault) < 0:
            raise driver_error(fault)
        if self.nbytes == 0:
            return 0
        if first > self.address or end < self.address:
            raise BufferValueError(f"the array at {self.address:#x} runs past the address space")
        if is_on_device(&self.memory):
            if self.memory.size and (
                first < self.memory.base or end > self.memory.base + self.memory.size
            ):
                raise BufferValueError(
                    f"the array, at [{first:#x}, {end:#x}), runs past its allocation of "
                    f"{self.memory.size} bytes at {self.memory.base:#x}"
                )
        elif self.address < NULL_PAGE:
            raise BufferAccessError("the array has elements but no memory: its address is null")
        elif self.claims_cuda and self.memory.kind == MEMORY_HOST:
            if not (cpu_can_read(first) and cpu_can_read(end - 1)):
                raise BufferAccessError(
                    f"the array at {self.address:#x} says that it is on a CUDA device and the CPU "
                    f"cannot read it, but {why_unknown()}"
                )
        return 0

    @property
    def shape(self):
        return tuple([self.lengths[axis] for axis in range(self.ndim)])

    @property
    def strides(self):
        """In bytes."""
        return tuple([self.steps[axis] for axis in range(self.ndim)])

    @property
    def dtype(self):
        return self.element.dtype

    @property
    def on_device(self):
        return is_on_device(&self.memory)

    @property
    def kind(self):
        """One of host, pinned, device, pool, VMM and managed."""
        return kind_name(self.memory.kind).decode()

    @property
    def device(self):
        return None if self.memory.kind == MEMORY_HOST else self.memory.device

    @property
    def allocation(self):
        """The base and size of the driver's allocation; None for ordinary host memory."""
        return None if self.memory.kind == MEMORY_HOST else (self.memory.base, self.memory.size)

    @property
    def stream_handle(self):
        return None if self.stream == NULL else <size_t>self.stream


cdef class Described:
    pass


cdef Description new_description(object owner):
    cdef Description array = Description.__new__(Description)
    array.owner = owner
    return array


def describe_memory(
    gc_address address, shape, strides, dtype, int device, bint readonly, owner
) -> Description:
    """Device memory that the caller vouches for: the driver is not asked about it."""
    cdef Description array = new_description(owner)
    array.address = address
    array.element = element_of(dtype)
    array.readonly = readonly
    array.claims_cuda = True
    array.claimed_device = device
    array.set_geometry(shape, strides)
    return array


def describe_address(gc_address address) -> Description:
    """An empty array at the address, to learn what memory lies there."""
    cdef Description array = new_description(None)
    array.address = address
    array.element = element_of("uint8")
    array.set_geometry((0,), None)
    array.locate()
    return array
