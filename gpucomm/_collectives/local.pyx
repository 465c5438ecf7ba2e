"""Reduce_local by the reduction kernels."""

from libc.stdint cimport int64_t, uintptr_t
from libc.string cimport memset

from gpucomm._arrays.api cimport FOR_WRITING, WITH_STREAM
from gpucomm._collectives.plan cimport Reduction
from gpucomm._collectives.planning cimport choose_arithmetic, read_reduction
from gpucomm._driver.context cimport (
    DEVICE_STREAM, Context, enter, internal_stream, leave, relax_capture, restore_capture,
)
from gpucomm._driver.devices cimport context_of, wait_for_stream
from gpucomm._driver.pointer cimport is_on_device
from gpucomm._driver.table cimport Fault, driver_error, gc_address, gc_stream
from gpucomm._kernels.module cimport why_no_kernels
from gpucomm._kernels.reduce cimport Sources, queue_reduce
from gpucomm._message.blocks cimport FORM_EQUAL, Argument, parse_blocks


cdef Context *context_for_kernel(Argument argument) except? NULL:
    if argument.side.is_scattered or not is_on_device(&argument.side.memory):
        return NULL
    return context_of(&argument.side.memory)


def reduce_on_device(op, inbuf, inoutbuf) -> bool:
    """False, with nothing done, unless a kernel applies."""
    cdef Argument source = parse_blocks(inbuf, FORM_EQUAL, 1, NULL, WITH_STREAM)
    cdef Argument target = parse_blocks(inoutbuf, FORM_EQUAL, 1, NULL, WITH_STREAM | FOR_WRITING)
    cdef Context *context = context_for_kernel(target)
    cdef int64_t items = target.side.operand.count
    cdef Reduction reduction
    cdef Fault fault
    cdef int mode, entered, result = 1
    if context == NULL or context_for_kernel(source) != context or not (op and op.is_predefined):
        return False
    memset(&reduction, 0, sizeof(reduction))
    read_reduction(&reduction, op, source, target)
    choose_arithmetic(&reduction, op)
    if not reduction.is_ours or source.side.block_size != target.side.block_size:
        return False
    cdef gc_address[2] operands = [
        <uintptr_t>source.side.blocks.address, <uintptr_t>target.side.blocks.address
    ]
    cdef Sources both = Sources(0, 0, 2, -1, 0, False, False, &operands[0])
    wait_for_stream(source.side.stream, context)
    wait_for_stream(target.side.stream, context)
    cdef gc_stream stream = NULL
    with nogil:
        mode = relax_capture()
        entered = enter(context, &fault)
        if entered < 0 or (stream := internal_stream(context, DEVICE_STREAM, &fault)) == NULL:
            result = -1
        elif why_no_kernels(context) == NULL:
            result = queue_reduce(
                context, stream, reduction.operator, reduction.element, operands[1], NULL, &both,
                items, &fault,
            )
        leave(entered)
        restore_capture(mode)
    if result < 0:
        raise driver_error(fault)
    wait_for_stream(stream, context)
    return result == 0
