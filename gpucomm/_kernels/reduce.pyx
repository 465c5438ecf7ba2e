"""The kernels that take many buffers: they combine operands element by element, or make copies side
by side. Each reduction has a twin on the host."""

from libc.string cimport memset

from gpucomm._driver.context cimport enter, leave
from gpucomm._driver.table cimport GC_INVALID_VALUE, GC_NOT_SUPPORTED, failed
from gpucomm._kernels.module cimport (
    GC_COPY_MANY, GC_REDUCE_BFLOAT16, GC_REDUCE_FLOAT16, GC_REDUCE_FLOAT32, GC_REDUCE_FLOAT64,
    GC_REDUCE_INT8, GC_REDUCE_INT16, GC_REDUCE_INT32, GC_REDUCE_INT64, gc_kernel, launch,
    most_threads, why_no_kernels,
)

cdef extern from "gpucomm/kernels/host.h" nogil:
    ctypedef unsigned long long gc_u64
    enum:
        GC_SIGNED_MAX
        GC_SIGNED_MIN
        GC_COMPLEX_PROD
        GC_VECTOR_BYTES
        GC_LOADS
        GC_ROW_BYTES
        GC_COPY_THREADS
    ctypedef struct gc_reduction:
        gc_u64 first, stride, own, nbytes, head, body
        int count, own_index, target_count
        unsigned step, operands_are_wide, target_is_wide, operand_bits
        gc_u64 operands[<int>GC_MAX_LISTED]
        gc_u64 targets[<int>GC_MAX_LISTED]
    ctypedef struct gc_copy:
        gc_u64 target, source, nbytes
        unsigned first_thread, threads
    ctypedef struct gc_copies:
        gc_u64 count
        gc_copy copies[<int>GC_MAX_LISTED]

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


cdef void list_addresses(
    gc_reduction *job, gc_address target, const Targets *others, const Sources *sources,
) noexcept nogil:
    cdef int index
    for index in range(min(sources.count, <int>GC_MAX_LISTED)):
        if sources.listed != NULL:
            job.operands[index] = sources.listed[index] + sources.first
        elif index == sources.own_index:
            job.operands[index] = sources.own
        else:
            job.operands[index] = sources.first + index * sources.stride
    for index in range(0 if others == NULL else others.count):
        job.targets[job.target_count] = others.listed[index] + others.offset
        job.target_count += 1
    if target:
        job.targets[job.target_count] = target
        job.target_count += 1


cdef int64_t find_body(gc_reduction *job, int element_size) noexcept nogil:
    """Returns the threads that it can use. Operands that are out of step leave it no body."""
    cdef gc_u64 head = -job.operands[0] % <int>GC_VECTOR_BYTES, apart = 0
    cdef int index
    for index in range(min(job.count, <int>GC_MAX_LISTED)):
        apart |= job.operands[index] ^ job.operands[0]
    while 1 << job.operand_bits < min(job.count, <int>GC_LOADS):
        job.operand_bits += 1
    cdef gc_u64 rows = <int>GC_LOADS >> job.operand_bits, tile = rows * <int>GC_ROW_BYTES
    if not (
        job.count > GC_MAX_LISTED or job.operands_are_wide or apart % <int>GC_VECTOR_BYTES
        or head % element_size or head and job.target_is_wide or job.nbytes < head + tile
    ):
        job.head, job.body = head, (job.nbytes - head) // tile * tile
    return (job.body // rows + job.nbytes - job.body) // <int>GC_VECTOR_BYTES + 2


cdef gc_kernel describe(
    gc_reduction *job, gc_operator operator, gc_element element, gc_address target,
    const Targets *others, const Sources *sources, int64_t elements,
) noexcept nogil:
    cdef const Traits *of_element = &traits[<int>element]
    memset(job, 0, sizeof(gc_reduction))
    list_addresses(job, target, others, sources)
    job.nbytes = elements * of_element.size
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


cdef int launch_in(
    Context *context, gc_stream stream, gc_kernel kernel, void *parameters, int64_t threads,
    Fault *fault,
) noexcept nogil:
    cdef int entered = enter(context, fault)
    if entered < 0:
        return -1
    cdef int result = launch(context, stream, kernel, parameters, threads, fault)
    leave(entered)
    return result


cdef int require_kernels(Context *context, Fault *fault) noexcept nogil:
    if why_no_kernels(context) == NULL:
        return 0
    return -failed(GC_NOT_SUPPORTED, "a launch on a device that has no kernels", fault)


cdef int queue_reduce(
    Context *context, gc_stream stream, gc_operator operator, gc_element element, gc_address target,
    const Targets *others, const Sources *sources, int64_t elements, Fault *fault,
) noexcept nogil:
    cdef gc_reduction job
    if not can_reduce(operator, element) or sources.count < 1 or elements < 0:
        failed(GC_INVALID_VALUE, "a reduction that is not defined", fault)
        return -1
    if elements == 0:
        return 0
    if require_kernels(context, fault) < 0:
        return -1
    cdef gc_kernel kernel = describe(&job, operator, element, target, others, sources, elements)
    cdef int64_t threads = find_body(&job, traits[<int>element].size)
    return launch_in(context, stream, kernel, &job, threads, fault)


cdef int queue_copies(
    Context *context, gc_stream stream, const Copy *copies, int count, Fault *fault,
) noexcept nogil:
    cdef gc_copies job
    cdef int64_t total = 0, threads = 0, groups
    cdef int index
    if require_kernels(context, fault) < 0:
        return -1
    memset(&job, 0, sizeof(gc_copies))
    for index in range(count):
        total += copies[index].size
    # Each copy's threads are rounded up to whole groups, and all must fit in the grid.
    cdef int64_t spare_groups = max(most_threads(context) // <int>GC_COPY_THREADS - count, 0)
    cdef int64_t bytes_per_group = total + 1 if spare_groups == 0 else max(
        total // spare_groups + 1, <int64_t>GC_COPY_THREADS * <int>GC_VECTOR_BYTES
    )
    for index in range(count):
        groups = (copies[index].size - 1) // bytes_per_group + 1
        job.copies[index] = gc_copy(
            copies[index].target, copies[index].source, copies[index].size, threads,
            groups * <int>GC_COPY_THREADS,
        )
        threads += groups * <int>GC_COPY_THREADS
    job.count = count
    return launch_in(context, stream, GC_COPY_MANY, &job, threads, fault)


cdef void reduce_on_host(
    gc_operator operator, gc_element element, gc_address target, const Sources *sources,
    int64_t elements,
) noexcept nogil:
    cdef gc_reduction job
    cdef gc_kernel kernel = describe(&job, operator, element, target, NULL, sources, elements)
    gc_reduce_on_host(kernel, &job)


cdef void widen_on_host(
    gc_element element, float *target, const void *source, int64_t elements,
) noexcept nogil:
    gc_widen_on_host(element, target, source, elements)


cdef void narrow_on_host(
    gc_element element, void *target, const float *source, int64_t elements,
) noexcept nogil:
    gc_narrow_on_host(element, target, source, elements)
