"""Carries out one step: a message through the transport, or work on the GPU or the host.

A rank that has failed goes through the rest of its steps all the same, so that nobody waits for
it. It discards what it receives, and sends empty messages, which fail their receivers in turn.
"""

from libc.stdint cimport int64_t
from libc.stdlib cimport free, malloc
from libc.string cimport memset

from gpucomm._base.threads cimport atomic_load, atomic_store
from gpucomm._collectives.plan cimport HOST, Place, Plan
from gpucomm._collectives.schedule.host_memory cimport copy_on_host
from gpucomm._collectives.schedule.host_steps cimport reduce_by_mpi
from gpucomm._collectives.schedule.segment cimport (
    COPY, DUE, OVER, RECEIVE, REDUCTION, RUNNING, SEND, Piece,
)
from gpucomm._driver.context cimport (
    LANE_DEVICE, LANE_DOWNLOAD, LANE_UPLOAD, Context, Lane, enter, lane_stream, leave,
)
from gpucomm._driver.table cimport Fault, gc_stream
from gpucomm._kernels.pack cimport queue_pack_range, queue_unpack_range
from gpucomm._kernels.reduce cimport queue_reduce, reduce_on_host
from gpucomm._mpi.collectives cimport kind_name
from gpucomm._mpi.table cimport bytes_in, mpi
from gpucomm._p2p.arguments cimport Call
from gpucomm._p2p.calls cimport needs_envelope
from gpucomm._p2p.eager_send cimport prepare_plain_send
from gpucomm._p2p.receive cimport post_prepared_receive, prepare_receive
from gpucomm._p2p.rendezvous_send cimport prepare_large_send
from gpucomm._progress.engine cimport submit_later
from gpucomm._progress.events cimport has_passed, mark_work, start_copy
from gpucomm._progress.operation cimport (
    TRANSFER_FAILURE, fail, fail_driver, fail_mpi, has_failed, release_operation,
)


cdef void start_message(Operation *operation, Step *step, int tag) noexcept nogil:
    cdef Piece piece = step.source if step.kind == SEND else step.target
    cdef Operation *message
    cdef Call call
    step.is_void = has_failed(operation)
    if step.is_void:
        if step.kind == RECEIVE:
            step.discarded = <char *>malloc(piece.size)
        piece = Piece(HOST, step.discarded, piece.size if step.discarded else 0, NULL, NULL, 0)
    memset(&call, 0, sizeof(Call))
    call.channel, call.comm = operation.channel, operation.channel.private_comm
    call.peer, call.tag = step.peer, tag
    call.buffer.address, call.buffer.datatype = piece.address, mpi.byte
    call.buffer.count = call.buffer.size = piece.size
    if piece.place != HOST:
        call.buffer.memory = piece.memory[0]
    elif step.whole_block != NULL and step.whole_block.count and not step.is_void:
        call.buffer.count, call.buffer.datatype = step.whole_block.count, step.whole_block.datatype
        call.buffer.layout = step.whole_block.packing

    if step.kind == RECEIVE:
        message = prepare_receive(&call)
    elif needs_envelope(&call):
        message = prepare_large_send(&call)
    else:
        message = prepare_plain_send(&call)
    step.message = message
    if message == NULL:
        fail_mpi(operation, mpi.err_no_memory)
        return
    if has_failed(message):
        message.is_abandoned = True
        atomic_store(&message.cancel_wanted, 1)
    elif step.kind == RECEIVE:
        post_prepared_receive(message, NULL)
    submit_later(message)


cdef void take_failure(Operation *operation, const Operation *message) noexcept nogil:
    if has_failed(message) and not has_failed(operation):
        operation.failure = message.failure


cdef bint has_reached_mpi(const Step *step) noexcept nogil:
    return step.state == OVER or step.message != NULL and step.message.was_sent


cdef void replace_if_unposted(Operation *operation, Step *step, int tag) noexcept nogil:
    """The peer still expects a message, or has one on its way."""
    cdef Operation *message = step.message
    if step.is_void or message == NULL:
        return
    if message.is_abandoned or (
        step.kind == SEND and atomic_load(&message.finished) and not message.was_sent
    ):
        take_failure(operation, message)
        release_operation(message)
        start_message(operation, step, tag)


cdef inline bint is_short(const Step *step, int64_t size) noexcept nogil:
    return size == 0 or size < step.target.size and step.whole_block == NULL


cdef bint message_is_over(Operation *operation, const Plan *plan, Step *step) noexcept nogil:
    cdef Operation *message = step.message
    if message != NULL:
        if not atomic_load(&message.finished):
            operation.activity.obstacles |= message.activity.obstacles
            return False
        take_failure(operation, message)
        if step.kind == RECEIVE and is_short(step, bytes_in(&message.status)):
            fail(
                operation, TRANSFER_FAILURE,
                "%s did not get its %lld bytes from rank %d: that rank has failed, or its count "
                "differs", kind_name(plan.kind), <long long>step.target.size, step.peer,
            )
        release_operation(message)
    step.message = NULL
    free(step.discarded)
    return True


cdef int queue_kernel(
    Context *context, gc_stream stream, const Plan *plan, const Step *step, Fault *fault,
) noexcept nogil:
    cdef const Piece *source = &step.source
    cdef const Piece *target = &step.target
    if step.kind == REDUCTION:
        return queue_reduce(
            context, stream, plan.reduction.operator, plan.reduction.element,
            <size_t>target.address, &step.operands, step.items, fault,
        )
    if source.layout != NULL:
        return queue_pack_range(
            context, stream, source.layout, <size_t>source.address, <size_t>target.address,
            source.offset, source.size, fault,
        )
    return queue_unpack_range(
        context, stream, target.layout, <size_t>target.address, <size_t>source.address,
        target.offset, target.size, fault,
    )


cdef int start_kernel(Context *context, const Plan *plan, Step *step, Fault *fault) noexcept nogil:
    cdef int result = -1, entered = enter(context, fault)
    if entered < 0:
        return -1
    cdef gc_stream stream = lane_stream(context, LANE_DEVICE, fault)
    if stream != NULL and queue_kernel(context, stream, plan, step, fault) == 0:
        result = mark_work(context, stream, &step.marker, fault)
    leave(entered)
    return result


cdef void work_on_host(Operation *operation, const Plan *plan, Step *step) noexcept nogil:
    cdef int code = 0
    if step.kind == COPY:
        copy_on_host(&step.target, &step.source)
    elif plan.reduction.is_ours:
        reduce_on_host(
            plan.reduction.operator, plan.reduction.element, <size_t>step.target.address,
            &step.operands, step.items,
        )
    else:
        code = reduce_by_mpi(&plan.reduction, step.target.address, &step.operands, step.items)
    if code != 0:
        fail_mpi(operation, code)


cdef void start_work(Operation *operation, const Plan *plan, Step *step) noexcept nogil:
    cdef Place target = step.target.place
    cdef Place source = step.source.place if step.kind == COPY else target
    cdef Lane lane = LANE_DEVICE
    cdef Fault fault
    cdef int result
    if step.kind == COPY and step.source.size != step.target.size:
        fail_mpi(operation, mpi.err_truncate)
    if has_failed(operation):
        return
    if target == HOST and source == HOST:
        work_on_host(operation, plan, step)
        return
    cdef Context *context = plan.workspaces[<int>(source if target == HOST else target)].context
    if step.kind == REDUCTION or step.source.layout != NULL or step.target.layout != NULL:
        result = start_kernel(context, plan, step, &fault)
    else:
        if target == HOST or source == HOST:
            lane = LANE_DOWNLOAD if target == HOST else LANE_UPLOAD
        result = start_copy(
            context, lane, NULL, step.target.address, step.source.address, step.source.size,
            &step.marker, &fault,
        )
    if result < 0:
        fail_driver(operation, &fault)


cdef bint advance_step(Operation *operation, Segment *segment, Step *step, int tag) noexcept nogil:
    cdef bint is_message = step.kind in (SEND, RECEIVE), is_over, was_due = step.state == DUE
    if was_due:
        if step.earlier_send >= 0 and not has_reached_mpi(&segment.steps[step.earlier_send]):
            return False
        step.state = RUNNING
        if is_message:
            start_message(operation, step, tag)
        else:
            start_work(operation, segment.plan, step)
    if is_message:
        replace_if_unposted(operation, step, tag)
        is_over = message_is_over(operation, segment.plan, step)
    else:
        is_over = has_passed(operation, &step.marker)
    if is_over:
        step.state = OVER
    return was_due or is_over
