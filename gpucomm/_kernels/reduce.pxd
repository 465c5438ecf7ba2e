from libc.stdint cimport int64_t

from gpucomm._driver.context cimport Context
from gpucomm._driver.table cimport Fault, gc_address, gc_stream


cdef extern from "gpucomm/kernels/parameters.h" nogil:
    ctypedef enum gc_operator:
        GC_SUM
        GC_PROD
        GC_MAX
        GC_MIN
        GC_LAND
        GC_LOR
        GC_LXOR
        GC_BAND
        GC_BOR
        GC_BXOR

    ctypedef enum gc_element:
        GC_INT8
        GC_UINT8
        GC_INT16
        GC_UINT16
        GC_INT32
        GC_UINT32
        GC_INT64
        GC_UINT64
        GC_FLOAT16
        GC_BFLOAT16
        GC_FLOAT32
        GC_FLOAT64
        GC_COMPLEX64
        GC_COMPLEX128
        GC_BOOL

    enum:
        GC_MAX_LISTED


# The operands, in order. Operand i lies at `first + i * stride`, except for one that lies at `own`.
cdef struct Sources:
    gc_address first
    int64_t stride
    int count
    int own_index  # -1 for none
    gc_address own
    # For 16-bit floats that are reduced in two stages. Wide data keeps float32's precision, takes
    # `wide_size` bytes, and is good only as an operand.
    bint are_wide
    bint target_is_wide
    const gc_address *listed  # unless it is NULL, operand i lies at `listed[i] + first` instead


# Further targets, each of which lies at `listed[i] + offset`.
cdef struct Targets:
    const gc_address *listed
    int count
    int64_t offset


cdef struct Copy:
    gc_address target, source
    int64_t size


# All are safe on any thread without the GIL, and take addresses of any alignment.

# Whether MPI defines the operator on the element. 16-bit floats count as floats.
cdef bint can_reduce(gc_operator operator, gc_element element) noexcept nogil

# Queues target = ((operand 0 . operand 1) . operand 2) ..., in one launch. One operand is copied
# bit for bit. The target may be an operand, but may not overlap one in part. The memory and the
# stream belong to the context, which must have its kernels; the call makes it current itself.
# With `others`, which may be NULL, the target may be 0; there are at most GC_MAX_LISTED in all.
# Returns -1, with nothing left running, on a fault.
cdef int queue_reduce(
    Context *context, gc_stream stream, gc_operator operator, gc_element element, gc_address target,
    const Targets *others, const Sources *sources, int64_t elements, Fault *fault) noexcept nogil
# The same for up to GC_MAX_LISTED copies, none of them empty, which run side by side.
cdef int queue_copies(
    Context *context, gc_stream stream, const Copy *copies, int count, Fault *fault) noexcept nogil
# `queue_reduce`'s bits, NaNs included, in host memory. It needs `can_reduce`, and an operand.
cdef void reduce_on_host(
    gc_operator operator, gc_element element, gc_address target, const Sources *sources,
    int64_t elements) noexcept nogil

# Between float32 and GC_FLOAT16 or GC_BFLOAT16, as the kernels convert. The ends may not overlap.
cdef void widen_on_host(
    gc_element element, float *target, const void *source, int64_t elements) noexcept nogil
cdef void narrow_on_host(
    gc_element element, void *target, const float *source, int64_t elements) noexcept nogil


cdef inline int64_t wide_size(int64_t size) noexcept nogil:
    return (size + 15) // 16 * 32
