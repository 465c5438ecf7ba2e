"""Packs a layout's bytes on the device, and unpacks them: by one kernel, or else by copies."""

from libc.stdlib cimport calloc, free, llabs, malloc
from libc.string cimport memcpy, memset

from gpucomm._base.counters cimport NO_KERNEL, count_fallback
from gpucomm._base.threads cimport (
    atomic_add, atomic_load, atomic_store, pthread_atfork, pthread_mutex_lock, pthread_mutex_t,
    pthread_mutex_unlock,
)
from gpucomm._driver.context cimport (
    UPLOAD_STREAM, enter, internal_stream, is_alive, leave, record_event, recycle_event,
    relax_capture, restore_capture,
)
from gpucomm._driver.pointer cimport Memory, query_memory
from gpucomm._driver.table cimport (
    GC_INVALID_VALUE, GC_MEMORY_TYPE_HOST, GC_MEMORY_TYPE_UNIFIED, GC_OUT_OF_MEMORY, GC_SUCCESS, cu,
    failed, gc_copy_2d, gc_event, gc_result,
)
from gpucomm._driver.worker cimport assert_may_block
from gpucomm._kernels.layout cimport RunTable, TableLink, run_holding
from gpucomm._kernels.module cimport GC_MOVE_FEW_AXES, GC_MOVE_MANY_AXES, launch, why_no_kernels

from gpucomm._base import resources

cdef extern from "gpucomm/kernels/parameters.h" nogil:
    ctypedef unsigned long long gc_u64
    enum:
        GC_FEW_AXES
        GC_MANY_AXES
    ctypedef struct gc_divisor:
        gc_u64 value
    ctypedef struct gc_axis:
        gc_divisor count
        gc_u64 stride
    ctypedef struct gc_move:
        gc_u64 first, packed, skipped, units, outer_stride
        unsigned width, unpack, axis_count
        gc_u64 table, run_count
        gc_divisor item_units, run_units
    ctypedef struct gc_few_axes:
        pass
    # It begins as gc_few_axes does, so it serves both kernels.
    ctypedef struct gc_many_axes:
        gc_move move
        gc_axis axes[<int>GC_MANY_AXES]

    gc_divisor gc_divide_by(gc_u64 value)

cdef enum:
    WIDEST_UNIT = 16


cdef int64_t widest_unit(const LayoutData *layout, gc_u64 bits) noexcept nogil:
    """The largest power of two that divides `bits`, and every step and length of the layout."""
    cdef int axis
    bits |= <gc_u64>WIDEST_UNIT | <gc_u64>layout.item_size
    if layout.runs != NULL:
        bits |= <gc_u64>layout.runs.alignment_bits
    for axis in range(layout.rank):
        bits |= <gc_u64>layout.dims[axis].stride
    return bits & (~bits + 1)


cdef void describe(
    gc_many_axes *parameters, const LayoutData *layout, gc_address base, gc_address packed,
    int64_t first_byte, int64_t nbytes, bint unpack,
) noexcept nogil:
    cdef gc_move *move = &parameters.move
    cdef int axis
    memset(parameters, 0, sizeof(gc_few_axes))
    move.first, move.packed, move.unpack = base + layout.offset, packed, unpack
    cdef int64_t width = widest_unit(layout, move.first | packed | <gc_u64>(first_byte | nbytes))
    move.width, move.skipped, move.units = width, first_byte // width, nbytes // width

    # The outermost axis so far. It needs no division, unless another comes to lie outside it.
    cdef int64_t count = layout.item_size // width
    move.outer_stride = width
    if layout.runs != NULL:
        move.run_count = layout.runs.count
        move.item_units = gc_divide_by(count)
        if layout.runs.common_length:
            move.run_units = gc_divide_by(layout.runs.common_length // width)
        count = 1
    for axis in range(layout.rank - 1, -1, -1):
        if count > 1:
            parameters.axes[move.axis_count].count = gc_divide_by(count)
            parameters.axes[move.axis_count].stride = move.outer_stride
            move.axis_count += 1
        count, move.outer_stride = layout.dims[axis].count, layout.dims[axis].stride


cdef int move_by_kernel(
    Context *context, gc_stream stream, const LayoutData *layout, gc_address base,
    gc_address packed, int64_t first_byte, int64_t nbytes, bint unpack, Fault *fault,
) noexcept nogil:
    cdef gc_many_axes parameters
    describe(&parameters, layout, base, packed, first_byte, nbytes, unpack)
    if layout.runs != NULL:
        parameters.move.table = table_on_device(context, layout.runs, fault)
        if parameters.move.table == 0:
            return -1
    kernel = GC_MOVE_FEW_AXES if parameters.move.axis_count <= GC_FEW_AXES else GC_MOVE_MANY_AXES
    if launch(context, stream, kernel, &parameters, parameters.move.units, fault) < 0:
        return -1
    return 0 if layout.runs == NULL else keep_for_stream(context, layout.runs, stream, fault)


cdef int queue_move(
    Context *context, gc_stream stream, const LayoutData *layout, gc_address base,
    gc_address packed, int64_t first_byte, int64_t nbytes, bint unpack, Fault *fault,
) noexcept nogil:
    cdef int result
    if first_byte < 0 or not 0 <= nbytes <= layout.size - first_byte:
        failed(GC_INVALID_VALUE, "moving bytes that the layout does not hold", fault)
        return -1
    if nbytes == 0:
        return 0
    cdef int entered = enter(context, fault)
    if entered < 0:
        return -1
    cdef const char *reason = why_no_kernels(context)
    # A bare launch is allowed while another thread captures a graph; the rest is not.
    cdef bint relaxed = reason != NULL or layout.runs != NULL
    cdef int mode = relax_capture() if relaxed else 0
    if reason == NULL:
        result = move_by_kernel(
            context, stream, layout, base, packed, first_byte, nbytes, unpack, fault
        )
    else:
        count_fallback(NO_KERNEL, reason)
        result = move_by_copies(stream, layout, base, packed, first_byte, nbytes, unpack, fault)
    if relaxed:
        restore_capture(mode)
    leave(entered)
    return result


cdef int queue_pack(
    Context *context, gc_stream stream, const LayoutData *layout, gc_address base,
    gc_address packed, int64_t nbytes, Fault *fault,
) noexcept nogil:
    return queue_move(context, stream, layout, base, packed, 0, nbytes, False, fault)


cdef int queue_unpack(
    Context *context, gc_stream stream, const LayoutData *layout, gc_address base,
    gc_address packed, int64_t nbytes, Fault *fault,
) noexcept nogil:
    return queue_move(context, stream, layout, base, packed, 0, nbytes, True, fault)


cdef int queue_pack_range(
    Context *context, gc_stream stream, const LayoutData *layout, gc_address base,
    gc_address packed, int64_t first_byte, int64_t nbytes, Fault *fault,
) noexcept nogil:
    return queue_move(context, stream, layout, base, packed, first_byte, nbytes, False, fault)


cdef int queue_unpack_range(
    Context *context, gc_stream stream, const LayoutData *layout, gc_address base,
    gc_address packed, int64_t first_byte, int64_t nbytes, Fault *fault,
) noexcept nogil:
    return queue_move(context, stream, layout, base, packed, first_byte, nbytes, True, fault)


cdef int queue_whole_array(
    Context *context, gc_stream stream, const LayoutData *layout, gc_address base,
    gc_address packed, bint unpack, Fault *fault,
) noexcept nogil:
    if not layout.is_contiguous:
        return queue_move(context, stream, layout, base, packed, 0, layout.size, unpack, fault)
    cdef gc_address first = base + layout.offset
    cdef gc_result code = cu.copy_on_device(
        first if unpack else packed, packed if unpack else first, layout.size, stream
    )
    return -failed(code, "cuMemcpyDtoDAsync", fault)


cdef int prepare_layout(Context *context, const LayoutData *layout, Fault *fault) noexcept nogil:
    if layout.runs == NULL or find_upload(context, layout.runs) != NULL:
        return 0
    if why_no_kernels(context) != NULL:
        return 0
    cdef int mode = relax_capture(), entered = enter(context, fault)
    cdef bint broken = entered < 0 or table_on_device(context, layout.runs, fault) == 0
    leave(entered)
    restore_capture(mode)
    return -broken


cdef bint queueing_may_block(Context *context) noexcept nogil:
    return why_no_kernels(context) != NULL


# Device copies of the run tables of irregular layouts.
#
# Allocating and freeing can wait for the whole device. So the memory of a table that is gone serves
# the next one, once the kernels that read it have finished.

cdef enum:
    SMALLEST_CAPACITY = 4096
    IDLE_LIMIT = 32 * 1024 * 1024  # checked when the pool grows

cdef struct Reader:
    gc_event finished
    Reader *next

cdef struct Upload:
    TableLink link  # first, so that a link is also its upload
    Context *context
    gc_address address
    int64_t capacity
    Reader *oldest_reader
    Reader *newest_reader
    Upload *next

# Guards `uploads`, and is held while allocating, so that a table is uploaded once. A launch with
# a table that is in place does not take it.
cdef pthread_mutex_t pool_lock
cdef pthread_mutex_t readers_lock
cdef Upload *uploads = NULL
cdef int64_t allocated_bytes = 0
cdef int64_t upload_count = 0


cdef Upload *find_upload(Context *context, RunTable *table) noexcept nogil:
    cdef Upload *upload = <Upload *>atomic_load(<int64_t *>&table.uploads)
    while upload != NULL and upload.context != context:
        upload = <Upload *>upload.link.next
    return upload


cdef bint drop_finished_readers(Upload *upload, bint context_lives) noexcept nogil:
    """True if none is left."""
    cdef Reader *reader
    pthread_mutex_lock(&readers_lock)
    while upload.oldest_reader != NULL:
        reader = upload.oldest_reader
        if context_lives:
            if cu.event_query(reader.finished) != GC_SUCCESS:
                break
            recycle_event(upload.context, reader.finished)
        upload.oldest_reader = reader.next
        free(reader)
    cdef bint unread = upload.oldest_reader == NULL
    pthread_mutex_unlock(&readers_lock)
    return unread


cdef bint free_on_device(Upload *upload) noexcept nogil:
    cdef Fault fault
    if not is_alive(upload.context):
        return drop_finished_readers(upload, False)
    cdef int entered = enter(upload.context, &fault)
    cdef bint freed = (
        entered >= 0 and drop_finished_readers(upload, True)
        and cu.device_free(upload.address) == GC_SUCCESS
    )
    leave(entered)
    return freed


cdef void free_idle(int64_t bytes_to_keep) noexcept nogil:
    cdef Upload **place = &uploads
    cdef Upload *upload
    cdef int64_t idle_bytes = 0
    while place[0] != NULL:
        upload = place[0]
        if atomic_load(&upload.link.is_abandoned):
            idle_bytes += upload.capacity
            if idle_bytes > bytes_to_keep and free_on_device(upload):
                idle_bytes -= upload.capacity
                atomic_add(&allocated_bytes, -upload.capacity)
                place[0] = upload.next
                free(upload)
                continue
        place = &upload.next


cdef Upload *idle_upload(Context *context, int64_t size, Fault *fault) noexcept nogil:
    global uploads
    cdef int64_t capacity = SMALLEST_CAPACITY
    while capacity < size:
        capacity *= 2
    cdef Upload *upload = uploads
    while upload != NULL:
        if (
            upload.context == context and upload.capacity == capacity
            and atomic_load(&upload.link.is_abandoned) and drop_finished_readers(upload, True)
        ):
            return upload
        upload = upload.next

    free_idle(IDLE_LIMIT)
    upload = <Upload *>calloc(1, sizeof(Upload))
    if upload == NULL:
        failed(GC_OUT_OF_MEMORY, "calloc", fault)
        return NULL
    if failed(cu.device_alloc(&upload.address, capacity), "cuMemAlloc", fault):
        free(upload)
        return NULL
    atomic_add(&allocated_bytes, capacity)
    upload.link.is_abandoned = True
    upload.context, upload.capacity, upload.next = context, capacity, uploads
    uploads = upload
    return upload


cdef Upload *upload_table(Context *context, RunTable *table, Fault *fault) noexcept nogil:
    assert_may_block("cuMemAlloc")
    cdef int64_t size = 2 * table.count * sizeof(int64_t)  # the starts follow the offsets
    cdef gc_stream internal = internal_stream(context, UPLOAD_STREAM, fault)
    cdef Upload *upload = NULL if internal == NULL else idle_upload(context, size, fault)
    if (
        upload == NULL
        or failed(
            cu.copy_to_device(upload.address, table.offsets, size, internal), "cuMemcpyHtoDAsync",
            fault
        )
        or failed(cu.stream_synchronize(internal), "cuStreamSynchronize", fault)
    ):
        return NULL
    atomic_add(&upload_count, 1)
    upload.link = TableLink(False, table.uploads)
    atomic_store(<int64_t *>&table.uploads, <int64_t>upload)
    return upload


cdef gc_address table_on_device(Context *context, RunTable *table, Fault *fault) noexcept nogil:
    """The table's copy in the context, ready for any stream. Zero means that `fault` is set."""
    cdef Upload *upload = find_upload(context, table)
    if upload == NULL:
        pthread_mutex_lock(&pool_lock)
        upload = find_upload(context, table)
        if upload == NULL:
            upload = upload_table(context, table, fault)
        pthread_mutex_unlock(&pool_lock)
    return 0 if upload == NULL else upload.address


cdef int keep_for_stream(
    Context *context, RunTable *table, gc_stream stream, Fault *fault,
) noexcept nogil:
    """Keeps that copy as it is until the work now in the stream is done. Returns -1, with nothing
    left running, on a fault."""
    cdef Upload *upload = find_upload(context, table)
    drop_finished_readers(upload, True)
    cdef Reader *reader = <Reader *>calloc(1, sizeof(Reader))
    if reader != NULL:
        reader.finished = record_event(context, stream, fault)
    if reader == NULL or reader.finished == NULL:
        free(reader)
        return -1 if failed(cu.stream_synchronize(stream), "cuStreamSynchronize", fault) else 0
    pthread_mutex_lock(&readers_lock)
    if upload.oldest_reader == NULL:
        upload.oldest_reader = reader
    else:
        upload.newest_reader.next = reader
    upload.newest_reader = reader
    pthread_mutex_unlock(&readers_lock)
    return 0


def _report():
    return {"bytes": atomic_load(&allocated_bytes), "uploads": atomic_load(&upload_count)}


def _reset():
    atomic_store(&upload_count, 0)


def _trim():
    cdef int mode
    if atomic_load(&allocated_bytes) == 0:
        return
    with nogil:
        mode = relax_capture()
        pthread_mutex_lock(&pool_lock)
        free_idle(0)
        pthread_mutex_unlock(&pool_lock)
        restore_capture(mode)


cdef void after_fork_in_child() noexcept nogil:
    """A child cannot use CUDA, and may find the locks held. With this, `_trim` takes none."""
    atomic_store(&allocated_bytes, 0)


pthread_atfork(NULL, NULL, after_fork_in_child)
resources.register("run_tables", report=_report, reset=_reset, trim=_trim)


# Packing without kernels: a 2D copy for each run, along the layout's longest dimension.
#
# A 2D copy cannot step backwards or by less than its width, so such rows are put in order on the
# host. No copy ever writes a gap: another stream may be writing there.

cdef enum:
    MAX_PITCH = 0x7FFFFFFF
    HOST_CHUNK = 4 * 1024 * 1024
    # Fewer or wider rows are quicker one by one than by a round trip to the host.
    MIN_HOST_ROWS = 8
    MAX_HOST_WIDTH = 16 * 1024

cdef struct CopyJob:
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


cdef int copy_2d(
    CopyJob *job, End target, End source, int64_t width, int64_t height,
) noexcept nogil:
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
    CopyJob *job, End target, End source, int64_t width, int64_t height,
) noexcept nogil:
    if copy_2d(job, target, source, width, height) < 0:
        return -1
    return -1 if failed(cu.stream_synchronize(job.stream), "cuStreamSynchronize", job.fault) else 0


cdef int reorder_chunk(
    CopyJob *job, End strided, End packed, int64_t width, int64_t height, char *scratch,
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
    CopyJob *job, End strided, End packed, int64_t width, int64_t height,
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


cdef int copy_run(CopyJob *job, gc_address run, gc_address packed, int64_t size) noexcept nogil:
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


cdef int copy_rows(
    CopyJob *job, End strided, End packed, int64_t width, int64_t height,
) noexcept nogil:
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


cdef int copy_items(
    CopyJob *job, End strided, End packed, int64_t first, int64_t nbytes, int64_t height,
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


cdef inline int64_t count_of(CopyJob *job, int axis) noexcept nogil:
    return job.first_count if axis == job.first_axis else job.layout.dims[axis].count


cdef int copy_box(CopyJob *job, int axis, End strided, End packed, int64_t size) noexcept nogil:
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
    CopyJob *job, int axis, End strided, End packed, int64_t steps, int64_t step_size,
) noexcept nogil:
    cdef int inner
    job.first_count, job.first_axis, job.row_axis = steps, axis, axis
    for inner in range(axis + 1, job.layout.rank):
        if count_of(job, inner) > count_of(job, job.row_axis):
            job.row_axis = inner
    return copy_box(job, axis, strided, packed, steps * step_size)


cdef int copy_range(
    CopyJob *job, int axis, End strided, End packed, int64_t size, int64_t first, int64_t nbytes,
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
    """Packs or unpacks with the driver's copies alone, and may wait for the stream. The context
    must be current, and capture relaxed. Returns -1, with nothing left running, on a fault."""
    cdef CopyJob job = CopyJob(stream, layout, unpack, fault, 0, 0, 0)
    cdef End strided = End(base + layout.offset, 0, False)
    if copy_range(&job, 0, strided, End(packed, 0, False), layout.size, first_byte, nbytes) == 0:
        return 0
    cu.stream_synchronize(stream)
    return -1
