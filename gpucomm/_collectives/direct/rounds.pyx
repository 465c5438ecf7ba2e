"""The rounds in which a node's ranks open a direct collective and close it; see meeting.pxd.

The hosts meet, so that no kernel waits. On one node, a rank that cannot map a buffer says so only
as it closes, and the others have not waited to hear. Anywhere else a redo would involve ranks that
know nothing of it, so there the ranks first confirm their mappings.
"""

from libc.stdint cimport uint64_t
from libc.stdio cimport snprintf
from libc.stdlib cimport calloc, free

from gpucomm._base.counters cimport NOT_EXPORTABLE, count_fallback
from gpucomm._collectives.direct.buffers cimport (
    check_ranges, export_buffers, fail_for_counts, list_ranges, locate_buffers, map_buffers,
    release_buffers,
)
from gpucomm._collectives.direct.meeting cimport (
    CLOSING, CONFIRMING, DECLINED, DONE, EXPORTING, FAILED, MAPPING, OPEN, OPENING, OUT_OF_REACH,
    REACHED, Member, Opening, Outcome, Phase, Result,
)
from gpucomm._collectives.direct.reach cimport (
    candidate, count_candidates, is_among_neighbours, is_relayed_allgather, place_of_kernels,
)
from gpucomm._collectives.direct.readiness cimport has_no_bytes
from gpucomm._collectives.ordering cimport TRACKS
from gpucomm._collectives.plan cimport ABLE, ON_HOST, UNABLE, UNWILLING, Neighbours, Range
from gpucomm._driver.table cimport gc_address
from gpucomm._memory.api cimport IpcHandle
from gpucomm._mpi.collectives cimport REDUCE_SCATTER, kind_name
from gpucomm._mpi.table cimport STANDARD, Handle, Status, mpi, post_receive, post_send
from gpucomm._progress.api cimport (
    FINISHED, MOVED, TEXT_SIZE, TRANSFER_FAILURE, WAITING, check_mpi, fail, fail_mpi, has_failed,
    note_peers_gpu, request_is_over,
)

cdef size_t SHORT_OPENING = sizeof(Opening) - 3 * sizeof(IpcHandle)


cdef inline bint is_everyone(const Plan *plan) noexcept nogil:
    return plan.nodes.count == 1 and not is_among_neighbours(plan)


cdef bint is_first_mention(const Plan *plan, int index) noexcept nogil:
    cdef int rank = candidate(plan, index), earlier
    for earlier in range(index if rank >= 0 and is_among_neighbours(plan) else 0):
        if candidate(plan, earlier) == rank:
            return False
    return rank >= 0


cdef inline void *carve(char **rest, size_t size) noexcept nogil:
    rest[0] += size
    return rest[0] - size


cdef Meeting *begin_meeting(Operation *operation, Plan *plan) noexcept nogil:
    cdef const Neighbours *neighbours = &plan.neighbours
    cdef int count = 0, index
    for index in range(count_candidates(plan)):
        count += is_first_mention(plan, index)
    if count == 0:
        return NULL
    cdef int outputs = plan.comm.size if is_relayed_allgather(plan) else 1
    cdef int inputs = max(1, neighbours.source_count, neighbours.destination_count)
    cdef int blocks = 1 if plan.receive == NULL else plan.receive.block_count
    cdef size_t opening_size = sizeof(Opening) + (inputs + outputs) * sizeof(Range)
    cdef char *rest = <char *>calloc(
        1, sizeof(Meeting) + count * (sizeof(Member) + 2 * opening_size)
        + count * outputs * sizeof(gc_address) + blocks * sizeof(Range) + inputs * sizeof(bint)
    )
    if rest == NULL:
        fail_mpi(operation, mpi.err_no_memory)
        return NULL
    cdef Meeting *meeting = <Meeting *>carve(&rest, sizeof(Meeting))
    cdef Member *member
    meeting.plan, meeting.opening_size = plan, opening_size
    meeting.context = plan.workspaces[<int>place_of_kernels(plan)].context
    meeting.members = <Member *>carve(&rest, count * sizeof(Member))
    for index in range(count_candidates(plan)):
        if is_first_mention(plan, index):
            member = &meeting.members[meeting.count]
            meeting.count += 1
            member.rank = candidate(plan, index)
            member.told = <Opening *>carve(&rest, opening_size)
            member.heard = <Opening *>carve(&rest, opening_size)
            if member.rank == plan.comm.rank:
                member.heard = member.told
    meeting.mapped.outputs = <gc_address *>carve(&rest, count * outputs * sizeof(gc_address))
    meeting.mapped.incoming = <Range *>carve(&rest, blocks * sizeof(Range))
    meeting.mapped.is_fetched = <bint *>rest
    return meeting


cdef void exchange(
    Operation *operation, Meeting *meeting, Member *member, const void *told, size_t size,
    void *heard, size_t room,
) noexcept nogil:
    cdef Handle comm = operation.comm.private_comm
    cdef int tag = meeting.plan.tag + 2 * TRACKS
    meeting.first_open = 0
    if member.rank == operation.comm.rank:
        return
    member.is_posted[0] = 0 == check_mpi(operation, post_send(
        STANDARD, told, size, mpi.byte, member.rank, tag, comm, &member.requests[0]
    ))
    member.is_posted[1] = 0 == check_mpi(operation, post_receive(
        heard, room, mpi.byte, member.rank, tag, comm, &member.requests[1]
    ))


cdef bint round_is_over(Operation *operation, Meeting *meeting) noexcept nogil:
    cdef Member *member
    cdef Status status
    cdef int way
    while meeting.first_open < meeting.count:
        member = &meeting.members[meeting.first_open]
        for way in range(2):
            if member.is_posted[way]:
                if not request_is_over(operation, &member.requests[way], &status):
                    return False
                member.is_posted[way] = False
        meeting.first_open += 1
    return True


cdef uint64_t digest_of(const Plan *plan) noexcept nogil:
    cdef uint64_t digest = plan.root
    cdef int rank
    for rank in range(plan.comm.size if plan.kind == REDUCE_SCATTER else 0):
        digest = (digest + plan.reduction.starts[rank]) * 0x9E3779B97F4A7C15ULL
    return digest


cdef void send_openings(Operation *operation, Meeting *meeting) noexcept nogil:
    cdef Plan *plan = meeting.plan
    cdef Opening *own = &meeting.own
    cdef Member *member
    cdef size_t size = SHORT_OPENING
    cdef int index
    own.readiness, own.size, own.digest = plan.readiness, plan.size, digest_of(plan)
    own.gpu = 0 if meeting.context == NULL else meeting.context.gpu
    for index in range(meeting.count):
        member = &meeting.members[index]
        member.told[0] = own[0]
        if own.readiness == ABLE:
            size = sizeof(Opening) + list_ranges(meeting, member) * sizeof(Range)
        exchange(operation, meeting, member, member.told, size, member.heard, meeting.opening_size)


cdef void note_gpus(Meeting *meeting) noexcept nogil:
    cdef const Member *member
    cdef int index
    for index in range(meeting.count):
        member = &meeting.members[index]
        note_peers_gpu(meeting.plan.comm, member.rank, member.heard.gpu, meeting.context)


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


cdef void count_unable(const Meeting *meeting, int rank) noexcept nogil:
    cdef char text[TEXT_SIZE]
    snprintf(
        text, TEXT_SIZE,
        "direct collective: rank %d has host buffers, or else its stats() say why it declined", rank,
    )
    if meeting.context != NULL and rank != meeting.plan.comm.rank:
        count_fallback(NOT_EXPORTABLE, text)


cdef bint read_openings(Operation *operation, Meeting *meeting) noexcept nogil:
    """False if no member is direct. Unless they are neighbours, all are or none is."""
    cdef Plan *plan = meeting.plan
    cdef bint all_match = True, all_able = True, any_direct = False
    cdef Member *member
    cdef int index
    plan.is_all_on_host = is_everyone(plan)
    for index in range(meeting.count):
        member = &meeting.members[index]
        all_match &= arguments_match(operation, meeting, member)
        all_able &= member.heard.readiness == ABLE
        plan.is_all_on_host &= member.heard.readiness == ON_HOST
        if member.heard.readiness == UNABLE and meeting.own.readiness == ABLE:
            count_unable(meeting, member.rank)
    plan.sizes_differ = not all_match and is_everyone(plan)
    for index in range(meeting.count):
        member = &meeting.members[index]
        member.may_have_mapped = member.is_direct = not plan.sizes_differ and (
            member.heard.readiness == ABLE if is_among_neighbours(plan) else all_able
        )
        any_direct |= member.is_direct
        if member.is_direct:
            check_ranges(operation, meeting, member)
    for index in range(meeting.count if has_failed(operation) else 0):
        meeting.members[index].stage = REACHED  # it will launch nothing, and say so as it closes
    return any_direct


cdef bint all_are_mapped(Meeting *meeting) noexcept nogil:
    cdef bint is_over = True
    cdef Member *member
    cdef int index
    for index in range(meeting.count):
        member = &meeting.members[index]
        if member.is_direct:
            is_over &= map_buffers(meeting, member)
            meeting.has_declined |= member.stage == OUT_OF_REACH
    return is_over


cdef void send_outcomes(Operation *operation, Meeting *meeting) noexcept nogil:
    cdef Member *member
    cdef Outcome *told
    cdef int index
    for index in range(meeting.count):
        member = &meeting.members[index]
        told = &member.told_outcome
        if not member.is_direct:
            continue
        if meeting.phase == CLOSING and has_failed(operation):
            told.result = FAILED
            snprintf(told.text, TEXT_SIZE, "%s", operation.failure.text)
        elif is_among_neighbours(meeting.plan):
            told.result = DECLINED if member.stage == OUT_OF_REACH else DONE
        else:
            told.result = DECLINED if meeting.has_declined else DONE
        member.heard_outcome.result = told.result  # which stays, if that is this rank
        exchange(
            operation, meeting, member, told,
            sizeof(Outcome) if told.result == FAILED else sizeof(Result), &member.heard_outcome,
            sizeof(Outcome),
        )


cdef bint read_confirmations(Meeting *meeting) noexcept nogil:
    """False if no member is direct any more."""
    cdef bint any_declined = False, any_direct = False
    cdef Member *member
    cdef int index
    for index in range(meeting.count):
        member = &meeting.members[index]
        if member.is_direct and member.heard_outcome.result != DONE:
            count_unable(meeting, member.rank)
            any_declined, member.is_direct = True, False
    for index in range(meeting.count):
        member = &meeting.members[index]
        member.is_direct &= member.stage == REACHED and (
            is_among_neighbours(meeting.plan) or not any_declined
        )
        any_direct |= member.is_direct
    meeting.has_declined = False
    return any_direct


cdef Progress end_opening(Operation *operation, Meeting *meeting, bint is_direct) noexcept nogil:
    meeting.phase = OPEN
    if is_direct:
        locate_buffers(meeting, has_failed(operation))
        meeting.plan.mapped = &meeting.mapped
    return FINISHED


cdef Progress advance_opening(Operation *operation, Meeting *meeting) noexcept nogil:
    cdef Plan *plan = meeting.plan
    cdef Phase phase_before = meeting.phase
    if meeting.phase == EXPORTING:
        if has_failed(operation):
            plan.readiness = UNWILLING
        elif meeting.context == NULL and has_no_bytes(plan):
            plan.readiness = ABLE
        if plan.readiness == ABLE and not export_buffers(meeting):
            return WAITING
        send_openings(operation, meeting)
        meeting.phase = OPENING
        if plan.readiness != ABLE and is_among_neighbours(plan):
            return FINISHED  # whatever the others say, so that host ranks do not wait for it
    if meeting.phase == OPENING and round_is_over(operation, meeting):
        note_gpus(meeting)
        if not read_openings(operation, meeting):
            return end_opening(operation, meeting, False)
        meeting.phase = MAPPING
    if meeting.phase == MAPPING and all_are_mapped(meeting):
        if is_everyone(plan):
            return end_opening(operation, meeting, not meeting.has_declined)
        meeting.phase = CONFIRMING
        send_outcomes(operation, meeting)
    if meeting.phase == CONFIRMING and round_is_over(operation, meeting):
        return end_opening(operation, meeting, read_confirmations(meeting))
    return WAITING if meeting.phase == phase_before else MOVED


cdef bint read_outcomes(Operation *operation, Meeting *meeting) noexcept nogil:
    """Whether to redo. Every rank has heard the same."""
    cdef Plan *plan = meeting.plan
    cdef bint any_declined = False, any_failed = False
    cdef uint64_t launched = 0
    cdef const Member *member
    cdef int index
    for index in range(meeting.count):
        member = &meeting.members[index]
        if not member.is_direct:
            continue
        if member.heard_outcome.result == FAILED:
            any_failed = True
            fail(
                operation, TRANSFER_FAILURE, "rank %d failed in %s: %.*s", member.rank,
                kind_name(plan.kind), <int>TEXT_SIZE, member.heard_outcome.text,
            )
        elif member.heard_outcome.result == DECLINED:
            any_declined = True
            count_unable(meeting, member.rank)
        elif is_everyone(plan):
            launched |= 1ULL << member.rank
    plan.launched = launched if any_declined and not any_failed else 0
    return any_declined and not any_failed


cdef Progress advance_closing(
    Operation *operation, Meeting *meeting, bint *must_redo,
) noexcept nogil:
    meeting.plan.mapped = NULL
    if meeting.phase == OPEN:
        meeting.phase = CLOSING
        send_outcomes(operation, meeting)
    if not round_is_over(operation, meeting):
        return WAITING
    if meeting.phase == OPENING:
        note_gpus(meeting)
    must_redo[0] = read_outcomes(operation, meeting)
    release_buffers(meeting)
    free(meeting)
    return FINISHED
