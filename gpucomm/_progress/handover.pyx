"""Leaves queued work to the program's stream, and keeps what it needs until the stream has passed.

A batch stands for any number of calls, with one event after the last of them. A stream has two at
most, so a host that runs far ahead holds no more for it, and a pass has no more to look at.
"""

from libc.stdlib cimport free, realloc

from gpucomm._base.threads cimport assert_held, atomic_add, atomic_load, atomic_store
from gpucomm._driver.context cimport Context, enter, leave, record_event
from gpucomm._driver.table cimport GC_SUCCESS, Fault, cu
from gpucomm._memory.api cimport release_mapping
from gpucomm._progress.confirmation cimport (
    add_sources, ask_sources, await_confirmation, note_queued_work, report_spoiled,
)
from gpucomm._progress.engine cimport progress_lock, run_as_pass, submit_later
from gpucomm._progress.events cimport is_complete, place_in_stream, release_event
from gpucomm._progress.operation cimport (
    FINISHED, WAITING, Progress, has_failed, keep_late_failure, new_operation,
)

cdef enum:
    BATCHES_PER_STREAM = 2  # the older takes no more calls, so that it ends
    MAX_PARTS = 3


cdef struct Batch:
    Operation operation
    uint64_t stream_name
    Event passed  # no handle once it is settled
    uint64_t sources
    Mapping **mappings  # each once
    int mapping_count
    Batch *older


cdef struct Leaving:
    Operation *whole
    PyObject *owner
    Handover *handovers[<int>MAX_PARTS]
    int count
    Context *context
    Left left


cdef bint is_handed_over(Operation *operation, Handover *handover) noexcept nogil:
    assert_held(&progress_lock)
    cdef bint was_sound = not has_failed(operation)
    cdef int index
    if operation.handover == NULL and handover.done.handle != NULL:
        note_queued_work(operation.comm, operation.context)
        if was_sound:
            operation.handover = handover
            atomic_store(&operation.has_done_event, 1)
            return False
    if not is_complete(operation, &handover.done):
        return False
    operation.handover = NULL
    if was_sound and has_failed(operation):
        report_spoiled(operation.comm, operation.failure.text)
    for index in range(handover.mapping_count):
        release_mapping(handover.mappings[index])
    if handover.sources and not has_failed(operation):
        ask_sources(operation.comm, handover.sources, True)
    handover.mapping_count = handover.sources = 0
    return True


cdef bint is_settled(Batch *batch) noexcept nogil:
    cdef Communicator *comm = batch.operation.comm
    cdef Batch **link = <Batch **>&comm.stream.batches
    cdef bint is_newest = True
    cdef int index
    if batch.passed.handle == NULL:
        return True
    if not is_complete(&batch.operation, &batch.passed):
        return False
    while link[0] != batch:
        is_newest &= link[0].stream_name != batch.stream_name
        link = &link[0].older
    link[0] = batch.older
    atomic_add(&batch.operation.context.busy_streams, -1)
    for index in range(batch.mapping_count):
        release_mapping(batch.mappings[index])
    free(batch.mappings)
    if has_failed(&batch.operation):
        keep_late_failure(comm, batch.operation.failure.text)
        report_spoiled(comm, batch.operation.failure.text)
    else:
        # While a newer one is pending, the program cannot have synchronised the stream.
        ask_sources(comm, batch.sources, is_newest)
    return True


cdef Progress await_batch(Operation *operation) noexcept nogil:
    if not is_settled(<Batch *>operation):
        return WAITING
    operation.comm.open_rendezvous -= 1
    return FINISHED


cdef void settle_batches(void *comm) noexcept nogil:
    cdef Batch *batch = <Batch *>(<Communicator *>comm).stream.batches
    cdef Batch *older
    while batch != NULL:
        older = batch.older
        is_settled(batch)
        batch = older


cdef void confirm_batches(Communicator *comm) noexcept nogil:
    run_as_pass(settle_batches, comm)
    await_confirmation(comm)


cdef Batch *batch_for(Leaving *leaving) noexcept nogil:
    """A new one has no event, and is on no list."""
    cdef Communicator *comm = leaving.whole.comm
    cdef uint64_t stream_name = leaving.handovers[0].stream_name
    cdef Batch *batch = <Batch *>comm.stream.batches
    cdef Batch *newest = NULL
    cdef int count = 0
    while batch != NULL:
        if batch.stream_name == stream_name:
            newest, count = batch if newest == NULL else newest, count + 1
        batch = batch.older
    if count >= BATCHES_PER_STREAM:
        return newest
    if (batch := <Batch *>new_operation(sizeof(Batch), await_batch, comm)) != NULL:
        batch.stream_name = stream_name
        batch.operation.context = batch.passed.context = leaving.context
    return batch


cdef bint make_room(Batch *batch, const Leaving *leaving) noexcept nogil:
    cdef int count = batch.mapping_count + 1, index
    for index in range(leaving.count):
        count += leaving.handovers[index].mapping_count
    cdef Mapping **mappings = <Mapping **>realloc(batch.mappings, count * sizeof(Mapping *))
    if mappings != NULL:
        batch.mappings = mappings
    return mappings != NULL


cdef void add_mapping(Batch *batch, Mapping *mapping) noexcept nogil:
    cdef int index
    for index in range(batch.mapping_count):
        if batch.mappings[index] == mapping:
            release_mapping(mapping)
            return
    batch.mappings[batch.mapping_count] = mapping
    batch.mapping_count += 1


cdef void take_over(Batch *batch, Handover *handover) noexcept nogil:
    cdef int index
    for index in range(handover.mapping_count):
        add_mapping(batch, handover.mappings[index])
    batch.sources |= handover.sources
    handover.mapping_count = handover.sources = 0
    release_event(&handover.done)


cdef bint queue_waits(const Leaving *leaving, Batch *batch) noexcept nogil:
    cdef gc_stream stream = leaving.handovers[0].stream
    cdef const Handover *handover
    cdef Fault fault
    cdef int capturing = 0, index
    if cu.stream_is_capturing(stream, &capturing) != GC_SUCCESS or capturing:
        return False
    for index in range(leaving.count):
        handover = leaving.handovers[index]
        if not handover.is_in_stream:
            if cu.stream_wait_event(stream, handover.done.handle, 0) != GC_SUCCESS:
                return False
    if batch.passed.handle != NULL:
        return cu.event_record(batch.passed.handle, stream) == GC_SUCCESS
    batch.passed.handle = record_event(leaving.context, stream, &fault)
    return batch.passed.handle != NULL


cdef bint find_handovers(Leaving *leaving) noexcept nogil:
    """False unless all name one stream, and it is that stream on this thread too."""
    cdef Operation *whole = leaving.whole
    cdef Operation *part
    cdef Handover *handover
    cdef int index
    for index in range(0 if atomic_load(&whole.finished) else <int>MAX_PARTS):
        part = whole if index == 0 else whole.parts[index - 1]
        handover = NULL if part == NULL else <Handover *>part.handover
        if handover != NULL and handover.done.handle != NULL:
            if leaving.count == 0:
                leaving.context, leaving.left.stream = part.context, handover.stream
            if handover.stream_name != place_in_stream(leaving.left.stream, leaving.context).stream:
                return False
            leaving.handovers[leaving.count] = handover
            leaving.count += 1
    return leaving.count > 0


cdef void leave_in_pass(void *argument) noexcept nogil:
    cdef Leaving *leaving = <Leaving *>argument
    cdef Communicator *comm = leaving.whole.comm
    cdef Batch *batch = batch_for(leaving) if find_handovers(leaving) else NULL
    cdef Fault fault
    cdef int index
    if batch == NULL:
        return
    cdef bint is_new = batch.passed.handle == NULL
    cdef int entered = enter(leaving.context, &fault)
    cdef bint is_left = entered >= 0 and make_room(batch, leaving) and queue_waits(leaving, batch)
    leave(entered)
    if not is_left:
        if is_new:
            free(batch.mappings)
            free(batch)
        return
    if is_new:
        batch.operation.keep_alive, leaving.left.has_taken_owner = leaving.owner, True
        batch.older, comm.stream.batches = <Batch *>comm.stream.batches, batch
        comm.open_rendezvous += 1
        atomic_add(&leaving.context.busy_streams, 1)
        submit_later(&batch.operation)
    else:
        atomic_add(&batch.operation.references, 1)
    for index in range(leaving.count):
        take_over(batch, leaving.handovers[index])
    add_sources(comm, batch.sources)
    leaving.left.batch = &batch.operation


cdef Left leave_to_stream(Operation *whole, PyObject *owner) noexcept nogil:
    cdef Leaving leaving
    leaving.whole, leaving.owner, leaving.count = whole, owner, 0
    leaving.left = Left(NULL, NULL, False)
    run_as_pass(leave_in_pass, &leaving)
    return leaving.left
