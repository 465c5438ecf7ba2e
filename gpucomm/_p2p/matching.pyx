"""Probes. A message of an envelope's length must be opened to learn its true size.

Opening takes it out of MPI's queue, where a later receive would pass it by. So the messages from
that source up to it move into a stash, in order, and every receive and probe looks there first.
"""

from libc.stdlib cimport calloc, free
from libc.string cimport memset

from gpucomm._base.threads cimport acquire, atomic_load, release, sched_yield
from gpucomm._mpi.table cimport Handle, bytes_in, mpi, post_matched_receive, source_of, tag_of
from gpucomm._p2p.receive_state cimport is_envelope
from gpucomm._progress.control cimport notify
from gpucomm._progress.engine cimport FROM_CALL, engine_lock, poll, spin, wait_native, wake_helper
from gpucomm._progress.trace cimport (
    FOR_PEER, Activity, begin_activity, check_activity, describe, end_activity, is_tracing,
    label_of,
)
from gpucomm._progress.wire cimport ENVELOPE_SIZE, NOTE_SEEN, Envelope


cdef Probed *find_stashed(Channel *channel, int source, int tag) noexcept nogil:
    cdef Probed *probed = channel.stash
    while probed != NULL:
        if source == mpi.any_source or source == source_of(&probed.status)[0]:
            if tag == mpi.any_tag or tag == tag_of(&probed.status)[0]:
                break
        probed = probed.next
    return probed


cdef Probed **link_to(Channel *channel, Probed *probed) noexcept nogil:
    cdef Probed **link = &channel.stash
    while link[0] != probed:
        link = &link[0].next
    return link


cdef void unstash(Channel *channel, Probed *probed) noexcept nogil:
    link_to(channel, probed)[0] = probed.next


cdef void acknowledge(Channel *channel, int rank, const Envelope *envelope) noexcept nogil:
    """The sender now sees a match, and must hear that a receive may take any time to follow."""
    acquire(&engine_lock)
    notify(channel, rank, NOTE_SEEN, envelope.sender)
    release(&engine_lock)
    wake_helper()


cdef int open_message(Channel *channel, Probed *probed) noexcept nogil:
    cdef Handle request = 0
    cdef Status status
    probed.content = <char *>(probed + 1)
    cdef int code = post_matched_receive(
        probed.content, ENVELOPE_SIZE, mpi.byte, &probed.message, &request
    )
    code = code or wait_native(&request, &status)
    if code == 0 and is_envelope(channel, probed.content):
        mpi.set_elements(&probed.status, mpi.byte, (<Envelope *>probed.content).size)
        if not (<Envelope *>probed.content).failure[0]:  # else nobody would read the note
            acknowledge(channel, source_of(&probed.status)[0], <Envelope *>probed.content)
    return code


cdef int take_from_mpi(Channel *channel, int source, int tag, Probed **taken) noexcept nogil:
    cdef Handle message = 0
    cdef Status status = mpi.empty_status
    cdef int found = 0
    cdef int code = mpi.improbe(source, tag, channel.comm, &found, &message, &status)
    taken[0] = NULL
    if code != 0 or not found:
        return code
    cdef bint must_open = channel.has_devices and bytes_in(&status) == ENVELOPE_SIZE
    cdef Probed *probed = <Probed *>calloc(1, sizeof(Probed) + must_open * ENVELOPE_SIZE)
    if probed == NULL:
        return mpi.err_other
    probed.status = status
    mpi.set_cancelled(&probed.status, 0)  # over libfabric, MPICH leaves that to chance
    probed.message = message
    code = open_message(channel, probed) if must_open else 0
    if code != 0:
        free(probed)
    else:
        taken[0] = probed
    return code


cdef int stash_up_to(Channel *channel, int source, int tag) noexcept nogil:
    cdef Probed **end = link_to(channel, NULL)
    cdef int code
    while True:
        code = take_from_mpi(channel, source, mpi.any_tag, end)
        if end[0] == NULL or tag_of(&end[0].status)[0] == tag:
            return code
        end = &end[0].next


cdef int look(Channel *channel, int source, int tag, bint take, ProbeResult *result) noexcept nogil:
    cdef int code = 0, found = 0
    cdef Probed *probed = find_stashed(channel, source, tag)
    if probed != NULL:
        if take:
            unstash(channel, probed)
    elif take:
        code = take_from_mpi(channel, source, tag, &probed)
    else:
        code = mpi.iprobe(source, tag, channel.comm, &found, &result.status)
        if code != 0 or not found:
            return code
        if not channel.has_devices or bytes_in(&result.status) != ENVELOPE_SIZE:
            result.found = True
            return mpi.set_cancelled(&result.status, 0)
        code = stash_up_to(channel, source_of(&result.status)[0], tag_of(&result.status)[0])
        probed = find_stashed(channel, source, tag)
    if probed != NULL:
        result.found = True
        result.status = probed.status
        result.taken = probed if take else NULL
    return code


cdef int probe(
    Channel *channel, int source, int tag, bint blocking, bint take, ProbeResult *result,
) noexcept nogil:
    cdef int code, idle_turns = 0
    cdef Activity activity
    cdef bint is_traced = is_tracing and blocking
    result.found, result.taken = False, NULL
    result.status = mpi.empty_status
    if is_traced:
        memset(&activity, 0, sizeof(Activity))
        describe(&activity, label_of(channel), "probe", "of", source, tag, -1)
        activity.obstacles = FOR_PEER
        begin_activity(&activity)
    poll(FROM_CALL)
    while True:
        acquire(&channel.match_lock)
        code = look(channel, source, tag, take, result)
        release(&channel.match_lock)
        if code != 0 or result.found or not blocking:
            break
        if is_traced:
            check_activity(&activity, False)
        spin(FROM_CALL, &idle_turns)
        while atomic_load(&channel.match_lock.waiters):
            sched_yield()
    if is_traced:
        end_activity(&activity)
    return code
