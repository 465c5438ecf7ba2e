"""A small send on a stream communicator, which like any small send does not wait for its match.

The stream copies it into the send ring. That copy is all that the program's request stands for. A
rendezvous that nobody waits for carries it on.
"""

from gpucomm._base.counters cimport NO_SCRATCH, count_fallback
from gpucomm._driver.context cimport Context, context_of_memory
from gpucomm._driver.table cimport Fault
from gpucomm._kernels.pack cimport queueing_may_block
from gpucomm._p2p.arguments cimport anchor_comm
from gpucomm._p2p.rendezvous_send cimport prepare_rendezvous_send, take_pack_event
from gpucomm._p2p.send_ring cimport RingSlot, take_ring_slot
from gpucomm._progress.api cimport (
    FINISHED, WAITING, Handover, Progress, has_failed, is_handed_over, new_operation,
    place_in_stream, release_operation, stream_takes_work, submit_later,
)


cdef struct CopiedSend:
    Operation operation
    Arguments args
    Operation *rendezvous  # until it is submitted
    Handover handover


cdef Progress await_copy(Operation *operation) noexcept nogil:
    return FINISHED if is_handed_over(operation, &(<CopiedSend *>operation).handover) else WAITING


cdef Progress start_rendezvous(Operation *operation) noexcept nogil:
    """Its first step is taken here, which gives it its place among the sends."""
    cdef CopiedSend *send = <CopiedSend *>operation
    cdef Operation *rendezvous = send.rendezvous
    rendezvous.is_abandoned = rendezvous.is_repeatable = operation.is_abandoned
    rendezvous.is_unobserved = rendezvous.polls_lazily = True
    rendezvous.activity = operation.activity
    if rendezvous.advance(rendezvous) == FINISHED:
        operation.failure = rendezvous.failure
    else:
        if not (rendezvous.was_sent or operation.is_abandoned):
            anchor_comm(&send.args)
        submit_later(rendezvous)
    operation.was_sent = not (operation.is_abandoned or has_failed(operation))
    release_operation(rendezvous)
    operation.advance = await_copy
    return await_copy(operation)


cdef RingSlot *take_slot_for(Operation *operation, const Arguments *args) noexcept nogil:
    """A failure is left for the other way to meet again."""
    cdef Fault fault
    cdef RingSlot *slot
    cdef Context *context = context_of_memory(&args.buffer.memory, &fault)
    operation.context = context
    if context == NULL or stream_takes_work(operation, args.view_stream) != 1:
        return NULL
    if args.buffer.scattered != NULL and queueing_may_block(context):
        return NULL
    if (slot := take_ring_slot(context, args.view_stream, args.buffer.size)) == NULL:
        count_fallback(
            NO_SCRATCH, "the send ring had no room, so a small send waited for its stream"
        )
    return slot


cdef Operation *prepare_copied_send(const Arguments *args) noexcept nogil:
    cdef Operation *operation = new_operation(sizeof(CopiedSend), start_rendezvous, args.comm)
    cdef CopiedSend *send = <CopiedSend *>operation
    if operation == NULL:
        return NULL
    cdef RingSlot *slot = take_slot_for(operation, args)
    cdef Operation *rendezvous = NULL
    if slot != NULL:
        send.args = args[0]
        send.args.ring_slot, send.args.scratch = slot, slot.address
        rendezvous = prepare_rendezvous_send(&send.args)
    if rendezvous == NULL or has_failed(rendezvous):
        release_operation(operation)
        return rendezvous
    send.rendezvous = rendezvous
    send.handover.stream, send.handover.is_in_stream = args.view_stream, True
    send.handover.stream_name = place_in_stream(args.view_stream, operation.context).stream
    send.handover.done = take_pack_event(rendezvous)
    return operation
