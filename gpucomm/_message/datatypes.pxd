cimport cython
from libc.stdint cimport int64_t, uintptr_t

from gpucomm._arrays.api cimport Description
from gpucomm._message.buffer cimport Arrangement


# What a message needs to know of an MPI datatype.
@cython.final
cdef class Facts:
    cdef object datatype  # set for predefined types only, whose objects are never freed
    cdef uintptr_t handle
    cdef bint is_null  # then all the numbers are zero
    cdef bint is_derived
    cdef Arrangement layout
    cdef int64_t size
    cdef int64_t extent
    cdef int64_t true_low  # one item's bytes lie in [true_low, true_high)
    cdef int64_t true_high
    cdef list anchors  # None until they are needed
    cdef object item_layout  # the same


cdef Facts facts_of(object datatype)
cdef Facts facts_of_typecode(object typecode)
cdef Facts infer_facts(Description array)
# For a count or displacement of what `infer_facts` gave: raises unless that is one element.
cdef int check_unit(Description array, Facts facts) except -1
# Whether `infer_facts` gave a type that only has the elements' size, so MPI cannot add them.
cdef bint is_stand_in(Description array, Facts facts) except -1
# Whether `count` items at `address` have a block in device memory.
cdef bint reaches_device(object datatype, Facts facts, object address, object count) except -1
