"""Which of a stream communicator's calls can be left to its stream, and what they need at hand."""

from libc.stdint cimport int64_t

from gpucomm._base.threads cimport atomic_load
from gpucomm._driver.context cimport (
    context_from_handle, context_of_memory, context_of_stream, relax_capture, restore_capture,
)
from gpucomm._driver.devices cimport context_in_use
from gpucomm._driver.pointer cimport MEMORY_DEVICE, is_on_device
from gpucomm._driver.table cimport (
    GC_STREAM_LEGACY, GC_STREAM_PER_THREAD, GC_SUCCESS, Fault, cu, driver_loaded, gc_context,
)
from gpucomm._kernels.module cimport why_no_kernels
from gpucomm._memory.api cimport reserve_scratch, why_not_exportable
from gpucomm._p2p.send_ring cimport allocate_send_ring
from gpucomm._routes.api cimport allocate_pattern, routes_that_queue, stand_by_in

import contextlib

from gpucomm._base import settings
from gpucomm._base.errors import DriverError

cdef int64_t largest_stand_in = settings.SCRATCH_LIMIT // 2  # or the pool would not keep it


cdef Context *home_of(gc_stream stream) except? NULL:
    cdef gc_context handle = NULL
    cdef Fault fault
    if stream == GC_STREAM_LEGACY or stream == GC_STREAM_PER_THREAD:
        return context_in_use(-1)
    if cu.stream_context(stream, &handle) != GC_SUCCESS:
        return NULL
    return context_from_handle(handle, &fault)


cdef int warm_up(gc_stream stream) except -1:
    """A failure is left for the call that needs the thing, since the other ranks go on."""
    cdef Context *context
    cdef int mode
    with contextlib.suppress(DriverError):
        if not driver_loaded or (context := home_of(stream)) == NULL:
            return 0
        with nogil:
            mode = relax_capture()
            why_no_kernels(context)
            allocate_send_ring(context)
            allocate_pattern(context)
            stand_by_in(context)
            restore_capture(mode)
        reserve_scratch(context)
    return 0


cdef bint can_queue_in(Communicator *comm, Context *context, gc_stream stream) noexcept nogil:
    cdef Fault fault
    return (
        context != NULL and not atomic_load(&comm.lacks_ipc_events)
        and context_of_stream(context, stream, &fault) == context
    )


cdef bint may_hand_over(const Arguments *args, bint is_send) noexcept nogil:
    cdef Fault fault
    if not is_on_device(&args.buffer.memory):
        return False
    if is_send and not atomic_load(&args.comm.peers[args.peer].routes) & routes_that_queue:
        return False
    return can_queue_in(args.comm, context_of_memory(&args.buffer.memory, &fault), args.view_stream)


cdef bint needs_stand_in(const Arguments *args) noexcept nogil:
    return (
        args.may_hand_over and args.buffer.memory.kind != MEMORY_DEVICE
        and args.buffer.size <= largest_stand_in and args.peer != args.comm.rank
        and why_not_exportable(&args.buffer.memory, <size_t>args.buffer.address) != NULL
    )
