"""How a failure gets out of one of MPI's own collectives, whose messages have no room for it.

A rank that cannot fetch its data must still take part, or the others would wait for ever. So it
first tells those that would get its data, and goes on only when they all have the note. None of
them can finish before that, and each looks for such a note before it trusts its result.
"""

from libc.stdlib cimport calloc, free
from libc.string cimport memcpy

from gpucomm._base.log cimport LOG_ERROR, log
from gpucomm._base.threads cimport atomic_load, atomic_store
from gpucomm._mpi.collectives cimport EXSCAN, GATHER, REDUCE, REDUCE_SCATTER, SCAN, kind_name
from gpucomm._mpi.table cimport SYNCHRONOUS, Status, mpi, post_send
from gpucomm._progress.communicator cimport Alarm, Channel
from gpucomm._progress.control cimport read_notes
from gpucomm._progress.engine cimport active_operations
from gpucomm._progress.operation cimport TRANSFER_FAILURE, fail, request_is_over
from gpucomm._progress.wire cimport NOTE_ALARM, NOTE_TAG, TEXT_SIZE


cdef bint gets_our_data(const Plan *plan, int rank) noexcept nogil:
    if rank == plan.channel.rank:
        return False
    if plan.kind in (GATHER, REDUCE):
        return rank == plan.root
    if plan.kind in (SCAN, EXSCAN):
        return rank > plan.channel.rank
    if plan.kind == REDUCE_SCATTER:
        return plan.reduction.starts[rank + 1] > plan.reduction.starts[rank]
    return True


cdef Alarming *raise_alarm(Operation *operation, const Plan *plan) noexcept nogil:
    cdef Channel *channel = plan.channel
    cdef Alarming *alarming
    cdef int rank
    if not channel.has_devices or plan.send == NULL or plan.send.block_size == 0:
        return NULL
    alarming = <Alarming *>calloc(1, sizeof(Alarming) + channel.size * sizeof(Handle))
    if alarming == NULL:
        log(LOG_ERROR, "out of host memory: the other ranks will not hear of a failed collective")
        return NULL
    alarming.requests = <Handle *>(alarming + 1)
    alarming.note.kind, alarming.note.number = NOTE_ALARM, plan.number
    memcpy(alarming.note.body.text, operation.failure.text, TEXT_SIZE)
    for rank in range(channel.size):
        if gets_our_data(plan, rank):
            alarming.unheard += 0 == post_send(
                SYNCHRONOUS, &alarming.note, sizeof(Note), mpi.byte, rank, NOTE_TAG,
                channel.private_comm, &alarming.requests[alarming.unheard],
            )
    return alarming


cdef bint is_heard(Operation *operation, Alarming *alarming) noexcept nogil:
    cdef Status status
    read_notes(operation.channel)  # another rank may have failed too
    while alarming.unheard:
        if not request_is_over(operation, &alarming.requests[alarming.unheard - 1], &status):
            return False
        alarming.unheard -= 1
    free(alarming)
    return True


cdef void heed_alarms(Operation *operation, const Plan *plan) noexcept nogil:
    cdef Channel *channel = plan.channel
    cdef Alarm **link = &channel.alarms
    cdef Alarm *alarm
    if channel.alarms == NULL:
        return
    while link[0] != NULL:
        alarm = link[0]
        if alarm.collective != plan.number:
            link = &alarm.next
            continue
        fail(
            operation, TRANSFER_FAILURE, "rank %d failed in %s: %s",
            alarm.peer, kind_name(plan.kind), alarm.text,
        )
        link[0] = alarm.next
        free(alarm)
    atomic_store(&channel.has_alarms, channel.alarms != NULL)


cdef bint may_have_alarms(const Plan *plan) noexcept nogil:
    # In this order: an engine that has taken the note is still active, or has stored it.
    return atomic_load(&active_operations) or atomic_load(&plan.channel.has_alarms)
