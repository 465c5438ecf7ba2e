"""Python entries to packing and reducing."""

from libc.stdint cimport int64_t

from gpucomm._driver.context cimport Context
from gpucomm._driver.devices cimport context_at
from gpucomm._driver.table cimport Fault, driver_error, gc_address, gc_stream
from gpucomm._kernels.layout cimport Layout
from gpucomm._kernels.pack cimport queue_pack_range, queue_unpack_range, queueing_may_block
from gpucomm._kernels.reduce cimport (
    GC_BAND, GC_BFLOAT16, GC_BOOL, GC_BOR, GC_BXOR, GC_COMPLEX64, GC_COMPLEX128, GC_FLOAT16,
    GC_FLOAT32, GC_FLOAT64, GC_INT8, GC_INT16, GC_INT32, GC_INT64, GC_LAND, GC_LOR, GC_LXOR, GC_MAX,
    GC_MAX_LISTED, GC_MIN, GC_PROD, GC_SUM, GC_UINT8, GC_UINT16, GC_UINT32, GC_UINT64, Copy,
    Sources, Targets, can_reduce, narrow_on_host, queue_copies, queue_reduce, reduce_on_host,
    widen_on_host,
)

OPERATORS = {
    "sum": GC_SUM, "prod": GC_PROD, "max": GC_MAX, "min": GC_MIN, "land": GC_LAND, "lor": GC_LOR,
    "lxor": GC_LXOR, "band": GC_BAND, "bor": GC_BOR, "bxor": GC_BXOR,
}
ELEMENTS = {
    "int8": GC_INT8, "uint8": GC_UINT8, "int16": GC_INT16, "uint16": GC_UINT16, "int32": GC_INT32,
    "uint32": GC_UINT32, "int64": GC_INT64, "uint64": GC_UINT64, "float16": GC_FLOAT16,
    "bfloat16": GC_BFLOAT16, "float32": GC_FLOAT32, "float64": GC_FLOAT64,
    "complex64": GC_COMPLEX64, "complex128": GC_COMPLEX128, "bool": GC_BOOL,
}


def is_defined(str operator, str element):
    return can_reduce(OPERATORS[operator], ELEMENTS[element])


cdef Sources read_sources(sources):
    return Sources(
        sources["first"], sources["stride"], sources["count"], sources["own_index"], sources["own"],
        False, False, NULL,
    )


def on_device(
    str operator, str element, gc_address target, sources, int64_t elements, stream, others=(),
):
    """`queue_reduce`, in the target's context. `sources` is a dict of the structure's fields."""
    cdef Fault fault
    cdef Sources operands = read_sources(sources)
    cdef gc_address listed[<int>GC_MAX_LISTED]
    cdef Targets targets = Targets(&listed[0], len(others), 0)
    for index, address in enumerate(others):
        listed[<int>index] = address
    if queue_reduce(
        context_at(target), <gc_stream><size_t>stream, OPERATORS[operator], ELEMENTS[element],
        target, &targets, &operands, elements, &fault,
    ) < 0:
        raise driver_error(fault)


def copy(copies, stream):
    """`queue_copies`, of (target, source, size)."""
    cdef Fault fault
    cdef Copy listed[<int>GC_MAX_LISTED]
    for index, (target, source, size) in enumerate(copies):
        listed[<int>index] = Copy(target, source, size)
    if queue_copies(
        context_at(listed[0].target), <gc_stream><size_t>stream, listed, len(copies), &fault
    ) < 0:
        raise driver_error(fault)


def on_host(str operator, str element, gc_address target, sources, int64_t elements):
    cdef Sources operands = read_sources(sources)
    if not is_defined(operator, element) or operands.count < 1 or elements < 0:
        raise ValueError("a reduction that is not defined")
    reduce_on_host(OPERATORS[operator], ELEMENTS[element], target, &operands, elements)


def widen(str element, gc_address target, gc_address source, size_t elements):
    widen_on_host(ELEMENTS[element], <float *>target, <void *>source, elements)


def narrow(str element, gc_address target, gc_address source, size_t elements):
    narrow_on_host(ELEMENTS[element], <void *>target, <float *>source, elements)


def move(
    Layout layout not None, gc_address base, gc_address packed, int64_t nbytes, size_t stream, *,
    bint unpack, int64_t first_byte=0,
):
    """`queue_pack_range` or `queue_unpack_range`, in the context of the memory at `packed`."""
    cdef Fault fault
    cdef Context *context = context_at(packed)
    cdef int result
    queue = queue_unpack_range if unpack else queue_pack_range
    with nogil:
        result = queue(
            context, <gc_stream>stream, &layout.data, base, packed, first_byte, nbytes, &fault
        )
    if result < 0:
        raise driver_error(fault)


def may_block(gc_address packed):
    """`queueing_may_block`, for the context of the memory at `packed`."""
    cdef Context *context = context_at(packed)
    cdef bint blocks
    with nogil:
        blocks = queueing_may_block(context)
    return blocks
