"""Whether this rank can take part in a direct collective, as far as it can tell alone."""

from libc.stdint cimport int64_t
from libc.stdio cimport snprintf

from gpucomm._base.counters cimport (
    NO_KERNEL, NO_ROUTE, NO_SCRATCH, NOT_EXPORTABLE, RECEIVES_ON_HOST, count_fallback,
)
from gpucomm._base.threads cimport atomic_load
from gpucomm._collectives.direct.portions cimport stand_in_on_device, stand_in_on_host
from gpucomm._collectives.direct.reach cimport candidate, count_candidates, place_of_kernels
from gpucomm._collectives.plan cimport ABLE, ON_HOST, SEND_DEVICE, UNABLE, UNWILLING, is_reduction
from gpucomm._driver.context cimport Context
from gpucomm._driver.pointer cimport is_on_device
from gpucomm._kernels.module cimport why_no_kernels
from gpucomm._message.blocks cimport Side, stored_blocks
from gpucomm._progress.api cimport TEXT_SIZE, Communicator, shares_gpu
from gpucomm._routes.api cimport maps_vmm, routes_into_host_buffers

from gpucomm._base import route_table, settings

cdef int64_t ipc_route = 1 << route_table.NAMES.index("ipc")
cdef int64_t shared_gpu_limit = settings.SHARED_GPU_LIMIT


cdef void decline(Plan *plan, Reason reason, const char *text, int result=0) noexcept nogil:
    cdef char shown[2 * TEXT_SIZE]
    snprintf(shown, sizeof(shown), "direct collective: %.300s", text)
    count_fallback(reason, shown, NO_ROUTE, result)
    plan.readiness = UNABLE


cdef bint has_bytes(const Side *side, bint on_device) noexcept nogil:
    cdef int index
    for index in range(stored_blocks(side)):
        if side.blocks[index].size and is_on_device(&side.blocks[index].memory) == on_device:
            return True
    return False


cdef bint has_no_bytes(const Plan *plan) noexcept nogil:
    return not (
        has_bytes(plan.send, False) or has_bytes(plan.receive, False)
        or has_bytes(plan.send, True) or has_bytes(plan.receive, True)
    )


cdef void choose_readiness(Plan *plan) noexcept nogil:
    cdef Communicator *comm = plan.comm
    cdef Context *context = plan.workspaces[<int>place_of_kernels(plan)].context
    cdef Context *of_input = plan.workspaces[<int>SEND_DEVICE].context
    cdef bint has_peers = False, is_sharing = False
    cdef int64_t common_routes = -1
    cdef const char *no_kernels
    cdef int index, rank
    if context == NULL:
        return
    for index in range(count_candidates(plan)):
        rank = candidate(plan, index)
        has_peers |= rank >= 0
        if rank >= 0 and rank != comm.rank:
            common_routes &= atomic_load(&comm.peers[rank].routes)
            is_sharing |= shares_gpu(comm, rank, context.device) and (
                atomic_load(&comm.peers[rank].routes) & routes_into_host_buffers != 0
            )

    if not has_peers or is_reduction(plan.kind) and not plan.reduction.is_ours:
        plan.readiness = UNWILLING
    elif has_bytes(plan.send, False) or has_bytes(plan.receive, False):
        decline(plan, RECEIVES_ON_HOST, "one of this rank's buffers is host memory")
    elif of_input != NULL and of_input != context:
        decline(plan, NOT_EXPORTABLE, "this rank's two buffers are in different contexts")
    elif is_sharing and not plan.is_on_stream and stand_in_on_host(plan, shared_gpu_limit):
        plan.readiness = ON_HOST
    elif not common_routes & ipc_route:
        plan.readiness = UNWILLING
    elif atomic_load(&comm.collectives.is_never_direct):
        decline(plan, <Reason>comm.collectives.why_never_direct, comm.collectives.never_direct_text)
    elif (no_kernels := why_no_kernels(context)) != NULL:
        decline(plan, NO_KERNEL, no_kernels)
    elif not stand_in_on_device(plan, common_routes & maps_vmm != 0):
        decline(plan, NO_SCRATCH, "its stand-ins would pass four times GPUCOMM_SEGMENT_SIZE")
    else:
        plan.readiness = ABLE
