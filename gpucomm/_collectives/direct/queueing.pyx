"""A direct collective on a stream communicator, whose steps are queued in one wait stream.

Each rank decides alone. Where it says that its buffers are ready or its kernels have ended, it
either names an event or has waited on the host; and a peer that cannot wait for an event asks.
"""

from libc.stdlib cimport free
from libc.string cimport memcpy

from gpucomm._base.threads cimport atomic_load
from gpucomm._collectives.direct.reach cimport place_of_kernels
from gpucomm._collectives.plan cimport ABLE, allocate_or_abort
from gpucomm._driver.table cimport Fault, cu, failed
from gpucomm._memory.api cimport Mapping, release_requested_mapping
from gpucomm._progress.api cimport (
    Handover, PeerEvent, StreamOrder, WaitStream, acknowledge_event, come_after, fail_with,
    has_failed, is_complete, is_handed_over, make_wait, mark_end, note_queued_work,
    record_interprocess_event, release_event, report_if_broken, take_wait_stream,
)


cdef void begin_queueing(Operation *operation, Plan *plan, Event *ready_events) noexcept nogil:
    if plan.handover.stream == NULL or plan.readiness != ABLE or has_failed(operation):
        return
    operation.context = plan.workspaces[<int>place_of_kernels(plan)].context
    # The communicator stands for the peers' streams.
    cdef WaitStream *wait_stream = take_wait_stream(
        operation.context, plan.order, StreamOrder(0, <size_t>plan.comm, 0)
    )
    if (
        wait_stream != NULL and make_wait(wait_stream, ready_events[0].handle)
        and make_wait(wait_stream, ready_events[1].handle)
    ):
        release_event(&ready_events[0])
        release_event(&ready_events[1])
        plan.wait_stream = wait_stream
        wait_stream.reservations += 1
        note_queued_work(plan.comm, operation.context)


cdef bint is_drained(Operation *operation, Plan *plan, Drain *drain) noexcept nogil:
    cdef WaitStream *wait_stream = plan.wait_stream
    cdef Fault fault
    if wait_stream != NULL and not drain.has_begun:
        drain.has_begun = True
        # Tried twice, since the last resort holds up the engine.
        if not (mark_end(wait_stream, &drain.event) or mark_end(wait_stream, &drain.event)):
            if failed(cu.stream_synchronize(wait_stream.stream), "cuStreamSynchronize", &fault):
                fail_with(operation, &fault)
    return is_complete(operation, &drain.event)


cdef inline void give_up_wait_stream(Plan *plan) noexcept nogil:
    if plan.wait_stream != NULL:
        plan.wait_stream.reservations -= 1
        plan.wait_stream = NULL


cdef bint stop_queueing(Operation *operation, Plan *plan) noexcept nogil:
    if not is_drained(operation, plan, &plan.last_drain):
        return False
    give_up_wait_stream(plan)
    return True


cdef bint end_queueing(Operation *operation, Plan *plan) noexcept nogil:
    if plan.wait_stream != NULL and not (plan.last_drain.has_begun or has_failed(operation)):
        if mark_end(plan.wait_stream, &plan.handover.done):
            give_up_wait_stream(plan)
    if not (stop_queueing(operation, plan) and is_handed_over(operation, &plan.handover)):
        return False
    if has_failed(operation) and plan.handover.stream != NULL:
        report_if_broken(plan.comm)
    free(plan.handover.mappings)
    return True


cdef bint mark_for_peers(
    Operation *operation, Plan *plan, int acks, IpcEventHandle *name, Drain *drain,
) noexcept nogil:
    cdef bint has_events = not atomic_load(&plan.comm.lacks_ipc_events)
    if plan.wait_stream != NULL and has_events and not drain.has_begun:
        if record_interprocess_event(operation, plan.wait_stream.stream, acks, name):
            return True
    return is_drained(operation, plan, drain)


cdef bint is_after(
    Operation *operation, Meeting *meeting, int rank, PeerEvent *event,
) noexcept nogil:
    """A rank with no bytes on a device has nothing to order."""
    if meeting.context == NULL or rank == operation.comm.rank:
        return True
    return come_after(operation, meeting.plan.wait_stream, rank, event)


cdef bint is_after_opening(Operation *operation, Meeting *meeting, Member *member) noexcept nogil:
    member.ready_event.name = member.heard.ready_event
    return is_after(operation, meeting, member.rank, &member.ready_event)


cdef bint is_after_outcome(Operation *operation, Meeting *meeting, Member *member) noexcept nogil:
    cdef IpcEventHandle *name = &member.heard_outcome.done_event
    if name.serial:
        member.done_event.name = name[0]
        if not is_after(operation, meeting, member.rank, &member.done_event):
            return False
        acknowledge_event(operation.comm, member.rank, name)
        name.serial = 0
    return True


cdef void release_after_work(Plan *plan, MappingRequest *request) noexcept nogil:
    cdef Handover *handover = &plan.handover
    cdef int count = handover.mapping_count
    cdef Mapping **mappings
    if plan.wait_stream != NULL and request.mapping != NULL:
        if count & (count - 1) == 0:  # the room is a power of two
            mappings = <Mapping **>allocate_or_abort(plan, max(1, 2 * count) * sizeof(Mapping *))
            if count:
                memcpy(mappings, handover.mappings, count * sizeof(Mapping *))
            free(handover.mappings)
            handover.mappings = mappings
        handover.mappings[count], request.mapping = request.mapping, NULL
        handover.mapping_count += 1
    release_requested_mapping(request)
