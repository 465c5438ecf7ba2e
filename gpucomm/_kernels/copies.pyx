"""Packing without kernels: a 2D copy for each run, along the layout's longest dimension.

A 2D copy cannot step backwards or by less than its width, so such rows are put in order on the
host. No copy ever writes a gap: another stream may be writing there.
"""

from libc.stdlib cimport free, llabs, malloc
from libc.string cimport memcpy, memset

from gpucomm._driver.pointer cimport Memory, query_memory
from gpucomm._driver.table cimport (
    GC_INVALID_VALUE, GC_MEMORY_TYPE_HOST, GC_MEMORY_TYPE_UNIFIED, GC_OUT_OF_MEMORY, cu, failed,
    gc_copy_2d, gc_result,
)
from gpucomm._kernels.layout cimport RunTable

cdef enum:
    MAX_PITCH = 0x7FFFFFFF
    HOST_CHUNK = 4 * 1024 * 1024
    # Fewer or wider rows are quicker one by one than by a round trip to the host.
    MIN_HOST_ROWS = 8
    MAX_HOST_WIDTH = 16 * 1024

cdef struct Job:
    gc_stream stream
    const LayoutData *layout
    bint unpack
    Fault *fault
    int64_t first_count  # the current box: this many steps of `first_axis`, and all inside it
    int first_axis, row_axis

# Rows at one end of a copy.
cdef struct End:
    gc_address address
    int64_t pitch
    bint on_host


cdef inline End advanced(End end, int64_t rows) noexcept nogil:
    return End(end.address + rows * end.pitch, end.pitch, end.on_host)


cdef int copy_2d(Job *job, End target, End source, int64_t width, int64_t height) noexcept nogil:
    cdef gc_copy_2d copy
    memset(&copy, 0, sizeof(copy))
    copy.source.type = GC_MEMORY_TYPE_HOST if source.on_host else GC_MEMORY_TYPE_UNIFIED
    copy.target.type = GC_MEMORY_TYPE_HOST if target.on_host else GC_MEMORY_TYPE_UNIFIED
    copy.source.host, copy.source.device = <void *>source.address, source.address
    copy.target.host, copy.target.device = <void *>target.address, target.address
    copy.source.pitch, copy.target.pitch = source.pitch, target.pitch
    copy.width, copy.height = width, height
    return -1 if failed(cu.copy_2d(&copy, job.stream), "cuMemcpy2DAsync", job.fault) else 0


cdef int copy_and_wait(
    Job *job, End target, End source, int64_t width, int64_t height,
) noexcept nogil:
    if copy_2d(job, target, source, width, height) < 0:
        return -1
    return -1 if failed(cu.stream_synchronize(job.stream), "cuStreamSynchronize", job.fault) else 0


cdef int reorder_chunk(
    Job *job, End strided, End packed, int64_t width, int64_t height, char *scratch,
) noexcept nogil:
    cdef End rising = strided
    if strided.pitch < 0:
        rising = End(advanced(strided, height - 1).address, -strided.pitch, False)
    cdef End fetched = End(<gc_address>scratch, width, True)
    cdef char *ordered = scratch + width * height
    cdef int64_t row, span, step = min(rising.pitch, width)
    cdef int result
    if step < width:  # only when packing: the rows overlap, so their span has no gaps
        span = (height - 1) * step + width
        result = copy_and_wait(
            job, End(fetched.address, span, True), End(rising.address, span, False), span, 1
        )
    else:
        result = copy_and_wait(job, fetched, packed if job.unpack else rising, width, height)
    if result < 0:
        return -1
    for row in range(height):
        memcpy(
            ordered + row * width,
            scratch + (height - 1 - row if strided.pitch < 0 else row) * step, width,
        )
    return copy_and_wait(
        job, rising if job.unpack else packed, End(<gc_address>ordered, width, True), width, height
    )


cdef int reorder_on_host(
    Job *job, End strided, End packed, int64_t width, int64_t height,
) noexcept nogil:
    cdef int64_t done = 0, chunk_rows = min(<int>HOST_CHUNK // width, height)
    cdef int result = 0
    cdef char *scratch = <char *>malloc(2 * chunk_rows * width)
    if scratch == NULL:
        failed(GC_OUT_OF_MEMORY, "malloc", job.fault)
        return -1
    while done < height and result == 0:
        result = reorder_chunk(
            job, advanced(strided, done), advanced(packed, done), width,
            min(chunk_rows, height - done), scratch,
        )
        done += chunk_rows
    if result < 0:
        cu.stream_synchronize(job.stream)
    free(scratch)
    return result


cdef int copy_run(Job *job, gc_address run, gc_address packed, int64_t size) noexcept nogil:
    cdef Memory memory
    cdef gc_result code = cu.copy_on_device(
        run if job.unpack else packed, packed if job.unpack else run, size, job.stream
    )
    cdef int64_t head
    # Neighbouring allocations can look like one run, which no single copy may cover.
    if code == GC_INVALID_VALUE and query_memory(run, &memory, job.fault) == 0:
        head = memory.base + memory.size - run
        if 0 < head < size:
            if copy_run(job, run, packed, head) < 0:
                return -1
            return copy_run(job, run + head, packed + head, size - head)
    return -1 if failed(code, "cuMemcpyDtoDAsync", job.fault) else 0


cdef int copy_rows(Job *job, End strided, End packed, int64_t width, int64_t height) noexcept nogil:
    cdef End target = strided if job.unpack else packed, source = packed if job.unpack else strided
    cdef bint fits_2d = (
        cu.copy_2d != NULL and height > 1 and max(llabs(strided.pitch), packed.pitch) <= MAX_PITCH
    )
    cdef bint suits_host = (
        height >= MIN_HOST_ROWS and width <= MAX_HOST_WIDTH
        and not (job.unpack and llabs(strided.pitch) < width)
    )
    cdef int64_t row
    if fits_2d and (strided.pitch >= width or suits_host):
        if strided.pitch >= width:
            if copy_2d(job, target, source, width, height) == 0:
                return 0
        elif reorder_on_host(job, strided, packed, width, height) == 0:
            return 0
        # The driver may refuse a pitch, and the rows may lie in different allocations.
        if job.fault.code != GC_INVALID_VALUE:
            return -1
    for row in range(height):
        if copy_run(job, advanced(strided, row).address, advanced(packed, row).address, width) < 0:
            return -1
    return 0


cdef int64_t run_holding(const RunTable *runs, int64_t byte) noexcept nogil:
    cdef int64_t run = 0, beyond = runs.count, middle
    while beyond - run > 1:
        middle = (run + beyond) // 2
        if runs.starts[middle] <= byte:
            run = middle
        else:
            beyond = middle
    return run


cdef int copy_items(
    Job *job, End strided, End packed, int64_t first, int64_t nbytes, int64_t height,
) noexcept nogil:
    """An item's `nbytes` from byte `first` on, in each of `height` rows."""
    cdef const RunTable *runs = job.layout.runs
    if runs == NULL:
        strided.address += first
        return copy_rows(job, strided, packed, nbytes, height)
    cdef int64_t run = run_holding(runs, first), end = first + nbytes, width
    cdef End piece = strided
    while first < end:
        piece.address = strided.address + runs.offsets[run] + (first - runs.starts[run])
        width = min(runs.starts[run + 1], end) - first
        if copy_rows(job, piece, packed, width, height) < 0:
            return -1
        packed.address += width
        first += width
        run += 1
    return 0


cdef inline int64_t count_of(Job *job, int axis) noexcept nogil:
    return job.first_count if axis == job.first_axis else job.layout.dims[axis].count


cdef int copy_box(Job *job, int axis, End strided, End packed, int64_t size) noexcept nogil:
    """Loops over the axes from `axis` inwards, which hold `size` bytes, except the row axis."""
    if axis == job.layout.rank:
        return copy_items(job, strided, packed, 0, size, count_of(job, job.row_axis))
    cdef int64_t count = count_of(job, axis), stride = job.layout.dims[axis].stride
    size //= count
    if axis == job.row_axis:
        strided.pitch, packed.pitch = stride, size
        return copy_box(job, axis + 1, strided, packed, size)
    for _ in range(count):
        if copy_box(job, axis + 1, strided, packed, size) < 0:
            return -1
        strided.address += stride
        packed.address += size
    return 0


cdef int copy_steps(
    Job *job, int axis, End strided, End packed, int64_t steps, int64_t step_size,
) noexcept nogil:
    cdef int inner
    job.first_count, job.first_axis, job.row_axis = steps, axis, axis
    for inner in range(axis + 1, job.layout.rank):
        if count_of(job, inner) > count_of(job, job.row_axis):
            job.row_axis = inner
    return copy_box(job, axis, strided, packed, steps * step_size)


cdef int copy_range(
    Job *job, int axis, End strided, End packed, int64_t size, int64_t first, int64_t nbytes,
) noexcept nogil:
    """Part of the `size` bytes from `axis` inwards: a step's end, whole steps, a step's start."""
    if axis == job.layout.rank:
        return copy_items(job, strided, packed, first, nbytes, 1)
    cdef int64_t step_size = size // job.layout.dims[axis].count, into_step, piece
    cdef End step = strided
    cdef int result = 0
    while nbytes > 0 and result == 0:
        step.address = strided.address + first // step_size * job.layout.dims[axis].stride
        into_step = first % step_size
        if into_step == 0 and nbytes >= step_size:
            piece = nbytes - nbytes % step_size
            result = copy_steps(job, axis, step, packed, piece // step_size, step_size)
        else:
            piece = min(nbytes, step_size - into_step)
            result = copy_range(job, axis + 1, step, packed, step_size, into_step, piece)
        packed.address += piece
        first += piece
        nbytes -= piece
    return result


cdef int move_by_copies(
    gc_stream stream, const LayoutData *layout, gc_address base, gc_address packed,
    int64_t first_byte, int64_t nbytes, bint unpack, Fault *fault,
) noexcept nogil:
    cdef Job job = Job(stream, layout, unpack, fault, 0, 0, 0)
    cdef End strided = End(base + layout.offset, 0, False)
    if copy_range(&job, 0, strided, End(packed, 0, False), layout.size, first_byte, nbytes) == 0:
        return 0
    cu.stream_synchronize(stream)
    return -1
