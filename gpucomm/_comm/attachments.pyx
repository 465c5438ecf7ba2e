"""Sends the arrays of an object. Their receiver learns of them from the pickle, and would wait for
ever for one whose send has failed; an empty message therefore goes in its place.
"""

from gpucomm._base.threads cimport atomic_add, atomic_load
from gpucomm._mpi.table cimport SYNCHRONOUS, Handle, mpi, post_send
from gpucomm._transport.endpoint cimport Endpoint
from gpucomm._transport.engine cimport submit, wake_helper
from gpucomm._transport.exchange cimport Leg
from gpucomm._transport.legs cimport Pending
from gpucomm._transport.operation cimport (
    FINISHED, MOVED, WAITING, Operation, Progress, fail_mpi, has_failed, new_operation,
    release_operation, request_is_over,
)


cdef struct Escort:
    Operation operation
    Operation *send  # NULL once it is over
    Handle comm
    int dest
    int tag
    Handle stand_in


cdef Progress advance(Operation *operation) noexcept nogil:
    cdef Escort *escort = <Escort *>operation
    if escort.send == NULL:
        is_over = request_is_over(operation, &escort.stand_in, &operation.status)
        return FINISHED if is_over else WAITING
    if not atomic_load(&escort.send.finished):
        return WAITING
    cdef bint was_sent = escort.send.was_sent or not has_failed(escort.send)
    operation.failure = escort.send.failure
    release_operation(escort.send)
    escort.send = NULL
    if was_sent:
        return FINISHED
    cdef int code = post_send(
        SYNCHRONOUS, NULL, 0, mpi.byte, escort.dest, escort.tag, escort.comm, &escort.stand_in
    )
    if code != 0:
        fail_mpi(operation, code)
        return FINISHED
    return MOVED


def send_attachment(Endpoint private not None, spec, int dest, int tag) -> Pending:
    """If this raises, nothing is sent. Nobody need wait for the result.

    Synchronous, so that an array which is never fetched keeps the private communicator from being
    freed: the next communicator with its context id would receive it.
    """
    cdef Leg leg
    cdef Pending send, whole = Pending.__new__(Pending)
    private.plan(&leg, None, mpi.proc_null, tag, True)
    whole.operation = new_operation(sizeof(Escort), advance, private.channel)
    if whole.operation == NULL:
        raise MemoryError
    send = private.isend(None, spec, dest, tag, SYNCHRONOUS)
    cdef Escort *escort = <Escort *>whole.operation
    escort.send, escort.comm, escort.dest, escort.tag = (
        send.operation, leg.call.comm, dest, leg.call.tag
    )
    atomic_add(&escort.send.references, 1)
    with nogil:
        submit(&escort.operation)
        wake_helper()
    return whole
