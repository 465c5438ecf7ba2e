"""Sends the arrays of an object, and asks for them. Their receiver learns of them from the pickle,
and would wait for ever for one whose send has failed; an empty message therefore goes in its place.
"""

from libc.stdint cimport int64_t

from gpucomm._base.threads cimport atomic_add, atomic_load
from gpucomm._memory.scratch cimport capacity_for
from gpucomm._mpi.table cimport SYNCHRONOUS, Handle, mpi, post_send
from gpucomm._p2p.calls cimport Leg
from gpucomm._p2p.comm_view cimport Endpoint
from gpucomm._p2p.flow_control cimport Credit, add_credit, grant_if_room, remove_credit
from gpucomm._p2p.legs cimport Pending, start
from gpucomm._progress.communicator cimport Channel
from gpucomm._progress.control cimport notify, start_listening, stop_listening
from gpucomm._progress.engine cimport advance_now, run_as_turn, submit, wake_helper
from gpucomm._progress.operation cimport (
    FINISHED, MOVED, WAITING, Operation, Progress, fail_mpi, has_failed, new_operation,
    release_operation, request_is_over,
)
from gpucomm._progress.wire cimport NOTE_FETCH, Note

from gpucomm._base import settings

cdef enum:
    LEAST_COST = 16 << 10  # so that tiny arrays cannot pile up on the host

cdef int64_t scratch_limit = settings.SCRATCH_LIMIT
cdef int64_t unfetched_bytes = 0  # atomic


cdef struct Escort:
    Operation operation
    Credit credit
    int64_t cost
    Handle stand_in


cdef struct Asking:
    Channel *channel
    int source
    int first
    int count


cdef void ignore(Operation *_operation, const Note *_note) noexcept nogil:
    pass


cdef Progress begin(Operation *operation) noexcept nogil:
    cdef Escort *escort = <Escort *>operation
    add_credit(&escort.credit)
    operation.advance, operation.take_note = await_send, ignore
    if start_listening(operation) < 0:
        escort.credit.is_granted = True
    return FINISHED if await_send(operation) == FINISHED else MOVED


cdef Progress await_send(Operation *operation) noexcept nogil:
    cdef Escort *escort = <Escort *>operation
    cdef Operation *send = escort.credit.send
    if not atomic_load(&send.finished):
        return MOVED if grant_if_room(&escort.credit) else WAITING
    cdef bint was_sent = send.was_sent or not has_failed(send)
    operation.failure, operation.parts[0] = send.failure, NULL
    stop_listening(operation)
    remove_credit(&escort.credit)
    release_operation(send)
    atomic_add(&unfetched_bytes, -escort.cost)
    if was_sent:
        return FINISHED
    cdef int code = post_send(
        SYNCHRONOUS, NULL, 0, mpi.byte, escort.credit.peer, escort.credit.tag,
        operation.channel.private_comm, &escort.stand_in,
    )
    if code != 0:
        fail_mpi(operation, code)
        return FINISHED
    operation.advance = await_stand_in
    return MOVED


cdef Progress await_stand_in(Operation *operation) noexcept nogil:
    cdef Handle *request = &(<Escort *>operation).stand_in
    return FINISHED if request_is_over(operation, request, &operation.status) else WAITING


cdef inline int64_t cost_of(size_t size) noexcept:
    return max(capacity_for(size), <size_t>LEAST_COST)


def has_room_for(sizes: list[int]) -> bool:
    """Whether copies of these sizes, and those that are not fetched yet, are within the limit."""
    return atomic_load(&unfetched_bytes) + sum([cost_of(size) for size in sizes]) <= scratch_limit


def send_attachment(Endpoint private not None, spec, size_t size, int dest, int tag) -> Pending:
    """If this raises, nothing is sent. Nobody need wait for the result.

    Synchronous, so that an array which is never fetched keeps the private communicator from being
    freed: the next communicator with its context id would receive it.
    """
    cdef Leg leg
    cdef Pending whole = Pending.__new__(Pending)
    message = private.plan_send(&leg, spec, dest, tag, SYNCHRONOUS)
    whole.operation = new_operation(sizeof(Escort), begin, private.channel)
    if whole.operation == NULL:
        raise MemoryError
    cdef Escort *escort = <Escort *>whole.operation
    leg.call.may_post = &escort.credit.is_granted
    cdef Pending send = start(None, &leg, message, NULL, None)
    escort.credit.holder, escort.credit.send = &escort.operation, send.operation
    escort.credit.peer, escort.credit.tag = dest, leg.call.tag
    atomic_add(&send.operation.references, 1)
    escort.cost = cost_of(size)
    atomic_add(&unfetched_bytes, escort.cost)
    escort.operation.parts[0], escort.operation.is_patient = send.operation, True
    with nogil:
        submit(&escort.operation)
        advance_now(send.operation)
        wake_helper()
    return whole


cdef void send_fetch_note(void *argument) noexcept nogil:
    cdef Asking *it = <Asking *>argument
    notify(it.channel, it.source, NOTE_FETCH, 0, it.first, it.count)


def ask_for_attachments(Endpoint private not None, int source, int first, int count) -> None:
    """Once their receives are posted. `first` is a tag, and the others follow it."""
    cdef Asking asking = Asking(private.channel, source, first, count)
    with nogil:
        run_as_turn(send_fetch_note, &asking)
        wake_helper()
