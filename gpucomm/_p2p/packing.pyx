"""Scattered device buffers. Contiguous scratch stands in for them, so every route can carry them.

A pack goes into the user's stream from the user's thread. An unpack follows the copies that fill
the scratch. Without kernels, either may block the thread that queues it, and so it runs late.
"""

from gpucomm._driver.context cimport (
    LANE_DEVICE, Context, context_of_memory, enter, lane_stream, leave,
)
from gpucomm._driver.pointer cimport query_memory
from gpucomm._driver.table cimport Fault, driver_error
from gpucomm._kernels.pack cimport queue_pack, queue_unpack, queueing_may_block
from gpucomm._memory.scratch cimport Scratch, borrow
from gpucomm._message.message cimport Buffer
from gpucomm._progress.events cimport has_passed, mark_work, stream_takes_work
from gpucomm._progress.operation cimport fail_driver, has_failed


cdef Message add_scratch(Call *call, Message message):
    cdef Fault fault
    cdef Context *context
    with nogil:
        context = context_of_memory(&call.buffer.memory, &fault)
    if context == NULL:
        raise driver_error(fault)
    cdef Scratch scratch = borrow(context, call.buffer.size)
    cdef Message holder = Message.__new__(Message)
    holder.buffer, holder.owner = message.buffer, (message, scratch)
    cdef Message packed = message if message.packed_first is None else message.packed_first
    call.scratch, call.awaits_pack = scratch.address, &packed.awaits_pack
    return holder


cdef int stand_in(Operation *operation, Packing *packing, Call *call) noexcept nogil:
    cdef Fault fault
    cdef Buffer *buffer = &call.buffer
    if query_memory(call.scratch, &buffer.memory, &fault) < 0:
        return fail_driver(operation, &fault)
    packing.layout, buffer.scattered = buffer.scattered, NULL
    packing.array, packing.scratch = <size_t>buffer.address, call.scratch
    packing.awaits_pack = call.awaits_pack
    packing.is_due = True
    packing.is_late = queueing_may_block(operation.context)
    buffer.address = <char *><size_t>call.scratch
    return 0


cdef int move_and_mark(
    Context *context, Packing *packing, gc_stream stream, int64_t size, Fault *fault,
) noexcept nogil:
    cdef gc_address array = packing.array, packed = packing.scratch
    if packing.is_unpacking:
        if queue_unpack(context, stream, packing.layout, array, packed, size, fault) < 0:
            return -1
    elif queue_pack(context, stream, packing.layout, array, packed, size, fault) < 0:
        return -1
    return mark_work(context, stream, &packing.done, fault)


cdef gc_stream start_move(
    Operation *operation, Packing *packing, Lane lane, gc_stream stream, int64_t size,
) noexcept nogil:
    """Returns the stream that it is in, or NULL if the operation has failed."""
    cdef Fault fault
    cdef Context *context = operation.context
    cdef int entered = enter(context, &fault)
    packing.is_due = False
    if entered < 0:
        stream = NULL
    elif stream == NULL:
        stream = lane_stream(context, lane, &fault)
    if stream != NULL and size > 0 and move_and_mark(context, packing, stream, size, &fault) < 0:
        stream = NULL
    leave(entered)
    if stream == NULL:
        fail_driver(operation, &fault)
    return stream


cdef int prepare_pack(Operation *operation, Packing *packing, Call *call) noexcept nogil:
    cdef gc_stream stream = call.buffer.stream
    if call.buffer.scattered == NULL:
        return 0
    cdef int takes_work = 1 if stream == NULL else stream_takes_work(operation, stream)
    if takes_work < 0 or stand_in(operation, packing, call) < 0:
        return -1
    if packing.is_late or not takes_work:
        packing.is_late = packing.awaits_pack[0] = True
        return 0
    call.buffer.stream = start_move(operation, packing, LANE_DEVICE, stream, call.buffer.size)
    return -1 if call.buffer.stream == NULL else 0


cdef int prepare_unpack(Operation *operation, Packing *packing, Call *call) noexcept nogil:
    if call.buffer.scattered == NULL:
        return 0
    if stand_in(operation, packing, call) < 0:
        return -1
    packing.is_unpacking = True
    packing.is_late |= packing.awaits_pack[0]
    return 0


cdef void unpack_behind(
    Operation *operation, Packing *packing, Lane lane, gc_stream stream, int64_t size,
) noexcept nogil:
    if packing.is_due and not packing.is_late and not has_failed(operation):
        start_move(operation, packing, lane, stream, size)


cdef bint has_moved(Operation *operation, Packing *packing, int64_t size) noexcept nogil:
    if packing.is_due and not has_failed(operation):
        # One turn's delay keeps it out of the nonblocking call that starts the operation.
        if not packing.was_put_off or packing.is_unpacking and packing.awaits_pack[0]:
            packing.was_put_off = True
            return False
        start_move(operation, packing, LANE_DEVICE, NULL, size)
    if packing.is_unpacking:
        return has_passed(operation, &packing.done)
    return end_pack(operation, packing)


cdef bint end_pack(Operation *operation, Packing *packing) noexcept nogil:
    if not has_passed(operation, &packing.done):
        return False
    if packing.is_late:
        packing.awaits_pack[0] = False
    return True
