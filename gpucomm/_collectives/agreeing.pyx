"""The rounds in which ranks settle which way a collective goes.

Ranks cannot see each other's buffers, so the size decides, and MPI says that theirs must match.
Some MPIs let a broadcast fill part of a larger buffer all the same, so there the root's size
decides.
"""

from libc.limits cimport INT_MAX
from libc.stdint cimport uintptr_t
from libc.stdlib cimport malloc

from gpucomm._collectives.ordering cimport collective_comm
from gpucomm._collectives.plan cimport (
    AGREED_NUMBERS, ANY_NEEDS_SCHEDULE, ANY_NEEDS_SLICES, LARGEST_SIZE, MINUS_SMALLEST_SIZE,
    NEEDS_SCHEDULE, NEEDS_SLICES,
)
from gpucomm._mpi.collectives cimport (
    REDUCE_SCATTER, Operand, broadcast_number, find_maxima, kind_name,
)
from gpucomm._mpi.table cimport mpi
from gpucomm._p2p.sizes cimport record_agreeing
from gpucomm._progress.operation cimport TRANSFER_FAILURE, fail

from gpucomm._base import settings

cdef int64_t small_limit = settings.COLLECTIVE_LIMIT


cdef bint is_small_size(const Plan *plan, int64_t size) noexcept nogil:
    cdef int64_t shares = plan.channel.size if plan.kind == REDUCE_SCATTER else 1
    return 0 <= size <= min(small_limit * shares, <int64_t>INT_MAX)


cdef int hear_root(Plan *plan, Handle *request) noexcept nogil:
    plan.root_size = plan.size
    return broadcast_number(&plan.root_size, plan.root, collective_comm(plan.channel), request)


cdef int follow_root(Plan *plan) noexcept nogil:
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
    return mpi.err_no_memory if room == NULL else 0


cdef int begin_agreeing(Plan *plan, Handle *request) noexcept nogil:
    plan.agreed[<int>ANY_NEEDS_SCHEDULE] = plan.flags & NEEDS_SCHEDULE
    plan.agreed[<int>ANY_NEEDS_SLICES] = plan.flags & NEEDS_SLICES
    plan.agreed[<int>LARGEST_SIZE], plan.agreed[<int>MINUS_SMALLEST_SIZE] = plan.size, -plan.size
    if plan.size >= 0 and not plan.follows_root:
        record_agreeing(plan.channel, plan.number, plan.size)
    return find_maxima(plan.agreed, AGREED_NUMBERS, collective_comm(plan.channel), request)


cdef void end_agreeing(Plan *plan) noexcept nogil:
    record_agreeing(plan.channel, 0, 0)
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
