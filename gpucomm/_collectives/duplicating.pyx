"""Idup: duplicating the private communicator is a collective on it, and so must wait its turn."""

from libc.stdint cimport int64_t
from libc.string cimport memcpy

from gpucomm._base.threads cimport atomic_add, atomic_store
from gpucomm._collectives.team cimport give_up_ticket, is_served, take_ticket, team_of
from gpucomm._mpi.table cimport Handle, Status, mpi, request_slot
from gpucomm._transport.channel cimport attach_channel, unattached
from gpucomm._transport.channel_state cimport Channel, release_channel
from gpucomm._transport.endpoint cimport Endpoint
from gpucomm._transport.engine cimport (
    FROM_INSIDE_MPI, current_caller, helper_is_wanted, submit, wake_helper,
)
from gpucomm._transport.grequest cimport attach_grequest
from gpucomm._transport.legs cimport Pending
from gpucomm._transport.operation cimport (
    FINISHED, WAITING, Operation, Progress, fail_mpi, has_failed, new_operation, request_is_over,
)

from mpi4py import MPI

from gpucomm._mpi import flaws


# An operation of the parent's channel. Index 0 is the program's communicator, and 1 the private.
cdef struct Duplicating:
    Operation operation
    Channel *child
    int64_t ticket
    Handle comms[2]
    Handle requests[2]
    bint is_posted[2]


cdef Progress await_turn(Operation *operation) noexcept nogil:
    cdef Duplicating *duplicating = <Duplicating *>operation
    cdef Channel *parent = operation.channel
    cdef int code
    if not is_served(team_of(parent), duplicating.ticket):
        return WAITING
    # Open MPI calls its hook from the middle of other calls: no place to make a communicator.
    if current_caller == FROM_INSIDE_MPI and mpi.progress_register != NULL:
        atomic_store(&helper_is_wanted, 1)
        return WAITING
    if parent.has_devices:
        code = mpi.comm_idup(parent.private_comm, &duplicating.comms[1], &duplicating.requests[1])
        duplicating.is_posted[1] = code == 0
        if code != 0:
            fail_mpi(operation, code)
    operation.advance = await_comms
    return WAITING  # a test within the call could move Open MPI on at one rank and not another


cdef Progress await_comms(Operation *operation) noexcept nogil:
    cdef Duplicating *duplicating = <Duplicating *>operation
    cdef Status status
    cdef int index, code
    for index in range(2):
        if duplicating.is_posted[index]:
            if not request_is_over(operation, &duplicating.requests[index], &status):
                return WAITING
            duplicating.is_posted[index] = False
    if not has_failed(operation):
        code = attach_channel(duplicating.child, duplicating.comms[0], duplicating.comms[1])
        if code != 0:
            fail_mpi(operation, code)
    # Only now, because Open MPI posts further collectives on the parent as it goes.
    if duplicating.ticket >= 0:
        give_up_ticket(team_of(operation.channel))
    atomic_add(&unattached, -1)
    release_channel(duplicating.child)
    return FINISHED


def attach_when_made(
    request: MPI.Request, Endpoint parent, Endpoint child, comm: MPI.Comm, making: MPI.Request,
) -> Pending:
    """Make `request` stand for `making`, which is making `comm`, and for opening its channel."""
    cdef Pending pending = Pending.__new__(Pending)
    pending.operation = new_operation(sizeof(Duplicating), await_comms, parent.channel)
    if pending.operation == NULL:
        raise MemoryError
    cdef Duplicating *duplicating = <Duplicating *>pending.operation
    duplicating.comms[0], duplicating.requests[0] = comm.handle, making.handle
    duplicating.is_posted[0] = True
    cdef int code = attach_grequest(pending.operation)
    if code != 0:
        raise MPI.Exception(code)
    memcpy(request_slot(request), &pending.operation.grequest, mpi.request_size)
    duplicating.child = child.channel
    atomic_add(&child.channel.references, 1)
    atomic_add(&unattached, 1)
    # On the program's own communicator, calls that take no ticket would overtake those held back.
    duplicating.ticket = -1
    if parent.channel.has_devices or flaws.IDUP_POSTS_LATER:
        duplicating.ticket = take_ticket(team_of(parent.channel))
        pending.operation.advance = await_turn
    with nogil:
        submit(pending.operation)
        wake_helper()
    return pending
