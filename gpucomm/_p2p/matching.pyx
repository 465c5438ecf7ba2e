"""Probes. A message of an RTS's length must be opened to learn its true size.

Opening takes it out of MPI's queue, where a later receive would pass it by. So the messages from
that source up to it move into an unexpected queue, in order, and every receive and probe looks
there first.
"""

from libc.stdlib cimport calloc, free
from libc.string cimport memset

from gpucomm._base.threads cimport acquire, assert_held, atomic_load, release, sched_yield
from gpucomm._mpi.table cimport (
    Handle, bytes_in, mpi, mpi_result, post_matched_receive, source_of, tag_of,
)
from gpucomm._progress.api cimport (
    CONTROL_RTS_ACK, FOR_PEER, FROM_CALL, RTS_SIZE, Activity, Rts, begin_activity, check_activity,
    describe, end_activity, is_rts, is_tracing, label_of, notify, poll, progress_lock, spin,
    wait_native, wake_progress_thread,
)


cdef Probed *find_unexpected(Communicator *comm, int source, int tag) noexcept nogil:
    assert_held(&comm.match_lock)
    cdef Probed *probed = comm.unexpected
    while probed != NULL:
        if source == mpi.any_source or source == source_of(&probed.status)[0]:
            if tag == mpi.any_tag or tag == tag_of(&probed.status)[0]:
                break
        probed = probed.next
    return probed


cdef Probed **link_to(Communicator *comm, Probed *probed) noexcept nogil:
    cdef Probed **link = &comm.unexpected
    while link[0] != probed:
        link = &link[0].next
    return link


cdef void remove_unexpected(Communicator *comm, Probed *probed) noexcept nogil:
    assert_held(&comm.match_lock)
    link_to(comm, probed)[0] = probed.next


cdef void acknowledge(Communicator *comm, int rank, const Rts *rts) noexcept nogil:
    """The sender now sees a match, and must hear that a receive may take any time to follow."""
    acquire(&progress_lock)
    notify(comm, rank, CONTROL_RTS_ACK, rts.sender)
    release(&progress_lock)
    wake_progress_thread()


cdef int open_message(Communicator *comm, Probed *probed, Fault *fault) noexcept nogil:
    cdef Handle request = 0
    cdef Status status
    probed.content = <char *>(probed + 1)
    cdef int result = mpi_result(post_matched_receive(
        probed.content, RTS_SIZE, mpi.byte, &probed.message, &request
    ), fault)
    result = result or mpi_result(wait_native(&request, &status), fault)
    if result == 0 and is_rts(comm, probed.content):
        mpi.set_elements(&probed.status, mpi.byte, (<Rts *>probed.content).size)
        if not (<Rts *>probed.content).failure[0]:  # else nobody would read the control message
            acknowledge(comm, source_of(&probed.status)[0], <Rts *>probed.content)
    return result


cdef int take_from_mpi(
    Communicator *comm, int source, int tag, Probed **taken, Fault *fault,
) noexcept nogil:
    cdef Handle message = 0
    cdef Status status = mpi.empty_status
    cdef int found = 0
    cdef int result = mpi_result(
        mpi.improbe(source, tag, comm.mpi_comm, &found, &message, &status), fault
    )
    taken[0] = NULL
    if result != 0 or not found:
        return result
    cdef bint must_open = comm.has_devices and bytes_in(&status) == RTS_SIZE
    cdef Probed *probed = <Probed *>calloc(1, sizeof(Probed) + must_open * RTS_SIZE)
    if probed == NULL:
        return mpi_result(mpi.err_other, fault)
    probed.status = status
    mpi.set_cancelled(&probed.status, 0)  # over libfabric, MPICH leaves that to chance
    probed.message = message
    result = open_message(comm, probed, fault) if must_open else 0
    if result != 0:
        free(probed)
    else:
        taken[0] = probed
    return result


cdef int queue_unexpected_up_to(
    Communicator *comm, int source, int tag, Fault *fault,
) noexcept nogil:
    cdef Probed **end = link_to(comm, NULL)
    cdef int result
    while True:
        result = take_from_mpi(comm, source, mpi.any_tag, end, fault)
        if end[0] == NULL or tag_of(&end[0].status)[0] == tag:
            return result
        end = &end[0].next


cdef int look(
    Communicator *comm, int source, int tag, bint take, ProbeResult *result, Fault *fault,
) noexcept nogil:
    cdef int outcome = 0, found = 0
    cdef Probed *probed = find_unexpected(comm, source, tag)
    if probed != NULL:
        if take:
            remove_unexpected(comm, probed)
    elif take:
        outcome = take_from_mpi(comm, source, tag, &probed, fault)
    else:
        outcome = mpi_result(mpi.iprobe(source, tag, comm.mpi_comm, &found, &result.status), fault)
        if outcome != 0 or not found:
            return outcome
        if not comm.has_devices or bytes_in(&result.status) != RTS_SIZE:
            result.found = True
            return mpi_result(mpi.set_cancelled(&result.status, 0), fault)
        outcome = queue_unexpected_up_to(
            comm, source_of(&result.status)[0], tag_of(&result.status)[0], fault
        )
        probed = find_unexpected(comm, source, tag)
    if probed != NULL:
        result.found = True
        result.status = probed.status
        result.taken = probed if take else NULL
    return outcome


cdef int probe(
    Communicator *comm, int source, int tag, bint blocking, bint take, ProbeResult *result,
    Fault *fault,
) noexcept nogil:
    cdef int outcome, idle_passes = 0
    cdef Activity activity
    cdef bint is_traced = is_tracing and blocking
    result.found, result.taken = False, NULL
    result.status = mpi.empty_status
    if is_traced:
        memset(&activity, 0, sizeof(Activity))
        describe(&activity, label_of(comm), "probe", "of", source, tag, -1)
        activity.obstacles = FOR_PEER
        begin_activity(&activity)
    poll(FROM_CALL)
    while True:
        acquire(&comm.match_lock)
        outcome = look(comm, source, tag, take, result, fault)
        release(&comm.match_lock)
        if outcome != 0 or result.found or not blocking:
            break
        if is_traced:
            check_activity(&activity, False)
        spin(FROM_CALL, &idle_passes)
        while atomic_load(&comm.match_lock.waiters):
            sched_yield()
    if is_traced:
        end_activity(&activity)
    return outcome
