"""Sends the arrays of an object. Their receiver learns of them from the pickle, and would wait for
ever for one whose send has failed; an empty message therefore goes in its place.
"""

from libc.stdint cimport int64_t

from gpucomm._base.threads cimport atomic_add, atomic_load
from gpucomm._memory.scratch cimport capacity_for
from gpucomm._mpi.table cimport SYNCHRONOUS, Handle, mpi, post_send
from gpucomm._transport.endpoint cimport Endpoint
from gpucomm._transport.engine cimport submit, wake_helper
from gpucomm._transport.exchange cimport Leg
from gpucomm._transport.legs cimport Pending
from gpucomm._transport.operation cimport (
    FINISHED, MOVED, WAITING, Operation, Progress, fail_mpi, has_failed, new_operation,
    release_operation, request_is_over,
)

from gpucomm._base import settings

cdef enum:
    LEAST_COST = 16 << 10  # so that tiny arrays cannot pile up on the host

cdef int64_t scratch_limit = settings.SCRATCH_LIMIT
cdef int64_t unfetched_bytes = 0  # atomic


cdef struct Escort:
    Operation operation
    Operation *send  # NULL once it is over
    int64_t cost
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
    escort.send = operation.parts[0] = NULL
    atomic_add(&unfetched_bytes, -escort.cost)
    if was_sent:
        return FINISHED
    cdef int code = post_send(
        SYNCHRONOUS, NULL, 0, mpi.byte, escort.dest, escort.tag, escort.comm, &escort.stand_in
    )
    if code != 0:
        fail_mpi(operation, code)
        return FINISHED
    return MOVED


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
    escort.cost = cost_of(size)
    atomic_add(&unfetched_bytes, escort.cost)
    escort.operation.parts[0], escort.operation.is_patient = escort.send, True
    with nogil:
        submit(&escort.operation)
        wake_helper()
    return whole
