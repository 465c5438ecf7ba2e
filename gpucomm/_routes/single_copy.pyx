"""What the routes share whose receiver makes one copy from the sender's own buffer.

If either end is inside a stream, the GPU orders that copy, by a wait stream and IPC events.
"""

from gpucomm._base.threads cimport atomic_store
from gpucomm._driver.context cimport DEVICE_STREAM
from gpucomm._driver.table cimport Fault, gc_event, gc_stream
from gpucomm._progress.api cimport (
    CONTROL_DONE_EVENT, CONTROL_READY_EVENT, FINISHED, MOVED, WAITING, Operation, StreamOrder,
    WaitStream, acknowledge_event, has_spare_events, is_complete, make_wait,
    open_interprocess_event, order_of, record_interprocess_event, release_interprocess_event,
    send_control, start_copy, take_wait_stream,
)
from gpucomm._routes.route cimport is_buffer_free
from gpucomm._routes.table cimport refuse_after

cdef StreamOrder NOWHERE = StreamOrder(0, 0, 0)


cdef inline SingleCopy *state_of(Transfer *transfer) noexcept nogil:
    return <SingleCopy *>transfer.state


cdef void send_ready_event(Transfer *transfer) noexcept nogil:
    cdef Operation *operation = transfer.operation
    cdef IpcEventHandle *name = &state_of(transfer).ready_event
    cdef WaitStream *wait_stream = take_wait_stream(operation.context, NOWHERE, transfer.order)
    if (
        wait_stream != NULL and make_wait(wait_stream, transfer.ready_event.handle)
        and record_interprocess_event(operation, wait_stream.stream, 0, name)
    ):
        send_control(
            operation, &transfer.peer, CONTROL_READY_EVENT, 0, 0, name, sizeof(IpcEventHandle)
        )


cdef bint send(Transfer *transfer) noexcept nogil:
    cdef IpcEventHandle *unacknowledged = &state_of(transfer).unacknowledged
    cdef Operation *operation = transfer.operation
    if (
        transfer.wants_ready_event and not transfer.is_ready
        and (not transfer.may_hand_over or has_spare_events(operation.comm, False))
    ):
        transfer.wants_ready_event = False
        send_ready_event(transfer)
    if unacknowledged.serial and (operation.done_event == NULL or transfer.is_finished):
        acknowledge_event(operation.comm, transfer.peer.rank, unacknowledged)
        unacknowledged.serial, operation.done_event = 0, NULL
    return False


cdef gc_stream stream_after_both_ends(Transfer *transfer) noexcept nogil:
    """NULL if the host is to wait for them, or to ask again."""
    cdef SingleCopy *state = state_of(transfer)
    cdef Context *context = transfer.operation.context
    cdef const IpcEventHandle *name = &transfer.peer_ready_event
    cdef gc_event sender_event = NULL
    cdef WaitStream *wait_stream
    if not (transfer.is_in_stream or transfer.is_peer_in_stream or transfer.may_hand_over):
        return NULL
    if state.waits_on_host or not (transfer.is_ready or name.serial):
        return NULL
    if transfer.may_hand_over and not has_spare_events(transfer.operation.comm, True):
        return NULL
    state.waits_on_host = True
    if not transfer.is_ready and (sender_event := open_interprocess_event(context, name)) == NULL:
        return NULL
    wait_stream = take_wait_stream(
        context, NOWHERE if is_buffer_free(transfer) else transfer.order,
        NOWHERE if transfer.is_ready else order_of(name),
    )
    if (
        wait_stream == NULL or not make_wait(wait_stream, sender_event)
        or not make_wait(wait_stream, transfer.ready_event.handle)
    ):
        return NULL
    return wait_stream.stream


cdef int receive_from(
    Transfer *transfer, gc_address source, Context *source_context, Refusal *refusal,
) noexcept nogil:
    cdef Operation *operation = transfer.operation
    cdef IpcEventHandle name
    cdef Fault fault
    if transfer.is_queued:
        return FINISHED if is_complete(operation, &transfer.done_event) else WAITING
    cdef gc_stream stream = stream_after_both_ends(transfer)
    if stream == NULL and not (is_buffer_free(transfer) and transfer.is_ready):
        return WAITING
    if start_copy(
        operation.context, DEVICE_STREAM, stream, transfer.address, <void *><size_t>source,
        transfer.size, &transfer.done_event, &fault, source_context,
    ) < 0:
        return refuse_after(transfer, refusal, &fault)
    transfer.is_queued, transfer.role, transfer.stream = True, DEVICE_STREAM, stream
    if (
        transfer.is_peer_in_stream and stream != NULL
        and record_interprocess_event(operation, stream, 1, &name)
    ):
        send_control(
            operation, &transfer.peer, CONTROL_DONE_EVENT, 0, 0, &name, sizeof(IpcEventHandle)
        )
    return MOVED


cdef bint on_control(Transfer *transfer, const Control *control) noexcept nogil:
    cdef Operation *operation = transfer.operation
    if control.kind == CONTROL_DONE_EVENT and transfer.is_sending:
        state_of(transfer).unacknowledged = control.body.event
        operation.done_event = open_interprocess_event(operation.context, &control.body.event)
        atomic_store(&operation.has_done_event, operation.done_event != NULL)
    elif control.kind == CONTROL_READY_EVENT:
        transfer.peer_ready_event = control.body.event
    return True


cdef bint release_single_copy(Transfer *transfer) noexcept nogil:
    release_interprocess_event(&state_of(transfer).ready_event)
    return True
