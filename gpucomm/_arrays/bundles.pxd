cimport cython

from gpucomm._arrays.description cimport Description


@cython.final
cdef class Bundle:
    cdef readonly tuple arrays


# Fills a new description from those of a bundle's arrays.
cdef int join_members(Description whole, tuple members) except -1
