"""Element types, as NumPy, DLPack, the buffer protocol and the CUDA array interface spell them."""

cimport cython

import ast
import sys

import numpy as np

from gpucomm._base.errors import BufferTypeError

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
