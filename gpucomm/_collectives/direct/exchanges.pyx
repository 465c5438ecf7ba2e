"""The messages between two ranks of a meeting; see meeting.pxd."""

from libc.stdint cimport uint64_t
from libc.stdio cimport snprintf
from libc.stdlib cimport free

from gpucomm._base.counters cimport NOT_EXPORTABLE, count_fallback
from gpucomm._collectives.direct.buffers cimport (
    balance_of, export_buffers, list_ranges, release_buffers,
)
from gpucomm._collectives.direct.meeting cimport DECLINED, DONE, FAILED, OPENING, Opening, Outcome
from gpucomm._collectives.direct.queueing cimport mark_for_peers
from gpucomm._collectives.direct.reach cimport (
    candidate, count_candidates, is_among_neighbours, is_everyone, is_relayed_allgather,
    place_of_kernels,
)
from gpucomm._collectives.direct.readiness cimport has_no_bytes
from gpucomm._collectives.ordering cimport TRACKS
from gpucomm._collectives.plan cimport (
    ABLE, UNABLE, UNWILLING, Neighbours, Range, Ways, allocate_or_abort,
)
from gpucomm._collectives.schedule.runner cimport count_direct_call
from gpucomm._driver.context cimport Context
from gpucomm._driver.table cimport gc_address
from gpucomm._memory.api cimport POOL_MEDIUM, POOL_SMALL, IpcHandle, stock_pool
from gpucomm._mpi.collectives cimport REDUCE_SCATTER, kind_name
from gpucomm._mpi.table cimport STANDARD, Handle, Status, mpi, post_receive, post_send
from gpucomm._progress.api cimport (
    TEXT_SIZE, TRANSFER_FAILURE, IpcEventHandle, check_mpi, check_sources, drop_routes, fail,
    has_failed, is_complete, note_peers_gpu, own_sources, release_interprocess_event,
    request_is_over, shares_gpu,
)
from gpucomm._routes.api cimport maps_vmm

from gpucomm._base import settings

cdef bint stands_in_on_host = settings.SHARED_GPU_LIMIT > 0
cdef size_t SHORT_OPENING = sizeof(Opening) - 3 * sizeof(IpcHandle) - sizeof(IpcEventHandle)


cdef bint is_first_mention(const Plan *plan, int index) noexcept nogil:
    cdef int rank = candidate(plan, index), earlier
    for earlier in range(index if rank >= 0 and is_among_neighbours(plan) else 0):
        if candidate(plan, earlier) == rank:
            return False
    return rank >= 0


cdef inline void *carve(char **rest, size_t size) noexcept nogil:
    rest[0] += size
    return rest[0] - size


cdef Meeting *begin_meeting(Plan *plan) noexcept nogil:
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
    cdef char *rest = <char *>allocate_or_abort(
        plan, sizeof(Meeting) + count * (sizeof(Member) + 2 * opening_size + sizeof(Ways))
        + count * outputs * sizeof(gc_address) + blocks * sizeof(Range),
    )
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
    meeting.ways = <Ways *>rest
    return meeting


cdef void exchange(
    Operation *operation, Meeting *meeting, Member *member, const void *told, size_t size,
    void *heard, size_t room,
) noexcept nogil:
    cdef Handle comm = operation.comm.private_comm
    cdef int tag = meeting.plan.tag + 2 * TRACKS
    if member.rank == operation.comm.rank:
        return
    member.is_posted[0] = 0 == check_mpi(operation, post_send(
        STANDARD, told, size, mpi.byte, member.rank, tag, comm, &member.requests[0]
    ))
    member.is_posted[1] = 0 == check_mpi(operation, post_receive(
        heard, room, mpi.byte, member.rank, tag, comm, &member.requests[1]
    ))


cdef bint has_heard(Operation *operation, Member *member) noexcept nogil:
    cdef Status status
    cdef int way
    for way in range(2):
        if member.is_posted[way]:
            if not request_is_over(operation, &member.requests[way], &status):
                return False
            member.is_posted[way] = False
    return True


cdef uint64_t digest_of(const Plan *plan) noexcept nogil:
    cdef uint64_t digest = plan.root
    cdef int rank
    for rank in range(plan.comm.size if plan.kind == REDUCE_SCATTER else 0):
        digest = (digest + plan.reduction.starts[rank]) * 0x9E3779B97F4A7C15ULL
    return digest


cdef inline bint has_other_members(const Meeting *meeting) noexcept nogil:
    return meeting.count > 1 or meeting.members[0].rank != meeting.plan.comm.rank


cdef bint send_openings(Operation *operation, Meeting *meeting) noexcept nogil:
    cdef Plan *plan = meeting.plan
    cdef Opening *own = &meeting.own
    cdef Member *member
    cdef size_t size = SHORT_OPENING
    cdef int index
    if not is_complete(operation, &meeting.before_opening.event):
        return False
    if has_failed(operation):
        plan.readiness = UNWILLING
    elif meeting.context == NULL and has_no_bytes(plan):
        plan.readiness = ABLE
    if plan.readiness == ABLE and not export_buffers(meeting):
        return False
    if plan.readiness == ABLE and has_other_members(meeting):
        if not mark_for_peers(operation, plan, 0, &own.ready_event, &meeting.before_opening):
            return False
    if plan.is_on_stream:
        own.sources = own_sources(plan.comm) if own.ready_event.serial else plan.comm.stream.sources
    own.readiness, own.size, own.digest = plan.readiness, plan.size, digest_of(plan)
    own.balance = balance_of(plan) if plan.size < 0 and is_everyone(plan) else 0
    own.gpu = 0 if meeting.context == NULL else meeting.context.gpu
    for index in range(meeting.count):
        member = &meeting.members[index]
        member.told[0], member.phase = own[0], OPENING
        if own.readiness == ABLE:
            size = sizeof(Opening) + list_ranges(meeting, member) * sizeof(Range)
        exchange(operation, meeting, member, member.told, size, member.heard, meeting.opening_size)
    meeting.phase = OPENING
    return True


cdef void count_unable(const Meeting *meeting, int rank) noexcept nogil:
    cdef char text[TEXT_SIZE]
    snprintf(
        text, TEXT_SIZE,
        "direct collective: rank %d has host buffers, or else its stats() say why it declined",
        rank,
    )
    if meeting.context != NULL and rank != meeting.plan.comm.rank:
        count_fallback(NOT_EXPORTABLE, text)


cdef void read_opening(Operation *operation, Meeting *meeting, const Member *member) noexcept nogil:
    note_peers_gpu(meeting.plan.comm, member.rank, member.heard.gpu, meeting.context)
    meeting.plan.handover.sources |= member.heard.sources
    check_sources(operation, member.rank, member.heard.sources)
    if member.heard.readiness == UNABLE and meeting.own.readiness == ABLE:
        count_unable(meeting, member.rank)


cdef void send_outcome(
    Operation *operation, Meeting *meeting, Member *member, Result result,
) noexcept nogil:
    cdef Outcome *told = &member.told_outcome
    told.result = member.heard_outcome.result = result  # which stays, if that is this rank
    if result == FAILED:
        snprintf(told.text, TEXT_SIZE, "%s", operation.failure.text)
    exchange(
        operation, meeting, member, told, sizeof(Outcome) - (result != FAILED) * TEXT_SIZE,
        &member.heard_outcome, sizeof(Outcome),
    )


cdef bint is_stocked(const Meeting *meeting) noexcept nogil:
    """With the pinned memory that later calls will take on a shared GPU, so that one call is enough
    of a warm-up."""
    cdef Context *context = meeting.context
    cdef int index
    if not stands_in_on_host or context == NULL or meeting.plan.is_on_stream:
        return True
    for index in range(meeting.count):
        if shares_gpu(meeting.plan.comm, meeting.members[index].rank, context.device):
            return stock_pool(POOL_SMALL, context) and stock_pool(POOL_MEDIUM, context)
    return True


cdef bint end_meeting(Operation *operation, Meeting *meeting) noexcept nogil:
    cdef const Member *member
    cdef bint was_direct = False
    cdef int index
    if not is_stocked(meeting):
        return False
    for index in range(meeting.count):
        member = &meeting.members[index]
        if member.heard_outcome.cannot_map_vmm:
            drop_routes(meeting.plan.comm, member.rank, maps_vmm)
        if member.heard_outcome.result == DECLINED:
            count_unable(meeting, member.rank)
        elif member.heard_outcome.result == FAILED:
            fail(
                operation, TRANSFER_FAILURE, "rank %d failed in %s: %.*s", member.rank,
                kind_name(meeting.plan.kind), <int>TEXT_SIZE, member.heard_outcome.text,
            )
        was_direct |= member.is_direct and member.told_outcome.result == DONE
    if was_direct:
        count_direct_call()
    meeting.plan.mapped, meeting.plan.ways, meeting.plan.way_count = NULL, NULL, 0
    release_buffers(meeting)
    release_interprocess_event(&meeting.own.ready_event)
    free(meeting)
    return True
