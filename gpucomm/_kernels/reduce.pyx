"""Combines several operands element by element: by one kernel, or by its twin on the host."""

from gpucomm._driver.context cimport enter, leave
from gpucomm._driver.table cimport GC_INVALID_VALUE, GC_NOT_SUPPORTED, failed
from gpucomm._kernels.module cimport (
    GC_REDUCE_BFLOAT16, GC_REDUCE_FLOAT16, GC_REDUCE_FLOAT32, GC_REDUCE_FLOAT64, GC_REDUCE_INT8,
    GC_REDUCE_INT16, GC_REDUCE_INT32, GC_REDUCE_INT64, gc_kernel, launch, why_no_kernels,
)

cdef extern from "gpucomm/kernels/host.h" nogil:
    ctypedef unsigned long long gc_u64
    enum:
        GC_SIGNED_MAX
        GC_SIGNED_MIN
        GC_COMPLEX_PROD
        GC_VECTOR_BYTES
    ctypedef struct gc_reduction:
        gc_u64 target, first, stride, own, nbytes
        int count, own_index
        unsigned step, operands_are_wide, target_is_wide

    void gc_reduce_on_host(gc_kernel kernel, const gc_reduction *job)
    void gc_widen_on_host(gc_element element, void *target, const void *source, size_t count)
    void gc_narrow_on_host(gc_element element, void *target, const void *source, size_t count)

cdef enum Kind:
    SIGNED
    UNSIGNED
    REAL
    COMPLEX
    LOGICAL

cdef struct Traits:
    Kind kind
    int size
    gc_kernel kernel

cdef Traits traits[<int>GC_BOOL + 1]
traits[<int>GC_INT8] = Traits(SIGNED, 1, GC_REDUCE_INT8)
traits[<int>GC_UINT8] = Traits(UNSIGNED, 1, GC_REDUCE_INT8)
traits[<int>GC_INT16] = Traits(SIGNED, 2, GC_REDUCE_INT16)
traits[<int>GC_UINT16] = Traits(UNSIGNED, 2, GC_REDUCE_INT16)
traits[<int>GC_INT32] = Traits(SIGNED, 4, GC_REDUCE_INT32)
traits[<int>GC_UINT32] = Traits(UNSIGNED, 4, GC_REDUCE_INT32)
traits[<int>GC_INT64] = Traits(SIGNED, 8, GC_REDUCE_INT64)
traits[<int>GC_UINT64] = Traits(UNSIGNED, 8, GC_REDUCE_INT64)
traits[<int>GC_FLOAT16] = Traits(REAL, 2, GC_REDUCE_FLOAT16)
traits[<int>GC_BFLOAT16] = Traits(REAL, 2, GC_REDUCE_BFLOAT16)
traits[<int>GC_FLOAT32] = Traits(REAL, 4, GC_REDUCE_FLOAT32)
traits[<int>GC_FLOAT64] = Traits(REAL, 8, GC_REDUCE_FLOAT64)
traits[<int>GC_COMPLEX64] = Traits(COMPLEX, 8, GC_REDUCE_FLOAT32)
traits[<int>GC_COMPLEX128] = Traits(COMPLEX, 16, GC_REDUCE_FLOAT64)
traits[<int>GC_BOOL] = Traits(LOGICAL, 1, GC_REDUCE_INT8)


cdef bint can_reduce(gc_operator operator, gc_element element) noexcept nogil:
    if <unsigned>element > <unsigned>GC_BOOL:
        return False
    cdef Kind kind = traits[<int>element].kind
    if operator in (GC_SUM, GC_PROD):
        return kind != LOGICAL
    if operator in (GC_MAX, GC_MIN):
        return kind in (SIGNED, UNSIGNED, REAL)
    if operator in (GC_LAND, GC_LOR, GC_LXOR):
        return kind in (SIGNED, UNSIGNED, LOGICAL)
    return operator in (GC_BAND, GC_BOR, GC_BXOR) and kind in (SIGNED, UNSIGNED)


cdef gc_kernel describe(
    gc_reduction *job, gc_operator operator, gc_element element, gc_address target,
    const Sources *sources, int64_t elements,
) noexcept nogil:
    cdef const Traits *of_element = &traits[<int>element]
    job.target, job.nbytes = target, elements * of_element.size
    job.first, job.stride, job.count = sources.first, sources.stride, sources.count
    job.own, job.own_index = sources.own, sources.own_index
    job.step = operator
    job.operands_are_wide, job.target_is_wide = sources.are_wide, sources.target_is_wide
    if sources.count == 1 and not (sources.are_wide or sources.target_is_wide):
        # Any integer kernel copies; the others would tidy NaNs.
        job.step = GC_BOR
        return GC_REDUCE_INT64
    if of_element.kind == SIGNED and operator == GC_MAX:
        job.step = GC_SIGNED_MAX
    elif of_element.kind == SIGNED and operator == GC_MIN:
        job.step = GC_SIGNED_MIN
    elif of_element.kind == COMPLEX and operator == GC_PROD:
        job.step = GC_COMPLEX_PROD
    return of_element.kernel


cdef int queue_reduce(
    Context *context, gc_stream stream, gc_operator operator, gc_element element, gc_address target,
    const Sources *sources, int64_t elements, Fault *fault,
) noexcept nogil:
    cdef gc_reduction job
    if not can_reduce(operator, element) or sources.count < 1 or elements < 0:
        failed(GC_INVALID_VALUE, "a reduction that is not defined", fault)
        return -1
    if elements == 0:
        return 0
    if why_no_kernels(context) != NULL:
        failed(GC_NOT_SUPPORTED, "reducing on a device that has no kernels", fault)
        return -1
    cdef gc_kernel kernel = describe(&job, operator, element, target, sources, elements)
    cdef int64_t vectors = (job.nbytes - 1) // <int>GC_VECTOR_BYTES + 1
    cdef int entered = enter(context, fault)
    if entered < 0:
        return -1
    cdef int result = launch(context, stream, kernel, &job, vectors, fault)
    leave(entered)
    return result


cdef void reduce_on_host(
    gc_operator operator, gc_element element, gc_address target, const Sources *sources,
    int64_t elements,
) noexcept nogil:
    cdef gc_reduction job
    cdef gc_kernel kernel = describe(&job, operator, element, target, sources, elements)
    gc_reduce_on_host(kernel, &job)


cdef void widen_on_host(
    gc_element element, float *target, const void *source, int64_t elements,
) noexcept nogil:
    gc_widen_on_host(element, target, source, elements)


cdef void narrow_on_host(
    gc_element element, void *target, const float *source, int64_t elements,
) noexcept nogil:
    gc_narrow_on_host(element, target, source, elements)
