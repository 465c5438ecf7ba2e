"""How a failure gets out of one of MPI's own collectives, whose messages have no room for it.

A rank that cannot fetch its data must still take part, or the others would wait for ever. So it
first tells them all, and they look for such a note before they trust their result.
"""

from libc.stdlib cimport free
from libc.string cimport memcpy, memset

from gpucomm._base.threads cimport atomic_load, atomic_store
from gpucomm._mpi.collectives cimport kind_name
from gpucomm._mpi.table cimport Status, mpi
from gpucomm._transport.engine cimport active_operations
from gpucomm._transport.notes cimport read_notes, send_note
from gpucomm._transport.operation cimport TRANSFER_FAILURE, Alarm, Channel, fail
from gpucomm._transport.wire cimport NOTE_ALARM, NOTE_TAG, TEXT_SIZE, Note


cdef void raise_alarm(Operation *operation, const Plan *plan) noexcept nogil:
    cdef Note note
    cdef int rank
    memset(&note, 0, sizeof(Note))
    note.kind, note.number = NOTE_ALARM, plan.number
    memcpy(note.body.text, operation.failure.text, TEXT_SIZE)
    for rank in range(plan.channel.size):
        if rank != plan.channel.rank:
            send_note(plan.channel, rank, &note)


cdef void heed_alarms(Operation *operation, const Plan *plan) noexcept nogil:
    cdef Channel *channel = plan.channel
    cdef Alarm **link = &channel.alarms
    cdef Alarm *alarm
    if not channel.has_devices or plan.receive == NULL:
        return
    read_notes(channel)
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
    cdef Status status
    cdef int found = 0
    if not plan.channel.has_devices or plan.receive == NULL:
        return False
    mpi.iprobe(mpi.any_source, NOTE_TAG, plan.channel.private_comm, &found, &status)
    # In this order: an engine that has taken the note is still active, or has stored it.
    return found or atomic_load(&active_operations) or atomic_load(&plan.channel.has_alarms)
