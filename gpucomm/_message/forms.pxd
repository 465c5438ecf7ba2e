from libc.stdint cimport int64_t

from gpucomm._arrays.description cimport Description
from gpucomm._message.datatypes cimport Facts


cdef extern from *:
    bint multiply_overflows "__builtin_mul_overflow"(int64_t left, int64_t right, int64_t *result)


# (source, count, displacement, datatype). With vectors a list is the counts, and not a pair.
cdef tuple split_list(object spec, bint has_vectors)
cdef int64_t read_number(object number, str what) except -1
# `length` is the bytes of buffer that there are.
cdef int64_t displaced_bytes(object displacement, Facts facts, int64_t length) except -1
cdef int64_t infer_count(Facts facts, int64_t length) except -1
cdef bint lies_within(Facts facts, int64_t count, int64_t length) noexcept
cdef int check_view_form(Description array, Facts facts, object displacement) except -1
# An equal type that the program cannot free.
cdef object own_copy(object datatype)
