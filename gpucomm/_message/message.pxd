from libc.stdint cimport int64_t

from gpucomm._arrays.api cimport Description
from gpucomm._kernels.layout cimport Layout
from gpucomm._message.buffer cimport Buffer
from gpucomm._message.datatypes cimport Facts


cdef class Message:
    cdef Buffer buffer
    cdef object datatype
    cdef object owner  # keeps the memory valid for as long as this object lives
    cdef object layout  # the same for `buffer.scattered`
    cdef bint owns_datatype  # so the program cannot free it
    cdef bint awaits_pack  # for `_p2p`
    cdef Message packed_first  # if not this one itself: the send whose pack must precede its unpack


# Parses any of mpi4py's point-to-point message forms. With `ordered` false the caller has
# synchronised already, so no stream is looked up and the producer is not asked to wait.
cdef Message parse_message(object spec, bint writable, bint ordered)
# A form that can be parsed again later, whatever becomes of the list and of its datatype.
cdef object lasting_spec(object spec)
# Gives a host message a datatype of its own, since the program may free the one that it named.
cdef int hold_datatype(Message message) except -1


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


cdef Layout layout_of_view(Description array, bint writable)
# For the two buffers of one call, neither with a derived datatype.
cdef int refuse_mixed_orders(Description sent, Description received) except -1

# For a type with gaps or a derived one that reaches device memory. `buffer.memory` is what lies
# at the buffer's address, and becomes what lies under the data.
cdef int lay_out_on_device(Message message, Facts facts, bint ordered) except -1


cdef inline bint is_view(Description array) noexcept:
    return array is not None and not (array.c_contiguous or array.f_contiguous)


cdef Message host_bytes(object owner, char *address, Py_ssize_t size)
