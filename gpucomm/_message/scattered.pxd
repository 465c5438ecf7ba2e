from gpucomm._arrays.description cimport Description
from gpucomm._kernels.layout cimport Layout
from gpucomm._message.datatypes cimport Facts
from gpucomm._message.message cimport Message


cdef Layout layout_of_view(Description array, bint writable)
# For the two buffers of one call, neither with a derived datatype.
cdef int refuse_mixed_orders(Description sent, Description received) except -1

# Each finishes a message that has bytes, and whose count and size are set.
cdef int lay_out_view(Message message, Description array, bint writable) except -1
# For a type with gaps or a derived one that reaches device memory. `buffer.memory` is what lies
# at the buffer's address, and becomes what lies under the data.
cdef int lay_out_on_device(Message message, Facts facts, bint ordered) except -1


cdef inline bint is_view(Description array) noexcept:
    return array is not None and not (array.c_contiguous or array.f_contiguous)
