"""Interprocess events: this process's pool of them, and waiting for a peer's."""

from libc.stdint cimport uint64_t
from libc.stdlib cimport calloc, free

from gpucomm._base.counters cimport NO_IPC_EVENTS, count_fallback
from gpucomm._base.threads cimport assert_held, atomic_load, atomic_store
from gpucomm._driver.context cimport IPC_EVENTS, enter, leave
from gpucomm._driver.table cimport (
    GC_EVENT_DISABLE_TIMING, GC_EVENT_INTERPROCESS, GC_NOT_READY, GC_NOT_SUPPORTED,
    GC_OUT_OF_MEMORY, GC_SUCCESS, Fault, cu, failed, gc_result, result_name,
)
from gpucomm._memory.api cimport process_identity
from gpucomm._progress.control cimport notify, read_controls, set_control_handler
from gpucomm._progress.engine cimport progress_lock, submit_later
from gpucomm._progress.events cimport place_in_stream
from gpucomm._progress.operation cimport (
    FINISHED, TRANSFER_FAILURE, WAITING, Progress, fail, new_operation, release_operation,
)
from gpucomm._progress.trace cimport FOR_PEER
from gpucomm._progress.wait_streams cimport count_host_wait, make_wait
from gpucomm._progress.wire cimport (
    CONTROL_EVENT_ACK, CONTROL_EVENT_PASSED, CONTROL_EVENT_QUERY, Control,
)

cdef enum:
    MAX_EVENTS = 1000  # drivers have had a limit on interprocess events
    BUCKETS = 256
    # For `has_spare_events`.
    MAX_UNRELEASED = 128
    MAX_UNACKNOWLEDGED = 64  # on one communicator


# All last as long as the process, since peers keep them open.
cdef struct IpcEvent:
    gc_event event
    IpcEventHandle name
    Context *context
    int acks_due
    IpcEvent *next


cdef struct Pools:
    IpcEvent *idle  # which may not have passed yet
    IpcEvent *opened[BUCKETS]


cdef struct Answer:
    Operation operation
    IpcEvent *event
    int rank


cdef IpcEvent *by_serial[MAX_EVENTS + 1]
cdef uint64_t events_made = 0
cdef int unreleased = 0
cdef PeerEvent *asked_about = NULL


cdef Pools *pools_of(Context *context, Fault *fault) noexcept nogil:
    cdef void **slot = &context.slots[<int>IPC_EVENTS]
    if slot[0] == NULL:
        slot[0] = calloc(1, sizeof(Pools))
    if slot[0] == NULL:
        failed(GC_OUT_OF_MEMORY, "calloc", fault)
    return <Pools *>slot[0]


cdef inline IpcEvent *own_event(uint64_t serial) noexcept nogil:
    return by_serial[serial] if serial <= MAX_EVENTS else NULL


cdef IpcEvent *create_event(Context *context, Fault *fault) noexcept nogil:
    global events_made
    if cu.ipc_export_event == NULL:
        failed(GC_NOT_SUPPORTED, "cuIpcGetEventHandle", fault)
        return NULL
    cdef IpcEvent *made = NULL if events_made == MAX_EVENTS else <IpcEvent *>calloc(
        1, sizeof(IpcEvent)
    )
    if made == NULL:
        failed(GC_OUT_OF_MEMORY, "the pool of interprocess events", fault)
        return NULL
    if not failed(
        cu.event_create(&made.event, GC_EVENT_INTERPROCESS | GC_EVENT_DISABLE_TIMING),
        "cuEventCreate", fault,
    ):
        if not failed(
            cu.ipc_export_event(&made.name.handle, made.event), "cuIpcGetEventHandle", fault
        ):
            events_made += 1
            made.name.process, made.name.serial = process_identity(), events_made
            made.context, by_serial[events_made] = context, made
            return made
        cu.event_destroy(made.event)
    free(made)
    return NULL


cdef IpcEvent *take_idle(Pools *pools, uint64_t stream) noexcept nogil:
    """In another stream a later record might pass first, and end the waits for an earlier one."""
    cdef IpcEvent **link = &pools.idle
    while link[0] != NULL and link[0].name.stream != stream:
        link = &link[0].next
    if link[0] == NULL:
        link = &pools.idle
        while link[0] != NULL and cu.event_query(link[0].event) != GC_SUCCESS:
            link = &link[0].next
    cdef IpcEvent *found = link[0]
    if found != NULL:
        link[0] = found.next
    return found


cdef void make_idle(IpcEvent *event) noexcept nogil:
    cdef Pools *pools = <Pools *>event.context.slots[<int>IPC_EVENTS]
    event.next, pools.idle = pools.idle, event


cdef bint record_interprocess_event(
    Operation *operation, gc_stream stream, int acks, IpcEventHandle *name,
) noexcept nogil:
    global unreleased
    assert_held(&progress_lock)
    cdef Context *context = operation.context
    cdef StreamOrder order = place_in_stream(stream, context)
    cdef IpcEvent *event = NULL
    cdef Fault fault
    cdef Pools *pools = pools_of(context, &fault)
    cdef int entered = -1 if pools == NULL else enter(context, &fault)
    if entered >= 0 and (event := take_idle(pools, order.stream)) == NULL:
        if (event := create_event(context, &fault)) == NULL and fault.code != GC_OUT_OF_MEMORY:
            atomic_store(&operation.comm.lacks_ipc_events, 1)
    if event != NULL and failed(cu.event_record(event.event, stream), "cuEventRecord", &fault):
        make_idle(event)
        event = NULL
    leave(entered)
    if event == NULL:
        count_host_wait(&fault)
        name.serial = 0
        return False
    event.name.stream, event.name.place, event.acks_due = order.stream, order.place, acks
    name[0] = event.name
    unreleased += acks == 0
    operation.comm.unacknowledged_events += acks != 0
    return True


cdef bint has_spare_events(const Communicator *comm, bint for_acks) noexcept nogil:
    if for_acks:
        return comm.unacknowledged_events < MAX_UNACKNOWLEDGED
    return unreleased < MAX_UNRELEASED


cdef void release_interprocess_event(IpcEventHandle *name) noexcept nogil:
    global unreleased
    if name.serial:
        assert_held(&progress_lock)
        unreleased -= 1
        make_idle(own_event(name.serial))
        name.serial = 0


cdef void acknowledge_event(
    Communicator *comm, int rank, const IpcEventHandle *name,
) noexcept nogil:
    if name.serial:
        notify(comm, rank, CONTROL_EVENT_ACK, 0, name.serial)


cdef void take_ack(Communicator *comm, int _rank, const Control *control) noexcept nogil:
    cdef IpcEvent *event = own_event(control.number)
    if event != NULL and event.acks_due:
        event.acks_due -= 1
        if event.acks_due == 0:
            comm.unacknowledged_events -= 1
            make_idle(event)


cdef IpcEvent *import_event(
    Context *context, const IpcEventHandle *name, Fault *fault,
) noexcept nogil:
    if cu.ipc_open_event == NULL:
        failed(GC_NOT_SUPPORTED, "cuIpcOpenEventHandle", fault)
        return NULL
    cdef IpcEvent *event = <IpcEvent *>calloc(1, sizeof(IpcEvent))
    if event == NULL:
        failed(GC_OUT_OF_MEMORY, "calloc", fault)
        return NULL
    event.name = name[0]
    cdef int entered = enter(context, fault)
    if entered < 0 or failed(
        cu.ipc_open_event(&event.event, name.handle), "cuIpcOpenEventHandle", fault
    ):
        free(event)
        event = NULL
    leave(entered)
    return event


cdef IpcEvent *find_or_import(
    Context *context, const IpcEventHandle *name, Fault *fault,
) noexcept nogil:
    cdef Pools *pools = pools_of(context, fault)
    if pools == NULL:
        return NULL
    cdef IpcEvent **bucket = &pools.opened[(name.process + name.serial) % BUCKETS]
    cdef IpcEvent *event = bucket[0]
    while event != NULL:
        if event.name.process == name.process and event.name.serial == name.serial:
            return event
        event = event.next
    if (event := import_event(context, name, fault)) != NULL:
        event.next, bucket[0] = bucket[0], event
    return event


cdef gc_event open_interprocess_event(
    Context *context, const IpcEventHandle *name, bint *is_lasting=NULL,
) noexcept nogil:
    assert_held(&progress_lock)
    cdef Fault fault
    cdef IpcEvent *event = own_event(name.serial) if name.process == process_identity() else NULL
    if event != NULL or (event := find_or_import(context, name, &fault)) != NULL:
        return event.event
    count_host_wait(&fault)
    if is_lasting != NULL:
        is_lasting[0] = fault.code != GC_OUT_OF_MEMORY
    return NULL


cdef bint come_after(
    Operation *operation, WaitStream *wait_stream, int rank, PeerEvent *event,
) noexcept nogil:
    global asked_about
    cdef bint is_lasting = False
    cdef gc_event opened = NULL
    if event.state == EVENT_UNSEEN and event.name.serial == 0:
        event.state = EVENT_PASSED
    if event.state == EVENT_UNSEEN:
        if wait_stream != NULL:
            opened = open_interprocess_event(wait_stream.context, &event.name, &is_lasting)
        if opened != NULL and make_wait(wait_stream, opened):
            event.state = EVENT_AWAITED
            return True
        event.state, event.asker = EVENT_ASKED_ABOUT, operation
        event.next, asked_about = asked_about, event
        notify(operation.comm, rank, CONTROL_EVENT_QUERY, 0, event.name.serial, is_lasting)
    if event.state == EVENT_ASKED_ABOUT:
        operation.activity.obstacles |= FOR_PEER
        read_controls(operation.comm)
    return event.state != EVENT_ASKED_ABOUT


cdef Progress answer_once_passed(Operation *operation) noexcept nogil:
    cdef Answer *answer = <Answer *>operation
    cdef const char *failure = NULL
    cdef gc_result code = cu.event_query(answer.event.event)
    if code != GC_SUCCESS and code != GC_NOT_READY:  # the work may be running even so
        code = cu.event_query(answer.event.event)
    if code == GC_NOT_READY:
        return WAITING
    if code != GC_SUCCESS:
        failure = result_name(code)
    notify(
        operation.comm, answer.rank, CONTROL_EVENT_PASSED, 0, answer.event.name.serial, 0, failure
    )
    return FINISHED


cdef void take_query(Communicator *comm, int rank, const Control *control) noexcept nogil:
    cdef IpcEvent *event = own_event(control.number)
    cdef Operation *operation = NULL
    if control.extra and not atomic_load(&comm.lacks_ipc_events):
        atomic_store(&comm.lacks_ipc_events, 1)
        count_fallback(NO_IPC_EVENTS, "a peer cannot open interprocess events, so the host waits")
    if event != NULL:
        operation = new_operation(sizeof(Answer), answer_once_passed, comm)
    if operation == NULL:
        notify(comm, rank, CONTROL_EVENT_PASSED, 0, control.number, 0, "it cannot tell")
        return
    (<Answer *>operation).event, (<Answer *>operation).rank = event, rank
    operation.context = event.context
    submit_later(operation)
    release_operation(operation)


cdef void take_answer(Communicator *comm, int rank, const Control *control) noexcept nogil:
    cdef PeerEvent **link = &asked_about
    cdef PeerEvent *event
    while (event := link[0]) != NULL:
        if event.name.process == comm.peers[rank].process and (
            event.name.serial == <uint64_t>control.number
        ):
            link[0], event.state = event.next, EVENT_PASSED
            if control.body.text[0]:
                fail(
                    event.asker, TRANSFER_FAILURE, "rank %d's GPU did not finish its part: %s",
                    rank, control.body.text,
                )
            return
        link = &event.next


set_control_handler(CONTROL_EVENT_ACK, take_ack)
set_control_handler(CONTROL_EVENT_QUERY, take_query)
set_control_handler(CONTROL_EVENT_PASSED, take_answer)
