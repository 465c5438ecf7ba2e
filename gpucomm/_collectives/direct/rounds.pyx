"""The rounds in which a node's ranks open a direct collective and close it; see meeting.pxd.

The hosts meet, so that no kernel waits. On one node, a rank that cannot map a buffer says so only
as it closes, and the others have not waited to hear. With several nodes a redo would involve ranks
that know nothing of it, so there the ranks first confirm their mappings.
"""

from libc.stdint cimport uint64_t

from gpucomm._collectives.direct.buffers cimport (
    check_ranges, fail_for_counts, locate_buffers, map_buffers,
)
from gpucomm._collectives.direct.exchanges cimport has_heard, read_opening, send_outcome
from gpucomm._collectives.direct.meeting cimport (
    CLOSING, CONFIRMING, DECLINED, DONE, FAILED, MAPPING, OPEN, OPENING, OUT_OF_REACH, REACHED,
    Member, Phase, Result,
)
from gpucomm._collectives.direct.queueing cimport is_after_opening, is_after_outcome, mark_for_peers
from gpucomm._collectives.direct.reach cimport is_everyone
from gpucomm._collectives.plan cimport ABLE, ON_HOST, Plan
from gpucomm._mpi.collectives cimport kind_name
from gpucomm._progress.api cimport FINISHED, MOVED, TRANSFER_FAILURE, WAITING, fail, has_failed


cdef bint round_is_over(Operation *operation, Meeting *meeting) noexcept nogil:
    while meeting.first_open < meeting.count:
        if not has_heard(operation, &meeting.members[meeting.first_open]):
            return False
        meeting.first_open += 1
    return True


cdef bint arguments_match(
    Operation *operation, const Meeting *meeting, const Member *member,
) noexcept nogil:
    cdef const Plan *plan = meeting.plan
    if member.heard.size != meeting.own.size:
        fail_for_counts(operation, plan, member.rank, member.heard.size, plan.size)
    elif member.heard.digest != meeting.own.digest:
        fail(
            operation, TRANSFER_FAILURE, "ranks %d and %d passed different roots or counts to %s",
            member.rank, plan.comm.rank, kind_name(plan.kind),
        )
    else:
        return True
    return False


cdef void set_direct(Meeting *meeting, bint is_direct) noexcept nogil:
    cdef int index
    for index in range(meeting.count):
        meeting.members[index].is_direct = is_direct
        meeting.members[index].may_have_mapped |= is_direct


cdef bint read_openings(Operation *operation, Meeting *meeting) noexcept nogil:
    """Whether to map the buffers. Every rank has heard the same."""
    cdef Plan *plan = meeting.plan
    cdef bint all_match = True, all_able = True
    cdef uint64_t balance = 0
    cdef Member *member
    cdef int index
    plan.is_all_on_host = is_everyone(plan)
    for index in range(meeting.count):
        member = &meeting.members[index]
        read_opening(operation, meeting, member)
        all_match &= arguments_match(operation, meeting, member)
        balance += member.heard.balance
        all_able &= member.heard.readiness == ABLE
        plan.is_all_on_host &= member.heard.readiness == ON_HOST
    for index in range(meeting.count if all_able else 0):
        check_ranges(operation, meeting, &meeting.members[index])
    if balance:
        fail(
            operation, TRANSFER_FAILURE,
            "the ranks' counts must match in %s, but some block is longer at one end than at the "
            "other", kind_name(plan.kind),
        )
    plan.sizes_differ = (balance or not all_match) and is_everyone(plan)
    if plan.sizes_differ or not all_able:
        return False
    set_direct(meeting, True)
    for index in range(meeting.count if has_failed(operation) else 0):
        meeting.members[index].stage = REACHED  # it will launch nothing, and say so as it closes
    return True


cdef bint all_are_mapped(Meeting *meeting) noexcept nogil:
    cdef bint is_over = True
    cdef int index
    for index in range(meeting.count):
        is_over &= map_buffers(meeting, &meeting.members[index])
        meeting.has_declined |= meeting.members[index].stage == OUT_OF_REACH
    return is_over


cdef void send_outcomes(Operation *operation, Meeting *meeting, Phase phase) noexcept nogil:
    cdef Result result = DECLINED if meeting.has_declined else DONE
    cdef int index
    if phase == CLOSING and has_failed(operation):
        result = FAILED
    meeting.phase, meeting.first_open = phase, 0
    for index in range(meeting.count if meeting.members[0].is_direct else 0):
        send_outcome(operation, meeting, &meeting.members[index], result)


cdef uint64_t members_that_said(const Meeting *meeting, Result result) noexcept nogil:
    cdef uint64_t members = 0
    cdef int index
    for index in range(meeting.count):
        members |= <uint64_t>(meeting.members[index].heard_outcome.result == result) << index
    return members


cdef bint is_after_all(
    Operation *operation, Meeting *meeting,
    bint (*is_after)(Operation *, Meeting *, Member *) noexcept nogil,
) noexcept nogil:
    cdef bint is_over = True
    cdef int index
    for index in range(meeting.count if meeting.plan.is_on_stream else 0):
        is_over &= is_after(operation, meeting, &meeting.members[index])
    return is_over


cdef bint mark_end_of_kernels(Operation *operation, Meeting *meeting) noexcept nogil:
    cdef Member *members = meeting.members
    cdef int index
    if meeting.count == 1 or not members[0].is_direct:
        return True
    if not mark_for_peers(
        operation, meeting.plan, meeting.count - 1, &members[0].told_outcome.done_event,
        &meeting.before_closing,
    ):
        return False
    for index in range(1, meeting.count):
        members[index].told_outcome.done_event = members[0].told_outcome.done_event
    return True


cdef Progress end_opening(Operation *operation, Meeting *meeting) noexcept nogil:
    meeting.phase = OPEN
    if meeting.members[0].is_direct and not meeting.has_declined:
        locate_buffers(meeting, has_failed(operation))
        meeting.plan.mapped = &meeting.mapped
    return FINISHED


cdef Progress advance_opening(Operation *operation, Meeting *meeting) noexcept nogil:
    cdef Phase phase_before = meeting.phase
    if meeting.phase == OPENING and round_is_over(operation, meeting):
        if not read_openings(operation, meeting):
            return end_opening(operation, meeting)
        meeting.phase = MAPPING
    if meeting.phase == MAPPING and all_are_mapped(meeting):
        if not is_everyone(meeting.plan):
            send_outcomes(operation, meeting, CONFIRMING)
        elif meeting.has_declined or is_after_all(operation, meeting, is_after_opening):
            return end_opening(operation, meeting)
    if meeting.phase == CONFIRMING and round_is_over(operation, meeting):
        set_direct(meeting, not members_that_said(meeting, DECLINED))
        meeting.has_declined = False
        return end_opening(operation, meeting)
    return WAITING if meeting.phase == phase_before else MOVED


cdef Progress advance_closing(
    Operation *operation, Meeting *meeting, bint *must_redo,
) noexcept nogil:
    if meeting.phase == OPEN:
        if not mark_end_of_kernels(operation, meeting):
            return WAITING
        send_outcomes(operation, meeting, CLOSING)
    if not round_is_over(operation, meeting):
        return WAITING
    if not is_after_all(operation, meeting, is_after_outcome):
        return WAITING
    must_redo[0] = (
        meeting.members[0].is_direct and members_that_said(meeting, DECLINED)
        and not members_that_said(meeting, FAILED)
    )
    if must_redo[0]:
        meeting.plan.launched = members_that_said(meeting, DONE)
    return FINISHED
