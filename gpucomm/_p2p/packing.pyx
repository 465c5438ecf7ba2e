"""Scattered device buffers. Contiguous scratch stands in for them, so every route can carry them.
On a stream communicator it also stands in for a contiguous buffer that the receiver cannot read.

A pack goes into the user's stream from the user's thread. An unpack follows the copies that fill
the scratch. Without kernels, either may block the thread that queues it, and so it runs late.
"""

from libc.stdint cimport uintptr_t
from libc.stdlib cimport free, malloc
from libc.string cimport memcpy

from gpucomm._base.threads cimport assert_held
from gpucomm._driver.context cimport (
    DEVICE_STREAM, Context, context_of_memory, enter, internal_stream, leave,
)
from gpucomm._driver.pointer cimport query_memory
from gpucomm._driver.table cimport cu, driver_error, failed
from gpucomm._kernels.pack cimport prepare_layout, queue_pack, queue_unpack, queueing_may_block
from gpucomm._memory.api cimport Scratch, borrow
from gpucomm._message.buffer cimport LAYOUT_BYTES
from gpucomm._mpi.table cimport mpi, mpi_result, pack_items, unpack_items
from gpucomm._progress.api cimport (
    StreamOrder, fail_with, has_failed, is_complete, place_in_stream, progress_lock,
    record_done_event, stream_takes_work,
)

from mpi4py import MPI


cdef Message add_scratch(Arguments *args, Message message):
    cdef Fault fault
    cdef Context *context
    with nogil:
        context = context_of_memory(&args.buffer.memory, &fault)
    if context == NULL:
        raise driver_error(fault)
    cdef StreamOrder order = StreamOrder(0, 0, 0)
    if args.may_hand_over:
        order = place_in_stream(args.view_stream, context)
    cdef Scratch scratch = borrow(context, args.buffer.size, order.stream, order.place)
    cdef Message holder = Message.__new__(Message)
    holder.buffer, holder.owner = message.buffer, (message, scratch)
    cdef Message packed = message if message.packed_first is None else message.packed_first
    args.scratch, args.awaits_pack = scratch.address, &packed.awaits_pack
    return holder


cdef int stand_in(Operation *operation, Packing *packing, Arguments *args) noexcept nogil:
    cdef Fault fault
    cdef Buffer *buffer = &args.buffer
    if (
        buffer.scattered != NULL and prepare_layout(operation.context, buffer.scattered, &fault) < 0
        or query_memory(args.scratch, &buffer.memory, &fault) < 0
    ):
        return fail_with(operation, &fault)
    packing.layout, buffer.scattered = buffer.scattered, NULL
    packing.array, packing.scratch = <size_t>buffer.address, args.scratch
    packing.awaits_pack = args.awaits_pack
    packing.is_due = True
    packing.is_late = packing.layout != NULL and queueing_may_block(operation.context)
    buffer.address = <char *><size_t>args.scratch
    return 0


cdef int move_and_record(
    Context *context, Packing *packing, gc_stream stream, int64_t size, Fault *fault,
) noexcept nogil:
    cdef gc_address array = packing.array, packed = packing.scratch
    if packing.is_unpacking:
        if queue_unpack(context, stream, packing.layout, array, packed, size, fault) < 0:
            return -1
    elif packing.layout == NULL:
        if failed(cu.copy_on_device(packed, array, size, stream), "cuMemcpyDtoDAsync", fault):
            return -1
    elif queue_pack(context, stream, packing.layout, array, packed, size, fault) < 0:
        return -1
    return record_done_event(context, stream, &packing.done, fault)


cdef gc_stream start_move(
    Operation *operation, Packing *packing, StreamRole role, gc_stream stream, int64_t size,
) noexcept nogil:
    """Returns the stream that it is in, or NULL if the operation has failed."""
    cdef Fault fault
    cdef Context *context = operation.context
    cdef int entered = enter(context, &fault)
    packing.is_due = False
    if entered < 0:
        stream = NULL
    elif stream == NULL:
        stream = internal_stream(context, role, &fault)
    if stream != NULL and size > 0 and move_and_record(context, packing, stream, size, &fault) < 0:
        stream = NULL
    leave(entered)
    if stream == NULL:
        fail_with(operation, &fault)
    return stream


cdef int prepare_pack(Operation *operation, Packing *packing, Arguments *args) noexcept nogil:
    cdef gc_stream stream = args.buffer.stream
    if args.scratch == 0:
        return 0
    cdef int takes_work = 1
    if stream != NULL and args.ring_slot == NULL:  # a slot is taken only for one that does
        takes_work = stream_takes_work(operation, stream)
    if takes_work < 0 or stand_in(operation, packing, args) < 0:
        return -1
    if packing.is_late or not takes_work:
        packing.is_late = packing.awaits_pack[0] = True
        return 0
    args.buffer.stream = start_move(operation, packing, DEVICE_STREAM, stream, args.buffer.size)
    return -1 if args.buffer.stream == NULL else 0


cdef int prepare_unpack(Operation *operation, Packing *packing, Arguments *args) noexcept nogil:
    if args.buffer.scattered == NULL:
        return 0
    if stand_in(operation, packing, args) < 0:
        return -1
    packing.is_unpacking = True
    packing.is_late |= packing.awaits_pack[0]
    return 0


cdef void unpack_behind(
    Operation *operation, Packing *packing, StreamRole role, gc_stream stream, int64_t size,
) noexcept nogil:
    assert_held(&progress_lock)
    if packing.is_due and not packing.is_late and not has_failed(operation):
        start_move(operation, packing, role, stream, size)


cdef bint has_moved(Operation *operation, Packing *packing, int64_t size) noexcept nogil:
    assert_held(&progress_lock)
    if packing.is_due and not has_failed(operation):
        # The delay of one pass keeps it out of the nonblocking call that starts the operation.
        if not packing.was_put_off or packing.is_unpacking and packing.awaits_pack[0]:
            packing.was_put_off = True
            return False
        start_move(operation, packing, DEVICE_STREAM, NULL, size)
    if packing.is_unpacking:
        return is_complete(operation, &packing.done)
    return end_pack(operation, packing)


cdef bint end_pack(Operation *operation, Packing *packing) noexcept nogil:
    assert_held(&progress_lock)
    if not is_complete(operation, &packing.done):
        return False
    if packing.is_late:
        packing.awaits_pack[0] = False
    return True


# Moves bytes into and out of host buffers of any datatype.

cdef int prepare_repacking() except -1:
    global mebibyte_type
    mebibyte_type = MPI.BYTE.Create_contiguous(1 << 20).Commit().handle
    return 0


cdef void end_repacking() noexcept nogil:
    cdef Handle datatype = mebibyte_type
    mpi.type_free(&datatype)


cdef int unpack_part_of_item(
    const Buffer *target, int64_t index, const char *source, int64_t size, Fault *fault,
) noexcept nogil:
    """MPI unpacks only whole items, so the rest of this one is given what it holds already."""
    cdef int64_t item_size = target.size // target.count, lower_bound = 0, extent = 0
    cdef char *packed = <char *>malloc(item_size)
    if packed == NULL:
        return mpi_result(mpi.err_no_memory, fault)
    cdef int result = mpi_result(mpi.type_extent(target.datatype, &lower_bound, &extent), fault)
    cdef char *item = <char *>(<uintptr_t>target.address + index * extent)
    result = result or mpi_result(pack_items(item, 1, target.datatype, packed, item_size), fault)
    memcpy(packed, source, size)
    result = result or mpi_result(unpack_items(packed, item_size, item, 1, target.datatype), fault)
    free(packed)
    return result


cdef int unpack_on_host(
    const Buffer *target, const char *source, int64_t size, Fault *fault,
) noexcept nogil:
    if size == 0:
        return 0
    if target.layout == LAYOUT_BYTES:
        memcpy(target.address, source, size)
        return 0
    cdef int64_t item_size = target.size // target.count
    cdef int64_t items = size // item_size, whole = items * item_size
    cdef int result = 0
    if items:
        result = mpi_result(
            unpack_items(source, whole, target.address, items, target.datatype), fault
        )
    if result == 0 and whole < size:
        result = unpack_part_of_item(target, items, source + whole, size - whole, fault)
    return result


cdef int peek_on_host(
    const Buffer *source, char *target, int64_t size, Fault *fault,
) noexcept nogil:
    if source.layout == LAYOUT_BYTES:
        memcpy(target, source.address, size)
        return 0
    cdef int64_t item_size = source.size // source.count
    cdef int64_t items = (size + item_size - 1) // item_size
    if items * item_size == size:
        return mpi_result(pack_items(source.address, items, source.datatype, target, size), fault)
    cdef char *packed = <char *>malloc(items * item_size)
    if packed == NULL:
        return mpi_result(mpi.err_no_memory, fault)
    cdef int result = mpi_result(
        pack_items(source.address, items, source.datatype, packed, items * item_size), fault
    )
    if result == 0:
        memcpy(target, packed, size)
    free(packed)
    return result
