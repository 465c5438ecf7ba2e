"""Idup: duplicating the private communicator is a collective on it, and so must wait its turn.

Open MPI's Idup posts further collectives on the parent as it progresses, and the helper thread
moves it on at another moment on each rank. So there, later calls on the parent wait until it is
over.
"""

from cpython.object cimport PyObject
from cpython.ref cimport Py_INCREF
from libc.stdint cimport int64_t
from libc.string cimport memcpy

from gpucomm._base.threads cimport atomic_add, atomic_load, atomic_store
from gpucomm._collectives.ordering cimport (
    Team, give_up_ticket, has_tickets_out, is_served, take_ticket, team_of,
)
from gpucomm._mpi.table cimport Handle, Status, comm_slot, mpi, request_slot
from gpucomm._p2p.comm_view cimport Endpoint
from gpucomm._p2p.legs cimport Pending
from gpucomm._p2p.state cimport attach_channel, unattached
from gpucomm._progress.communicator cimport Channel, release_channel
from gpucomm._progress.engine cimport (
    FROM_CALL, FROM_INSIDE_MPI, current_caller, helper_is_wanted, spin, submit, wake_helper,
)
from gpucomm._progress.operation cimport (
    FINISHED, MOVED, WAITING, Operation, Progress, fail_mpi, has_failed, new_operation,
    request_is_over,
)
from gpucomm._progress.request cimport attach_grequest
from gpucomm._progress.trace cimport FOR_TURN, describe, is_tracing, label_of

from mpi4py import MPI

from gpucomm._mpi import workarounds

cdef bint idup_posts_later = False  # from the first Idup on; with no helper, all is as in mpi4py


# An operation of the parent's channel. Index 0 is the program's communicator, and 1 the private.
cdef struct Duplicating:
    Operation operation
    Channel *child
    int64_t ticket
    Handle comms[2]
    Handle requests[2]
    bint is_posted[2]
    # If the program's own Idup is held back: where its handle goes, and its hints or else 0.
    void *slot
    Handle info


cdef struct HeldBarrier:
    Operation operation
    int64_t ticket
    Handle request


class _OwnedInfo(MPI.Info):
    __slots__ = ()

    def __del__(self):
        self.free()


cdef bint is_my_turn(Operation *operation, int64_t ticket) noexcept nogil:
    if is_served(team_of(operation.channel), ticket):
        return True
    operation.activity.obstacles |= FOR_TURN
    return False


cdef void post_idup(Duplicating *duplicating, int index, Handle parent, Handle info) noexcept nogil:
    cdef Handle *comm = &duplicating.comms[index]
    cdef int code
    if info:
        code = mpi.comm_idup_with_info(parent, info, comm, &duplicating.requests[index])
    else:
        code = mpi.comm_idup(parent, comm, &duplicating.requests[index])
    duplicating.is_posted[index] = code == 0
    if code != 0:
        fail_mpi(&duplicating.operation, code)


cdef Progress await_turn(Operation *operation) noexcept nogil:
    cdef Duplicating *duplicating = <Duplicating *>operation
    cdef Channel *parent = operation.channel
    if not is_my_turn(operation, duplicating.ticket):
        return WAITING
    # Open MPI calls its hook from the middle of other calls: no place to make a communicator.
    if current_caller == FROM_INSIDE_MPI and mpi.progress_register != NULL:
        atomic_store(&helper_is_wanted, 1)
        return WAITING
    if duplicating.slot != NULL:
        post_idup(duplicating, 0, parent.comm, duplicating.info)
        if duplicating.is_posted[0]:
            memcpy(duplicating.slot, &duplicating.comms[0], mpi.comm_size)
    if parent.has_devices:
        post_idup(duplicating, 1, parent.private_comm, 0)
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
    if has_failed(operation):
        atomic_store(&duplicating.child.closed, 1)
    if duplicating.ticket >= 0:
        give_up_ticket(team_of(operation.channel))
    atomic_add(&team_of(operation.channel).idups, -idup_posts_later)
    atomic_add(&unattached, -1)
    release_channel(duplicating.child)
    return FINISHED


cdef Progress post_barrier(Operation *operation) noexcept nogil:
    cdef HeldBarrier *barrier = <HeldBarrier *>operation
    if not is_my_turn(operation, barrier.ticket):
        return WAITING
    cdef int code = mpi.ibarrier(operation.channel.comm, &barrier.request)
    give_up_ticket(team_of(operation.channel))
    atomic_add(&team_of(operation.channel).idups, -1)
    if code != 0:
        fail_mpi(operation, code)
        return FINISHED
    operation.advance = await_barrier
    return MOVED


cdef Progress await_barrier(Operation *operation) noexcept nogil:
    cdef Status status
    is_over = request_is_over(operation, &(<HeldBarrier *>operation).request, &status)
    return FINISHED if is_over else WAITING


cdef bint is_holding_back(const Channel *channel) noexcept nogil:
    """With no driver, the collectives that an Idup has held back are on this communicator too."""
    cdef Team *team = team_of(channel)
    return idup_posts_later and (
        atomic_load(&team.idups) > 0 or not channel.has_devices and has_tickets_out(team)
    )


def must_hold_back(Endpoint endpoint not None, info: MPI.Info | None) -> bool:
    """Whether a nonblocking call on the program's communicator would now meet an Idup's."""
    if info and mpi.comm_idup_with_info == NULL:
        return False  # so that mpi4py raises
    return is_holding_back(endpoint.channel)


def await_idups(Endpoint endpoint not None) -> None:
    """The same for a call that may block."""
    cdef int idle_turns = 0
    if is_holding_back(endpoint.channel):
        with nogil:
            while is_holding_back(endpoint.channel):
                spin(FROM_CALL, &idle_turns)


cdef Pending new_request_operation(
    request, Channel *channel, const char *name, size_t size,
    Progress (*advance)(Operation *) noexcept nogil,
):
    cdef Pending pending = Pending.__new__(Pending)
    pending.operation = new_operation(size, advance, channel)
    if pending.operation == NULL:
        raise MemoryError
    cdef int code = attach_grequest(pending.operation)
    if code != 0:
        raise MPI.Exception(code)
    memcpy(request_slot(request), &pending.operation.grequest, mpi.request_size)
    if is_tracing:
        describe(&pending.operation.activity, label_of(channel), name, NULL, 0, -1, -1)
    atomic_add(&team_of(channel).idups, idup_posts_later)
    return pending


def attach_when_made(
    request: MPI.Request, Endpoint parent, Endpoint child, comm: MPI.Comm,
    making: MPI.Request | None, info: MPI.Info | None,
) -> Pending:
    """Make `request` stand for `making`, which is making `comm`, and for opening its channel.

    Without `making`, the Idup is made here when its turn comes, and only then has `comm` a handle.
    """
    global idup_posts_later
    idup_posts_later = workarounds.IDUP_POSTS_LATER and MPI.Query_thread() == MPI.THREAD_MULTIPLE
    hints = _OwnedInfo(info.Dup()) if making is None and info else None
    cdef Pending pending = new_request_operation(
        request, parent.channel, "Idup", sizeof(Duplicating), await_comms
    )
    cdef Duplicating *duplicating = <Duplicating *>pending.operation
    if making is None:
        duplicating.slot, duplicating.info = comm_slot(comm), hints.handle if hints else 0
        owner = comm, hints
        Py_INCREF(owner)
        pending.operation.owner = <PyObject *>owner
    else:
        duplicating.comms[0], duplicating.requests[0] = comm.handle, making.handle
        duplicating.is_posted[0] = True
    duplicating.child = child.channel
    atomic_add(&child.channel.references, 1)
    atomic_add(&unattached, 1)
    # On the program's own communicator, calls that take no ticket would overtake those held back.
    duplicating.ticket = -1
    if parent.channel.has_devices or idup_posts_later:
        duplicating.ticket = take_ticket(team_of(parent.channel))
        pending.operation.advance = await_turn
    with nogil:
        submit(pending.operation)
        wake_helper()
    return pending


def start_held_barrier(request: MPI.Request, Endpoint endpoint not None) -> Pending:
    cdef Pending pending = new_request_operation(
        request, endpoint.channel, "Ibarrier", sizeof(HeldBarrier), post_barrier
    )
    (<HeldBarrier *>pending.operation).ticket = take_ticket(team_of(endpoint.channel))
    with nogil:
        submit(pending.operation)
        wake_helper()
    return pending
