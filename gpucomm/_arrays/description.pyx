"""Where an array's elements lie, and what memory that is."""

cimport cython
from cpython.buffer cimport PyBuffer_Release
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from cpython.number cimport PyNumber_Index
from posix.unistd cimport close, pipe, write

from gpucomm._driver.pointer cimport MEMORY_HOST, is_on_device, memory_kind_name, query_memory
from gpucomm._driver.table cimport Fault, driver_error, driver_loaded

import ast
import sys

import numpy as np

from gpucomm._base.errors import BufferAccessError, BufferTypeError, BufferValueError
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
        return memory_kind_name(self.memory.kind).decode()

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


# Element types, as NumPy, DLPack, the buffer protocol and the CUDA array interface spell them.

cdef enum:
    MAX_CACHED = 1024

cdef dict DLPACK_CODES = {"i": 0, "u": 1, "f": 2, "c": 5, "b": 6}
# The numbers that NumPy lacks, under the names that ml_dtypes gives them: (DLPack code, bits).
cdef dict EXTRA_NUMBERS = {
    "bfloat16": (4, 16),
    "complex32": (5, 32),
    "float8_e3m4": (7, 8),
    "float8_e4m3": (8, 8),
    "float8_e4m3b11fnuz": (9, 8),
    "float8_e4m3fn": (10, 8),
    "float8_e4m3fnuz": (11, 8),
    "float8_e5m2": (12, 8),
    "float8_e5m2fnuz": (13, 8),
    "float8_e8m0fnu": (14, 8),
    "float4_e2m1fn_x2": (17, 4),  # PyTorch's, with two lanes to a byte
}
cdef str NATIVE = "@=<" if sys.byteorder == "little" else "@=>!"
cdef str SWAPPED = ">!" if sys.byteorder == "little" else "<"

cdef list by_character = [None] * 128
cdef dict by_name = {}
cdef dict by_dlpack = {}
cdef dict by_typecode = {}
cdef dict seen_dtypes = {}
cdef dict seen_formats = {}
cdef dict seen_typestrs = {}


@cython.final
cdef class Element:
    @property
    def dtype(self):
        """Where NumPy lacks the type: that of ml_dtypes if the program has imported it, else a
        record whose one field has the type's name and holds its bits."""
        if self.numpy_dtype is not None:
            return self.numpy_dtype
        scalar = getattr(sys.modules.get("ml_dtypes"), self.name, None)
        return np.dtype([(self.name, f"u{self.itemsize}")] if scalar is None else scalar)


cdef Element new_element(str name, int64_t itemsize, str typecode, object dtype):
    cdef Element element = Element.__new__(Element)
    element.name = name
    element.itemsize = itemsize
    element.typecode = typecode
    element.numpy_dtype = dtype
    return element


cdef Element as_number(Element element, int code, int bits, int lanes):
    element.is_number = True
    element.dlpack_code = code
    element.dlpack_bits = bits
    element.dlpack_lanes = lanes
    return element


cdef int declare_numbers() except -1:
    cdef Element element
    # Where two characters name one type, the later is the one that mpi4py infers.
    for character in "?bBhHqQlLiIefdFDgG":
        dtype = np.dtype(character)
        typecode = f"Z{character.lower()}" if dtype.kind == "c" else character
        bits = 0 if character in "gG" else 8 * dtype.itemsize
        element = new_element(dtype.name, dtype.itemsize, typecode, dtype)
        as_number(element, DLPACK_CODES[dtype.kind], bits, 1)
        by_character[ord(character)] = by_typecode[typecode] = by_name[dtype.name] = element
    for name, (code, bits) in EXTRA_NUMBERS.items():
        typecode = "Ze" if name == "complex32" else name
        lanes = max(8 // bits, 1)
        element = new_element(name, bits * lanes // 8, typecode, None)
        by_name[name] = as_number(element, code, bits, lanes)
    for element in by_name.values():
        key = dlpack_key(element.dlpack_code, element.dlpack_bits, element.dlpack_lanes)
        by_dlpack[key] = element
    # A pair of floats is how DLPack spelt a complex number before it had a code for one.
    by_dlpack[dlpack_key(DLPACK_CODES["f"], 32, 2)] = by_name["complex64"]
    by_dlpack[dlpack_key(DLPACK_CODES["f"], 64, 2)] = by_name["complex128"]
    return 0


cdef inline int64_t dlpack_key(int64_t code, int64_t bits, int64_t lanes) noexcept:
    return lanes << 16 | bits << 8 | code


cdef Element remember(dict cache, object key, Element element):
    if len(cache) >= MAX_CACHED:
        cache.clear()
    cache[key] = element
    return element


cdef Element opaque(int64_t itemsize, str typecode):
    return new_element(f"|V{itemsize}", itemsize, typecode, np.dtype(f"V{itemsize}"))


cdef Element element_of_character(char character):
    return <Element>by_character[character & 127]


cdef Element read_dtype(object dtype):
    names = dtype.names or ()
    name = names[0] if len(names) == 1 else dtype.name
    if name in by_name and dtype.isnative and dtype.itemsize == by_name[name].itemsize:
        if not names or (name in EXTRA_NUMBERS and dtype[0].kind == "u"):
            return by_name[name]
    typecode = dtype.str[1:].partition("[")[0]
    try:
        name = repr(dtype.descr) if names else dtype.str
    except ValueError:  # fields that overlap or are out of order
        name = dtype.str
    cdef Element element = new_element(name, dtype.itemsize, typecode, dtype)
    element.is_swapped = dtype.byteorder in SWAPPED
    # The rest of ml_dtypes, such as int4, which it pads to a byte.
    element.is_number = dtype.isbuiltin == 2
    return element


cdef Element element_of_dtype(object dtype):
    element = seen_dtypes.get(dtype)
    if element is None:
        return remember(seen_dtypes, dtype, read_dtype(dtype))
    return <Element>element


cdef Element element_of_dlpack(int code, int bits, int lanes):
    element = by_dlpack.get(dlpack_key(code, bits, lanes))
    if element is None:
        typecode = f"DLPack type {code} of {lanes} x {bits} bits"
        return as_number(opaque((bits * lanes + 7) // 8, typecode), code, bits, lanes)
    return <Element>element


cdef Element read_format(str format, int64_t itemsize):
    typecode = format[1:] if format[:1] in NATIVE + SWAPPED else format
    cdef Element element = by_typecode.get(typecode)
    if element is not None and element.itemsize != itemsize:
        # After a byte order, "l" may have its standard size rather than this machine's.
        element = by_typecode.get({"l": "i", "L": "I"}.get(typecode) if itemsize == 4 else None)
    if format and format[0] in SWAPPED:
        element = opaque(itemsize, typecode)
        element.is_swapped = True
    return opaque(itemsize, typecode) if element is None else element


cdef Element element_of_format(const char *format, int64_t itemsize):
    cdef Element element = None
    if format[0] != 0 and format[1] == 0:
        element = element_of_character(format[0])
    if element is None or element.itemsize != itemsize:
        key = <bytes>format
        element = seen_formats.get(key)
        if element is None or element.itemsize != itemsize:
            element = read_format(key.decode(errors="replace"), itemsize)
            remember(seen_formats, key, element)
    return element


cdef Element read_typestr(str typestr):
    if len(typestr) < 3 or typestr[0] not in "<>|=":
        raise ValueError(f"{typestr!r} is not a typestr")
    if typestr[1:] == "c4" and typestr[0] not in SWAPPED:
        return by_name["complex32"]
    try:
        return element_of_dtype(np.dtype(typestr))
    except TypeError:
        return opaque(int(typestr[2:]), typestr[1:])


cdef Element element_of_typestr(str typestr, object descr):
    cdef Element element = seen_typestrs.get(typestr)
    cdef Element record
    if element is None:
        element = remember(seen_typestrs, typestr, read_typestr(typestr))
    if not element.is_number and descr and typestr[1] == "V" and any(item[0] for item in descr):
        record = element_of_dtype(np.lib.format.descr_to_dtype(descr))
        if record.itemsize == element.itemsize:
            return record
    return element


cpdef Element element_of(object dtype):
    """From an element's `name`, or anything that ``numpy.dtype`` takes."""
    if isinstance(dtype, Element):
        return dtype
    if isinstance(dtype, str) and dtype in by_name:
        return by_name[dtype]
    try:
        if isinstance(dtype, str) and dtype.startswith("["):
            dtype = np.lib.format.descr_to_dtype(ast.literal_eval(dtype))
        return element_of_dtype(np.dtype(dtype))
    except (SyntaxError, TypeError, ValueError) as error:
        raise BufferTypeError(f"{dtype!r} is not a data type: {error}") from None


declare_numbers()
