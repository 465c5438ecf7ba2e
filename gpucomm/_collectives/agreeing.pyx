"""The rounds in which ranks settle which way a collective goes.

Ranks cannot see each other's buffers, so the size decides, and MPI says that theirs must match.
Some MPIs let a broadcast fill part of a larger buffer all the same, so there the root's size
decides.
"""

from libc.limits cimport INT_MAX
from libc.stdint cimport uintptr_t
from libc.stdlib cimport calloc, free, malloc
from libc.string cimport memcpy

from gpucomm._base.log cimport LOG_ERROR, log
from gpucomm._base.threads cimport assert_held, atomic_load, atomic_store
from gpucomm._collectives.ordering cimport collective_comm
from gpucomm._collectives.plan cimport (
    AGREED_NUMBERS, ANY_NEEDS_SCHEDULE, ANY_NEEDS_SLICES, LARGEST_SIZE, MINUS_SMALLEST_SIZE,
    NEEDS_SCHEDULE, NEEDS_SLICES,
)
from gpucomm._mpi.collectives cimport (
    EXSCAN, GATHER, REDUCE, REDUCE_SCATTER, SCAN, Operand, broadcast_number, find_maxima, kind_name,
)
from gpucomm._mpi.table cimport SYNCHRONOUS, Status, abort_job, mpi, mpi_result, post_send
from gpucomm._progress.api cimport (
    CONTROL_AGREEING, CONTROL_ERROR, CONTROL_TAG, RECENT_CALLS, TEXT_SIZE, TRANSFER_FAILURE,
    CallSize, Communicator, ErrorNotification, active_operations, fail, progress_lock,
    read_controls, read_record, record_agreeing, request_is_over, set_control_handler,
)

from gpucomm._base import settings

cdef int64_t small_limit = settings.COLLECTIVE_LIMIT


cdef bint is_small_size(const Plan *plan, int64_t size) noexcept nogil:
    cdef int64_t shares = plan.comm.size if plan.kind == REDUCE_SCATTER else 1
    return 0 <= size <= min(small_limit * shares, <int64_t>INT_MAX)


cdef int hear_root(Plan *plan, Handle *request) noexcept nogil:
    plan.root_size = plan.size
    return broadcast_number(&plan.root_size, plan.root, collective_comm(plan.comm), request)


cdef int follow_root(Plan *plan, Fault *fault) noexcept nogil:
    if plan.root_size == plan.size:
        return 0
    plan.is_small = is_small_size(plan, plan.root_size)
    plan.must_agree = not plan.is_small
    if plan.must_agree or not plan.flags & NEEDS_SCHEDULE:
        return 0
    # MPI's own would leave part of the staged copy unwritten. This rank takes part as failed.
    plan.sizes_differ = True
    plan.agreed[<int>LARGEST_SIZE] = max(plan.size, plan.root_size)
    plan.agreed[<int>MINUS_SMALLEST_SIZE] = -min(plan.size, plan.root_size)
    cdef void *room = malloc(plan.root_size + 1)
    plan.staging[1].allocation = room
    plan.arguments.receive = Operand(<uintptr_t>room, plan.root_size, 0, mpi.byte)
    return mpi_result(mpi.err_no_memory, fault) if room == NULL else 0


cdef int begin_agreeing(Plan *plan, Handle *request) noexcept nogil:
    plan.agreed[<int>ANY_NEEDS_SCHEDULE] = plan.flags & NEEDS_SCHEDULE
    plan.agreed[<int>ANY_NEEDS_SLICES] = plan.flags & NEEDS_SLICES
    plan.agreed[<int>LARGEST_SIZE], plan.agreed[<int>MINUS_SMALLEST_SIZE] = plan.size, -plan.size
    if plan.size >= 0 and not plan.follows_root:
        record_agreeing(plan.comm, plan.number, plan.size)
    return find_maxima(plan.agreed, AGREED_NUMBERS, collective_comm(plan.comm), request)


cdef void end_agreeing(Plan *plan) noexcept nogil:
    record_agreeing(plan.comm, 0, 0)
    plan.flags = plan.agreed[<int>ANY_NEEDS_SCHEDULE] | plan.agreed[<int>ANY_NEEDS_SLICES]
    plan.sizes_differ = plan.flags & NEEDS_SCHEDULE and (
        plan.agreed[<int>LARGEST_SIZE] != -plan.agreed[<int>MINUS_SMALLEST_SIZE]
    )


cdef void fail_for_sizes(Operation *operation, const Plan *plan) noexcept nogil:
    fail(
        operation, TRANSFER_FAILURE,
        "the ranks' counts must match in %s, but one passed %lld bytes and another %lld",
        kind_name(plan.kind), <long long>-plan.agreed[<int>MINUS_SMALLEST_SIZE],
        <long long>plan.agreed[<int>LARGEST_SIZE],
    )


cdef void abort_if_it_was_small(
    Communicator *comm, int rank, const Control *control,
) noexcept nogil:
    """Ranks whose counts lie on both sides of the limit for small collectives are in different
    calls of MPI's, which neither can leave. One that waits for long to agree tells the next rank,
    and some such rank's next is one that took the call for small."""
    cdef CallSize call = CallSize(control.number, control.extra)
    cdef CallSize own = read_record(&comm.small_calls[<size_t>call.number % RECENT_CALLS])
    if own.number == 0 or own.number != call.number:
        return
    log(
        LOG_ERROR,
        "the ranks' counts must match in a collective, but rank %d passed %lld bytes and rank %d "
        "passed %lld; neither can go on", comm.rank, <long long>own.size, rank,
        <long long>call.size,
    )
    abort_job(comm.private_comm)


set_control_handler(CONTROL_AGREEING, abort_if_it_was_small)


# How a failure gets out of one of MPI's own collectives, whose messages have no room for it.
#
# A rank that cannot fetch its data must still take part, or the others would wait for ever. So it
# first tells those that would get its data, and goes on only when they all have the control
# message. None of them can finish before that, and each looks for such a control message before it
# trusts its result.

cdef bint gets_our_data(const Plan *plan, int rank) noexcept nogil:
    if rank == plan.comm.rank:
        return False
    if plan.kind in (GATHER, REDUCE):
        return rank == plan.root
    if plan.kind in (SCAN, EXSCAN):
        return rank > plan.comm.rank
    if plan.kind == REDUCE_SCATTER:
        return plan.reduction.starts[rank + 1] > plan.reduction.starts[rank]
    return True


cdef SentNotifications *notify_error(Operation *operation, const Plan *plan) noexcept nogil:
    assert_held(&progress_lock)
    cdef Communicator *comm = plan.comm
    cdef SentNotifications *notifications
    cdef int rank
    if not comm.has_devices or plan.send == NULL or plan.send.block_size == 0:
        return NULL
    notifications = <SentNotifications *>calloc(
        1, sizeof(SentNotifications) + comm.size * sizeof(Handle)
    )
    if notifications == NULL:
        log(LOG_ERROR, "out of host memory: the other ranks will not hear of a failed collective")
        return NULL
    notifications.requests = <Handle *>(notifications + 1)
    notifications.control.kind, notifications.control.number = CONTROL_ERROR, plan.number
    memcpy(notifications.control.body.text, operation.failure.text, TEXT_SIZE)
    for rank in range(comm.size):
        if gets_our_data(plan, rank):
            notifications.unheard += 0 == post_send(
                SYNCHRONOUS, &notifications.control, sizeof(Control), mpi.byte, rank, CONTROL_TAG,
                comm.private_comm, &notifications.requests[notifications.unheard],
            )
    return notifications


cdef bint is_heard(Operation *operation, SentNotifications *notifications) noexcept nogil:
    assert_held(&progress_lock)
    cdef Status status
    read_controls(operation.comm)  # another rank may have failed too
    while notifications.unheard:
        if not request_is_over(
            operation, &notifications.requests[notifications.unheard - 1], &status
        ):
            return False
        notifications.unheard -= 1
    free(notifications)
    return True


cdef void fail_if_notified(Operation *operation, const Plan *plan) noexcept nogil:
    assert_held(&progress_lock)
    cdef Communicator *comm = plan.comm
    cdef ErrorNotification **link = &comm.notifications
    cdef ErrorNotification *notification
    if comm.notifications == NULL:
        return
    while link[0] != NULL:
        notification = link[0]
        if notification.collective != plan.number:
            link = &notification.next
            continue
        fail(
            operation, TRANSFER_FAILURE, "rank %d failed in %s: %s",
            notification.peer, kind_name(plan.kind), notification.text,
        )
        link[0] = notification.next
        free(notification)
    atomic_store(&comm.has_notifications, comm.notifications != NULL)


cdef bint may_have_notifications(const Plan *plan) noexcept nogil:
    # In this order: an engine that has taken the control message is still active, or has stored it.
    return atomic_load(&active_operations) or atomic_load(&plan.comm.has_notifications)


cdef void keep_notification(Communicator *comm, int rank, const Control *control) noexcept nogil:
    cdef ErrorNotification *notification = <ErrorNotification *>calloc(1, sizeof(ErrorNotification))
    if notification == NULL:
        log(LOG_ERROR, "out of host memory: rank %d's failure in a collective is lost", rank)
        return
    notification.collective, notification.peer = control.number, rank
    notification.next = comm.notifications
    memcpy(notification.text, control.body.text, sizeof(notification.text) - 1)
    comm.notifications = notification
    atomic_store(&comm.has_notifications, 1)


set_control_handler(CONTROL_ERROR, keep_notification)
