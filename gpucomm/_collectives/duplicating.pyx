"""Idup: duplicating the private communicator is a collective on it, and so is posted in sequence.

Open MPI's Idup posts further collectives on the parent as it progresses, and the progress thread
moves it on at another moment on each rank. So there, later calls on the parent wait until it is
over.
"""

from cpython.object cimport PyObject
from cpython.ref cimport Py_INCREF
from libc.stdint cimport int64_t
from libc.string cimport memcpy

from gpucomm._base.threads cimport atomic_add, atomic_load, atomic_store
from gpucomm._collectives.ordering cimport (
    advance_sequence, await_unposted, has_unposted_collectives, is_current, take_sequence_number,
)
from gpucomm._driver.table cimport Fault
from gpucomm._mpi.table cimport Handle, Status, comm_slot, mpi, request_slot
from gpucomm._p2p.api cimport CommState, CommView, attach_communicator, unattached
from gpucomm._progress.api cimport (
    FINISHED, FOR_ORDER, FROM_CALL, FROM_INSIDE_MPI, MOVED, WAITING, CollectiveState, Communicator,
    Operation, Pending, Progress, attach_grequest, current_caller, describe, fail_mpi, fail_with,
    has_failed, is_tracing, label_of, new_operation, release_communicator, request_is_over, spin,
    submit, submit_idle, thread_is_wanted, wake_progress_thread,
)

from mpi4py import MPI

from gpucomm._driver import table as driver
from gpucomm._mpi import workarounds
from gpucomm._mpi.owned import Owned

# From the first Idup on; with no progress thread, all is as in mpi4py.
cdef bint idup_posts_later = False


# An operation of the parent's communicator. Index 0 is the program's communicator, and 1 the
# private.
cdef struct Duplicating:
    Operation operation
    Communicator *child
    int64_t sequence_number
    Handle comms[2]
    Handle requests[2]
    bint is_posted[2]
    # If the program's own Idup is held back: where its handle goes, and its hints or else 0.
    void *slot
    Handle info


cdef struct HeldBarrier:
    Operation operation
    int64_t sequence_number
    Handle request


class _OwnedInfo(Owned, MPI.Info):
    __slots__ = ()


cdef bint is_next_to_post(Operation *operation, int64_t sequence_number) noexcept nogil:
    if is_current(&operation.comm.collectives, sequence_number):
        return True
    operation.activity.obstacles |= FOR_ORDER
    return False


cdef void post_idup(Duplicating *duplicating, int index, Handle parent, Handle info) noexcept nogil:
    cdef Handle *mpi_comm = &duplicating.comms[index]
    cdef int code
    if info:
        code = mpi.comm_idup_with_info(parent, info, mpi_comm, &duplicating.requests[index])
    else:
        code = mpi.comm_idup(parent, mpi_comm, &duplicating.requests[index])
    duplicating.is_posted[index] = code == 0
    if code != 0:
        fail_mpi(&duplicating.operation, code)


cdef Progress await_sequence(Operation *operation) noexcept nogil:
    cdef Duplicating *duplicating = <Duplicating *>operation
    cdef Communicator *parent = operation.comm
    if not is_next_to_post(operation, duplicating.sequence_number):
        return WAITING
    # Open MPI calls its hook from the middle of other calls: no place to make a communicator.
    if current_caller == FROM_INSIDE_MPI and mpi.progress_register != NULL:
        atomic_store(&thread_is_wanted, 1)
        return WAITING
    if duplicating.slot != NULL:
        post_idup(duplicating, 0, parent.mpi_comm, duplicating.info)
        if duplicating.is_posted[0]:
            memcpy(duplicating.slot, &duplicating.comms[0], mpi.comm_size)
    if parent.has_devices:
        post_idup(duplicating, 1, parent.private_comm, 0)
    operation.advance = await_comms
    return WAITING  # a test within the call could move Open MPI on at one rank and not another


cdef Progress await_comms(Operation *operation) noexcept nogil:
    cdef Duplicating *duplicating = <Duplicating *>operation
    cdef Status status
    cdef Fault fault
    cdef int index
    for index in range(2):
        if duplicating.is_posted[index]:
            if not request_is_over(operation, &duplicating.requests[index], &status):
                return WAITING
            duplicating.is_posted[index] = False
    if not has_failed(operation):
        if attach_communicator(
            duplicating.child, duplicating.comms[0], duplicating.comms[1], &fault
        ) < 0:
            fail_with(operation, &fault)
    if has_failed(operation):
        atomic_store(&duplicating.child.closed, 1)
    if duplicating.sequence_number >= 0:
        advance_sequence(&operation.comm.collectives)
    atomic_add(&operation.comm.collectives.idups, -idup_posts_later)
    atomic_add(&unattached, -1)
    release_communicator(duplicating.child)
    return FINISHED


cdef Progress post_barrier(Operation *operation) noexcept nogil:
    cdef HeldBarrier *barrier = <HeldBarrier *>operation
    if not is_next_to_post(operation, barrier.sequence_number):
        return WAITING
    cdef int code = mpi.ibarrier(operation.comm.mpi_comm, &barrier.request)
    advance_sequence(&operation.comm.collectives)
    atomic_add(&operation.comm.collectives.idups, -1)
    if code != 0:
        fail_mpi(operation, code)
        return FINISHED
    operation.advance = await_barrier
    return MOVED


cdef Progress await_barrier(Operation *operation) noexcept nogil:
    cdef Status status
    is_over = request_is_over(operation, &(<HeldBarrier *>operation).request, &status)
    return FINISHED if is_over else WAITING


cdef bint is_holding_back(Communicator *comm) noexcept nogil:
    """With no driver, the collectives that an Idup has held back are on this communicator too."""
    cdef CollectiveState *collectives = &comm.collectives
    return idup_posts_later and (
        atomic_load(&collectives.idups) > 0 or not comm.has_devices
        and has_unposted_collectives(collectives)
    )


def must_hold_back(CommView comm_view not None, info: MPI.Info | None) -> bool:
    """Whether a nonblocking call on the program's communicator would now meet an Idup's."""
    if info and mpi.comm_idup_with_info == NULL:
        return False  # so that mpi4py raises
    return is_holding_back(comm_view.comm)


def await_idups(CommView comm_view not None) -> None:
    """The same for a call that may block."""
    cdef int idle_passes = 0
    if is_holding_back(comm_view.comm):
        with nogil:
            while is_holding_back(comm_view.comm):
                spin(FROM_CALL, &idle_passes)


cdef Pending new_request_operation(
    request, Communicator *comm, const char *name, size_t size,
    Progress (*advance)(Operation *) noexcept nogil,
):
    cdef Pending pending = Pending.__new__(Pending)
    pending.operation = new_operation(size, advance, comm)
    if pending.operation == NULL:
        raise MemoryError
    cdef int code = attach_grequest(pending.operation)
    if code != 0:
        raise MPI.Exception(code)
    memcpy(request_slot(request), &pending.operation.grequest, mpi.request_size)
    if is_tracing:
        describe(&pending.operation.activity, label_of(comm), name, NULL, 0, -1, -1)
    atomic_add(&comm.collectives.idups, idup_posts_later)
    return pending


def attach_when_made(
    request: MPI.Request, CommView parent, CommState child, mpi_comm: MPI.Comm,
    making: MPI.Request | None, info: MPI.Info | None,
) -> Pending:
    """Make `request` stand for `making`, which is making `mpi_comm`, and for attaching `child`.

    Without `making`, the Idup is made here once its sequence number is current, and only then has
    `mpi_comm` a handle.
    """
    global idup_posts_later
    idup_posts_later = workarounds.IDUP_POSTS_LATER and (
        MPI.Query_thread() == MPI.THREAD_MULTIPLE or driver.library() is not None
    )
    hints = _OwnedInfo(info.Dup()) if making is None and info else None
    cdef Pending pending = new_request_operation(
        request, parent.comm, "Idup", sizeof(Duplicating), await_comms
    )
    cdef Duplicating *duplicating = <Duplicating *>pending.operation
    if making is None:
        duplicating.slot, duplicating.info = comm_slot(mpi_comm), hints.handle if hints else 0
        owner = mpi_comm, hints
        Py_INCREF(owner)
        pending.operation.keep_alive = <PyObject *>owner
    else:
        duplicating.comms[0], duplicating.requests[0] = mpi_comm.handle, making.handle
        duplicating.is_posted[0] = True
    duplicating.child = child.comm
    atomic_add(&child.comm.references, 1)
    atomic_add(&unattached, 1)
    # On the program's own communicator, calls that take no sequence number would overtake those
    # held back.
    duplicating.sequence_number = -1
    if parent.comm.has_devices or idup_posts_later:
        duplicating.sequence_number = take_sequence_number(&parent.comm.collectives)
        pending.operation.advance = await_sequence
    with nogil:
        if duplicating.sequence_number < 0:
            submit_idle(pending.operation)  # a test now could move Open MPI on at this rank alone
        else:
            submit(pending.operation)
        wake_progress_thread()
    return pending


def start_held_barrier(request: MPI.Request, CommView comm_view not None) -> Pending:
    cdef Pending pending = new_request_operation(
        request, comm_view.comm, "Ibarrier", sizeof(HeldBarrier), post_barrier
    )
    cdef HeldBarrier *barrier = <HeldBarrier *>pending.operation
    barrier.sequence_number = take_sequence_number(&comm_view.comm.collectives)
    with nogil:
        submit(pending.operation)
        wake_progress_thread()
    return pending


def await_earlier_collectives(CommView comm_view) -> None:
    """Block until the caller may use the private communicator collectively."""
    with nogil:
        await_unposted(&comm_view.comm.collectives)
