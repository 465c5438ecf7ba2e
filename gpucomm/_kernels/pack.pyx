"""Packs a layout's bytes on the device, and unpacks them: by one kernel, or else by copies."""

from libc.string cimport memset

from gpucomm._base.counters cimport count_fallback
from gpucomm._driver.context cimport enter, leave, relax_capture, restore_capture
from gpucomm._driver.table cimport GC_INVALID_VALUE, failed
from gpucomm._kernels.copies cimport move_by_copies
from gpucomm._kernels.module cimport GC_MOVE_FEW_AXES, GC_MOVE_MANY_AXES, launch, why_no_kernels
from gpucomm._kernels.run_tables cimport keep_for_stream, table_on_device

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
        count_fallback(reason)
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


cdef bint queueing_may_block(Context *context) noexcept nogil:
    return why_no_kernels(context) != NULL
