cimport cython
from libc.stdint cimport int64_t

from gpucomm._driver.pointer cimport Memory
from gpucomm._driver.table cimport gc_address, gc_stream


cdef enum:
    INLINE_RANK = 4


# Any array, whichever protocol it came by. The memory stays valid while this object lives.
@cython.final
@cython.no_gc
cdef class Description:
    cdef readonly gc_address address  # of the element whose indices are all zero
    cdef readonly Element element
    cdef readonly int ndim
    cdef int64_t *lengths
    cdef int64_t *steps  # in bytes
    cdef readonly bint readonly
    cdef bint is_copy  # the producer made a copy to export, so writes would be lost

    # Set by `measure`.
    cdef readonly int64_t nbytes
    cdef readonly int64_t low  # the elements lie in [address + low, address + high)
    cdef readonly int64_t high
    cdef readonly bint c_contiguous
    cdef readonly bint f_contiguous

    # What the array says of itself. Only `memory` tells what it is.
    cdef readonly bint claims_cuda
    cdef readonly int claimed_device  # -1 where the protocol names none

    cdef bint is_unlocated  # then `locate` does nothing
    cdef Memory memory  # set by `locate`; MEMORY_HOST for address 0, as empty arrays may have
    # On a device, the work to come after; NULL if none was asked for. It may be the legacy or the
    # per-thread handle, so use it at once, on this thread, in the memory's context.
    cdef gc_stream stream

    # Of a bundle: its arrays' descriptions. It is then a vector of all their elements, which is
    # contiguous only if they lie end to end.
    cdef readonly tuple members

    # What keeps the memory valid.
    cdef readonly object owner
    cdef Py_buffer view
    cdef bint has_view
    cdef void *managed
    cdef void (*deleter)(void *) noexcept

    cdef int64_t inline_numbers[2 * INLINE_RANK]

    # Call once; it makes room in `lengths` and `steps`.
    cdef int set_rank(self, Py_ssize_t ndim) except -1
    # Call when `element` and `lengths` are set; without `has_steps` it fills those in C order.
    cdef int measure(self, bint has_steps) except -1
    # `set_rank` and `measure`, from sequences. `strides` may be None.
    cdef int set_geometry(self, object shape, object strides) except -1
    # The one pointer query, and the checks that need it.
    cdef int locate(self) except -1


# The base of gpucomm's own arrays, which need no protocol to be read.
cdef class Described:
    cdef public Description _description  # None once closed


cdef Description new_description(object owner)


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
