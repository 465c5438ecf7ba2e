cimport cython
from libc.stdint cimport int64_t


# The type of an array's elements, whichever protocol told of it. Instances are shared.
@cython.final
cdef class Element:
    cdef readonly str name  # `element_of` reads it back
    cdef readonly int64_t itemsize
    cdef str typecode  # as mpi4py spells it; it may not know this one
    cdef bint is_number
    cdef bint is_swapped  # not in this machine's byte order
    cdef int dlpack_code
    cdef int dlpack_bits  # 0 where DLPack has no such type
    cdef int dlpack_lanes
    cdef object numpy_dtype  # None for the numbers that NumPy lacks
    cdef object datatype  # a cache that belongs to the message layer


cdef Element element_of_character(char character)  # NumPy's; None unless a native number
cdef Element element_of_dtype(object dtype)
cdef Element element_of_dlpack(int code, int bits, int lanes)
cdef Element element_of_format(const char *format, int64_t itemsize)
cdef Element element_of_typestr(str typestr, object descr)
cpdef Element element_of(object dtype)
