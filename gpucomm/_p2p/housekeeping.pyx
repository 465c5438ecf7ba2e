"""What the progress thread does for the open communicators a few times a second, even in an idle
process.

It reads the control messages that no transfer is listening for, and has mappings closed that are of
no use.
"""

from libc.stdint cimport int64_t, uint64_t
from libc.stdlib cimport free, malloc
from libc.string cimport memset

from gpucomm._base.threads cimport (
    atomic_add, atomic_load, atomic_store, pthread_atfork, pthread_mutex_lock, pthread_mutex_t,
    pthread_mutex_unlock,
)
from gpucomm._memory.api cimport check_exports, forget_freed, forget_unreachable, make_room_for
from gpucomm._progress.api cimport (
    CONTROL_AGREEING, CONTROL_FREED, CONTROL_SHORT_OF_MEMORY, CallSize, Control, ControlKind,
    check_activity, expects_questions, keep_ticking, notify, read_controls, read_record,
    release_communicator, run_as_pass, set_control_handler, set_tick_callback, start_housekeeping,
)

cdef enum:
    ROUNDS_BETWEEN_CHECKS = 4
    EMPTY_READS = 3  # a probe may only fetch from the network what the next one will find


cdef struct Notification:
    Communicator *comm
    int rank
    ControlKind kind
    int64_t number
    bint was_sent


# Guards the list. Nothing that can block is called while it is held.
cdef pthread_mutex_t list_lock
cdef Communicator *open_communicators = NULL
cdef int communicator_count = 0
cdef int rounds = 0  # the progress thread's
cdef int64_t is_off = 0  # atomic


cdef void list_communicator(Communicator *comm) noexcept nogil:
    global communicator_count, open_communicators
    pthread_mutex_lock(&list_lock)
    comm.next, open_communicators = open_communicators, comm
    communicator_count += 1
    pthread_mutex_unlock(&list_lock)
    if comm.has_devices:
        start_housekeeping(housekeeping_callback)


cdef void unlist_communicator(Communicator *comm) noexcept nogil:
    global communicator_count
    cdef Communicator **link = &open_communicators
    pthread_mutex_lock(&list_lock)
    while link[0] != comm:
        link = &link[0].next
    link[0] = comm.next
    communicator_count -= 1
    pthread_mutex_unlock(&list_lock)


cdef int count_open_communicators() noexcept nogil:
    pthread_mutex_lock(&list_lock)
    cdef int count = communicator_count
    pthread_mutex_unlock(&list_lock)
    return count


cdef Communicator *any_open_communicator() noexcept nogil:
    pthread_mutex_lock(&list_lock)
    cdef Communicator *comm = open_communicators
    if comm != NULL:
        atomic_add(&comm.references, 1)
    pthread_mutex_unlock(&list_lock)
    return comm


cdef Communicator *communicator_to(uint64_t process, int *rank) noexcept nogil:
    """With a new reference: the oldest, which the other end is the least likely to have freed."""
    cdef Communicator *found = NULL
    cdef int peer
    pthread_mutex_lock(&list_lock)
    cdef Communicator *comm = open_communicators
    while comm != NULL:
        for peer in range(comm.size if comm.has_devices else 0):
            if comm.peers[peer].process == process:
                found, rank[0] = comm, peer
        comm = comm.next
    if found != NULL:
        atomic_add(&found.references, 1)
    pthread_mutex_unlock(&list_lock)
    return found


cdef bint is_reachable(uint64_t process) noexcept nogil:
    cdef int rank = 0
    cdef Communicator *comm = communicator_to(process, &rank)
    if comm != NULL:
        release_communicator(comm)
    return comm != NULL


cdef void notify_if_open(void *argument) noexcept nogil:
    cdef Notification *it = <Notification *>argument
    it.was_sent = not atomic_load(&it.comm.closed) and not atomic_load(&is_off)
    if it.was_sent:
        notify(it.comm, it.rank, it.kind, 0, it.number)


cdef int ask_to_close(uint64_t process, uint64_t buffer_id) noexcept nogil:
    cdef ControlKind kind = CONTROL_FREED if buffer_id else CONTROL_SHORT_OF_MEMORY
    cdef Notification notification = Notification(NULL, 0, kind, buffer_id, False)
    notification.comm = communicator_to(process, &notification.rank)
    if notification.comm != NULL:
        run_as_pass(notify_if_open, &notification)
        release_communicator(notification.comm)
    return 0 if notification.was_sent else -1


cdef void close_as_asked(Communicator *comm, int rank, const Control *control) noexcept nogil:
    if control.kind == CONTROL_FREED:
        forget_freed(comm.peers[rank].process, control.number)
    else:
        make_room_for(comm.peers[rank].process)


cdef void look_after(void *argument) noexcept nogil:
    cdef Communicator *comm = <Communicator *>argument
    cdef CallSize agreeing = read_record(&comm.agreeing)
    cdef int empty_reads = 0
    if atomic_load(&comm.closed) or atomic_load(&is_off):
        return
    while empty_reads < EMPTY_READS:
        empty_reads = 0 if read_controls(comm) else empty_reads + 1
    if rounds == 0:
        if agreeing.number and agreeing.number == comm.last_seen_agreeing:
            notify(
                comm, (comm.rank + 1) % comm.size, CONTROL_AGREEING, 0, agreeing.number,
                agreeing.size,
            )
        comm.last_seen_agreeing = agreeing.number


cdef void read_controls_if_open(void *comm) noexcept nogil:
    if not (atomic_load(&(<Communicator *>comm).closed) or atomic_load(&is_off)):
        read_controls(<Communicator *>comm)


cdef void visit_communicators(void (*visit)(void *) noexcept nogil, bint on_stream) noexcept nogil:
    """Each that has devices, or only the stream communicators, as a pass."""
    cdef int index, count = 0
    pthread_mutex_lock(&list_lock)
    cdef Communicator **comms = <Communicator **>malloc(communicator_count * sizeof(Communicator *))
    cdef Communicator *comm = NULL if comms == NULL else open_communicators
    while comm != NULL:
        if comm.is_on_stream if on_stream else comm.has_devices:
            atomic_add(&comm.references, 1)
            comms[count] = comm
            count += 1
        comm = comm.next
    pthread_mutex_unlock(&list_lock)
    for index in range(count):
        run_as_pass(visit, comms[index])
        release_communicator(comms[index])
    free(comms)


cdef void housekeeping_callback() noexcept nogil:
    global rounds
    if atomic_load(&is_off):
        return
    rounds = (rounds + 1) % ROUNDS_BETWEEN_CHECKS
    visit_communicators(look_after, False)
    if rounds == 0:
        check_exports(ask_to_close)
        forget_unreachable(is_reachable)


cdef void set_off(void *_unused) noexcept nogil:
    atomic_store(&is_off, 1)


cdef void stop_housekeeping() noexcept nogil:
    run_as_pass(set_off, NULL)


def switch_off() -> None:
    """For a process that reads a private communicator's control messages by hand."""
    with nogil:
        stop_housekeeping()


cdef void after_fork_in_child() noexcept nogil:
    memset(&list_lock, 0, sizeof(list_lock))


pthread_atfork(NULL, NULL, after_fork_in_child)
set_control_handler(CONTROL_FREED, close_as_asked)
set_control_handler(CONTROL_SHORT_OF_MEMORY, close_as_asked)


# Stands in for threads that are blocked in one of MPI's own calls, at no cost to quick ones.

cdef enum:
    TICKS_BETWEEN_READS = 8

cdef pthread_mutex_t lock  # taken before the engine's
cdef BlockedCall *blocked_calls = NULL


cdef void begin_blocked_call(
    BlockedCall *blocked_call, Communicator *comm, Activity *activity,
) noexcept nogil:
    global blocked_calls
    pthread_mutex_lock(&lock)
    blocked_call[0] = BlockedCall(comm, activity, 0, blocked_calls)
    blocked_calls = blocked_call
    pthread_mutex_unlock(&lock)
    keep_ticking()


cdef void end_blocked_call(BlockedCall *blocked_call) noexcept nogil:
    cdef BlockedCall **link = &blocked_calls
    pthread_mutex_lock(&lock)
    while link[0] != blocked_call:
        link = &link[0].next
    link[0] = blocked_call.next
    pthread_mutex_unlock(&lock)


cdef void read_controls_of(void *comm) noexcept nogil:
    read_controls(<Communicator *>comm)


cdef bint on_tick() noexcept nogil:
    pthread_mutex_lock(&lock)
    cdef BlockedCall *blocked_call = blocked_calls
    cdef bint is_watching = blocked_call != NULL
    while blocked_call != NULL:
        blocked_call.ticks = (blocked_call.ticks + 1) % TICKS_BETWEEN_READS
        if blocked_call.activity != NULL:
            check_activity(blocked_call.activity, False)
        if blocked_call.ticks == 0 and blocked_call.comm != NULL:
            run_as_pass(read_controls_of, blocked_call.comm)
        blocked_call = blocked_call.next
    pthread_mutex_unlock(&lock)
    if expects_questions():
        visit_communicators(read_controls_if_open, True)
        return True
    return is_watching


set_tick_callback(on_tick)
