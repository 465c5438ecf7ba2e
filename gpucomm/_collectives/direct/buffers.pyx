"""Shows a rank's buffers to the others on its node, and maps theirs."""

from libc.stdint cimport uintptr_t
from libc.stdio cimport snprintf

from gpucomm._base.counters cimport MAPPINGS_OVER_LIMIT, PEER_CHECK_FAILED, Reason
from gpucomm._base.threads cimport atomic_load, atomic_store
from gpucomm._collectives.direct.meeting cimport (
    OUT_OF_REACH, REACHED, TO_CHECK, TO_MAP_INPUT, TO_MAP_OUTPUT, MappingStage, Opening,
)
from gpucomm._collectives.direct.portions cimport export_side, is_vmm
from gpucomm._collectives.direct.queueing cimport release_after_work
from gpucomm._collectives.direct.reach cimport (
    exposes_input, is_among_neighbours, is_relayed_allgather, place_of_kernels, reads_from,
    written_blocks,
)
from gpucomm._collectives.direct.readiness cimport decline
from gpucomm._collectives.plan cimport Mapped, block_sent, is_reduction
from gpucomm._collectives.schedule.segment cimport Piece, block_of, whole_of
from gpucomm._driver.table cimport Fault, gc_address, result_name
from gpucomm._driver.worker cimport is_idle
from gpucomm._kernels.reduce cimport GC_MAX_LISTED
from gpucomm._memory.api cimport (
    IpcHandle, MappingRequest, add_importer, has_room_for, is_span, release_context_buffer,
    request_mapping,
)
from gpucomm._message.blocks cimport Side
from gpucomm._mpi.collectives cimport (
    ALLGATHER, ALLGATHERV, BCAST, GATHER, GATHERV, NEIGHBOR_ALLGATHER, NEIGHBOR_ALLGATHERV, SCATTER,
    SCATTERV, kind_name,
)
from gpucomm._progress.api cimport TEXT_SIZE, TRANSFER_FAILURE, CollectiveState, fail
from gpucomm._routes.api cimport (
    CHECKING, CORRUPT, SOUND, UNCHECKED, Verdict, check_kernels, export_pattern, is_lasting,
    reason_of,
)


cdef inline Range *ranges_of(const Opening *opening) noexcept nogil:
    return <Range *>(opening + 1)


cdef void decline_after(
    Plan *plan, const Fault *fault, bint is_of_vmm, bint is_for_good,
) noexcept nogil:
    cdef char text[TEXT_SIZE]
    snprintf(text, TEXT_SIZE, "%s failed with %s", fault.call, result_name(fault.code))
    cdef Reason reason = reason_of(fault, is_of_vmm)
    decline(plan, reason, text, fault.code)
    if is_for_good:
        decline_from_now_on(plan, reason, text)


cdef void decline_from_now_on(Plan *plan, Reason reason, const char *text) noexcept nogil:
    cdef CollectiveState *collectives = &plan.comm.collectives
    if not atomic_load(&collectives.is_never_direct):
        collectives.why_never_direct = reason
        snprintf(collectives.never_direct_text, TEXT_SIZE, "%s", text)
        atomic_store(&collectives.is_never_direct, 1)


cdef bint export_buffers(Meeting *meeting) noexcept nogil:
    cdef Plan *plan = meeting.plan
    cdef Opening *own = &meeting.own
    cdef Fault fault
    if meeting.context == NULL:
        return True
    cdef int result = export_pattern(meeting.context, &meeting.pattern, &fault)
    cdef const Side *side = NULL
    own.pattern = meeting.pattern.ipc_handle
    if result > 0 and exposes_input(plan):
        result = export_side(side := plan.send, &own.input, &fault)
    if result > 0 and written_blocks(plan, plan.comm.rank):
        result = export_side(side := plan.receive, &own.output, &fault)
    if result < 0:
        decline_after(plan, &fault, side != NULL and is_vmm(side), False)
    return result != 0


cdef inline Range range_in(const IpcHandle *allocation, Piece piece) noexcept nogil:
    return Range(<uintptr_t>piece.address - allocation.base, piece.size)


cdef Piece input_for(const Plan *plan, int block) noexcept nogil:
    """`block` counts only where the send buffer has one for each peer."""
    if is_reduction(plan.kind):
        return whole_of(plan, plan.send)
    if plan.kind in (BCAST, GATHER, GATHERV, ALLGATHER, ALLGATHERV):
        block = plan.comm.rank if plan.is_in_place else 0
    elif plan.kind in (NEIGHBOR_ALLGATHER, NEIGHBOR_ALLGATHERV):
        block = 0
    return block_of(plan, plan.send, block)


cdef int list_ranges(const Meeting *meeting, Member *member) noexcept nogil:
    cdef const Plan *plan = meeting.plan
    cdef Opening *told = member.told
    cdef Range *ranges = ranges_of(told)
    cdef int writes = written_blocks(plan, plan.comm.rank), turn, block
    if is_among_neighbours(plan):
        for turn in range(plan.neighbours.destination_count):
            block = block_sent(&plan.neighbours, turn)
            if plan.neighbours.destinations[block] == member.rank:
                ranges[told.reads] = range_in(&told.input, input_for(plan, block))
                told.reads += 1
    elif reads_from(plan, member.rank, plan.comm.rank):
        ranges[0], told.reads = range_in(&told.input, input_for(plan, member.rank)), 1
    for block in range(writes):
        ranges[told.reads + block] = range_in(&told.output, block_of(plan, plan.receive, block))
    return told.reads + writes


cdef int next_block_from(const Plan *plan, int rank, int block) noexcept nogil:
    if is_among_neighbours(plan):
        for block in range(block + 1, plan.neighbours.source_count):
            if plan.neighbours.sources[block] == rank:
                return block
        return -1
    if block >= 0 or not reads_from(plan, plan.comm.rank, rank):
        return -1
    return 0 if plan.kind in (BCAST, SCATTER, SCATTERV) or is_reduction(plan.kind) else rank


cdef inline uint64_t hash_of_block(int sender, int receiver, int64_t size) noexcept nogil:
    cdef uint64_t mixed = (<uint64_t>size * GC_MAX_LISTED + sender) * GC_MAX_LISTED + receiver
    mixed *= 0x9E3779B97F4A7C15ULL
    return (mixed ^ mixed >> 29) * 0xBF58476D1CE4E5B9ULL


cdef uint64_t balance_of(const Plan *plan) noexcept nogil:
    cdef uint64_t balance = 0
    cdef int rank = plan.comm.rank, peer, block
    for peer in range(plan.comm.size):
        if reads_from(plan, peer, rank):
            balance += hash_of_block(rank, peer, input_for(plan, peer).size)
        if (block := next_block_from(plan, peer, -1)) >= 0:
            balance -= hash_of_block(peer, rank, block_of(plan, plan.receive, block).size)
    return balance


cdef void fail_for_counts(
    Operation *operation, const Plan *plan, int rank, int64_t theirs, int64_t ours,
) noexcept nogil:
    fail(
        operation, TRANSFER_FAILURE,
        "the ranks' counts must match in %s, but rank %d passed %lld bytes where rank %d passed "
        "%lld", kind_name(plan.kind), rank, <long long>theirs, plan.comm.rank, <long long>ours,
    )


cdef void check_ranges(Operation *operation, const Meeting *meeting, Member *member) noexcept nogil:
    """A neighbour may send less than there is room for. A range that was not sent is empty."""
    cdef const Plan *plan = meeting.plan
    cdef const Range *ranges = ranges_of(member.heard)
    cdef int read = 0, block = -1
    cdef int64_t room, size
    while (block := next_block_from(plan, member.rank, block)) >= 0:
        room = (
            whole_of(plan, plan.send) if is_reduction(plan.kind)
            else block_of(plan, plan.receive, block)
        ).size
        size = ranges[read].size if read < member.heard.reads else 0
        if size > room or size < room and not is_among_neighbours(plan):
            fail_for_counts(operation, plan, member.rank, size, room)
        read += 1
    for block in range(plan.comm.size if is_relayed_allgather(plan) else 0):
        size, room = ranges[block].size, block_of(plan, plan.receive, block).size
        if size != room:
            fail_for_counts(operation, plan, member.rank, size, room)


cdef bint is_any_filled(const Range *ranges, int count) noexcept nogil:
    cdef int index
    for index in range(count):
        if ranges[index].size:
            return True
    return False


cdef int map_allocation(
    Meeting *meeting, Member *member, MappingRequest *request, const IpcHandle *ipc_handle,
) noexcept nogil:
    cdef Fault fault
    if is_idle(&request.job) and not has_room_for(ipc_handle, meeting.context):
        decline(
            meeting.plan, MAPPINGS_OVER_LIMIT, "idle mappings are far over GPUCOMM_IPC_CACHE_LIMIT"
        )
        return -1
    cdef int result = request_mapping(request, ipc_handle, meeting.context, &fault)
    cdef bint is_of_vmm = is_span(ipc_handle.buffer_id)
    if result < 0:
        decline_after(meeting.plan, &fault, is_of_vmm, is_lasting(&fault) and not is_of_vmm)
        member.told_outcome.cannot_map_vmm = is_lasting(&fault) and is_of_vmm
    return result


cdef int check_path(Meeting *meeting, Member *member) noexcept nogil:
    cdef char text[TEXT_SIZE]
    cdef Fault fault
    cdef Verdict verdict = check_kernels(
        meeting.context, &member.check, member.heard.gpu, &member.heard.pattern, &fault
    )
    if verdict == UNCHECKED:
        decline_after(meeting.plan, &fault, False, is_lasting(&fault))
    elif verdict == CORRUPT:
        snprintf(
            text, TEXT_SIZE,
            "a test pattern that a kernel on rank %d's GPU read or wrote on rank %d's was damaged",
            meeting.plan.comm.rank, member.rank,
        )
        decline(meeting.plan, PEER_CHECK_FAILED, text)
        decline_from_now_on(meeting.plan, PEER_CHECK_FAILED, text)
    return 1 if verdict == SOUND else 0 if verdict == CHECKING else -1


cdef bint map_buffers(Meeting *meeting, Member *member) noexcept nogil:
    cdef const Plan *plan = meeting.plan
    cdef const Opening *heard = member.heard
    cdef bint reads = is_any_filled(ranges_of(heard), heard.reads)
    cdef bint writes = is_any_filled(
        ranges_of(heard) + heard.reads, written_blocks(plan, member.rank)
    ) and not (plan.kind == BCAST and plan.comm.rank == plan.root)
    cdef int result = 1
    if member.rank == plan.comm.rank or not (reads or writes):
        member.stage = REACHED
    while member.stage < REACHED and result > 0:
        if member.stage == TO_CHECK:
            result = check_path(meeting, member)
        elif member.stage == TO_MAP_INPUT and reads:
            result = map_allocation(meeting, member, &member.input, &heard.input)
        elif member.stage == TO_MAP_OUTPUT and writes:
            result = map_allocation(meeting, member, &member.output, &heard.output)
        member.stage = OUT_OF_REACH if result < 0 else <MappingStage>(member.stage + result)
    return member.stage >= REACHED


cdef inline gc_address base_of(
    const MappingRequest *request, const IpcHandle *ipc_handle,
) noexcept nogil:
    """What is not mapped is this rank's own, or is never reached."""
    return ipc_handle.base if request.mapping == NULL else request.mapping.base


cdef Range mapped_range(const Member *member, int read) noexcept nogil:
    cdef Range source = ranges_of(member.heard)[read] if read < member.heard.reads else Range(0, 0)
    source.start += base_of(&member.input, &member.heard.input)
    return source


cdef void locate_outputs(Meeting *meeting, int own_index) noexcept nogil:
    cdef Mapped *mapped = &meeting.mapped
    cdef const Member *member
    cdef int distance, block, blocks, place = 0
    for distance in range(meeting.count):
        if distance != own_index:
            mapped.output_count += written_blocks(meeting.plan, meeting.members[distance].rank) > 0
    for distance in range(1, meeting.count):
        member = &meeting.members[(own_index + distance) % meeting.count]
        blocks = written_blocks(meeting.plan, member.rank)
        for block in range(blocks):
            mapped.outputs[block * mapped.output_count + place] = (
                base_of(&member.output, &member.heard.output)
                + ranges_of(member.heard)[member.heard.reads + block].start
            )
        place += blocks > 0


cdef void locate_buffers(Meeting *meeting, bint is_void) noexcept nogil:
    cdef Plan *plan = meeting.plan
    cdef const Member *member
    cdef int index, block
    meeting.mapped.place = place_of_kernels(plan)
    for index in range(0 if is_void else meeting.count):
        member = &meeting.members[index]
        if is_reduction(plan.kind):
            meeting.mapped.inputs[index] = mapped_range(member, 0).start
        elif (block := next_block_from(plan, member.rank, -1)) >= 0:
            meeting.mapped.incoming[block] = mapped_range(member, 0)
        if member.rank == plan.comm.rank:
            locate_outputs(meeting, index)


cdef void note_importer(
    const Meeting *meeting, const Member *member, const IpcHandle *ipc_handle,
) noexcept nogil:
    if ipc_handle.buffer_id:
        add_importer(meeting.plan.comm.peers[member.rank].process, ipc_handle, meeting.context)


cdef void release_buffers(Meeting *meeting) noexcept nogil:
    cdef Member *member
    cdef int index
    for index in range(meeting.count):
        member = &meeting.members[index]
        release_after_work(meeting.plan, &member.input)
        release_after_work(meeting.plan, &member.output)
        if member.may_have_mapped and member.rank != meeting.plan.comm.rank:
            note_importer(meeting, member, &meeting.own.input)
            note_importer(meeting, member, &meeting.own.output)
            if member.heard.gpu != meeting.own.gpu:
                note_importer(meeting, member, &meeting.own.pattern)
    if meeting.pattern.buffer != NULL:
        release_context_buffer(meeting.pattern.buffer)
