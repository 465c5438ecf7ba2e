"""Takes the arrays of objects that nobody will unpickle, so that their senders can free them."""

from libc.string cimport memset

from gpucomm._base.log cimport LOG_ERROR, log
from gpucomm._base.threads cimport atomic_add
from gpucomm._mpi.table cimport Status, mpi, tag_of
from gpucomm._p2p.arguments cimport Call
from gpucomm._p2p.receive cimport post_prepared_receive, prepare_discarding_receive
from gpucomm._progress.communicator cimport attachment_tag, is_attachment_tag
from gpucomm._progress.control cimport notify
from gpucomm._progress.engine cimport submit_later, wake_helper
from gpucomm._progress.operation cimport (
    FINISHED, Operation, Progress, has_failed, new_operation, release_operation,
)
from gpucomm._progress.wire cimport NOTE_FETCH


cdef struct Discard:
    Operation operation
    int source
    int ticket


cdef bint discard(Channel *channel, int source, int tag) noexcept nogil:
    cdef Call call
    memset(&call, 0, sizeof(Call))
    call.channel, call.comm, call.peer, call.tag = channel, channel.private_comm, source, tag
    call.buffer.datatype = mpi.byte
    cdef Operation *receive = prepare_discarding_receive(&call)
    if receive == NULL:
        return False
    if not has_failed(receive):
        post_prepared_receive(receive, NULL)
    cdef bint is_posted = not has_failed(receive)
    receive.is_patient = True
    submit_later(receive)
    release_operation(receive)
    return is_posted


cdef Progress begin_discarding(Operation *operation) noexcept nogil:
    cdef Discard *it = <Discard *>operation
    if discard(operation.channel, it.source, attachment_tag(it.ticket)):
        notify(operation.channel, it.source, NOTE_FETCH, 0, it.ticket, 1)
    atomic_add(&operation.channel.queued_discards, -1)
    return FINISHED


cdef void discard_later(Channel *channel, int source, int ticket) noexcept nogil:
    # A destructor may run after Finalize, so only the engine calls MPI.
    cdef Operation *operation = new_operation(sizeof(Discard), begin_discarding, channel)
    if operation == NULL:
        log(LOG_ERROR, "out of host memory: rank %d keeps a copy of an object's array", source)
        return
    (<Discard *>operation).source, (<Discard *>operation).ticket = source, ticket
    atomic_add(&channel.queued_discards, 1)
    submit_later(operation)
    release_operation(operation)
    wake_helper()


cdef void discard_attachments_from(Channel *channel, int source) noexcept nogil:
    # Any other message at the head of the queue has a receive to come, and the next look gets past.
    cdef Status status
    cdef int arrived = 0
    while mpi.iprobe(source, mpi.any_tag, channel.private_comm, &arrived, &status) == 0 and arrived:
        if not is_attachment_tag(tag_of(&status)[0]):
            break
        if not discard(channel, source, tag_of(&status)[0]):
            break
