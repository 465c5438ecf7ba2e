# What each rank's kernels read and write of the others' buffers.
# There is no module behind this file.
from gpucomm._collectives.ordering cimport member_of, size_of_node
from gpucomm._collectives.plan cimport (
    RECEIVE_DEVICE, SEND_DEVICE, Neighbours, Place, Plan, is_reduction,
)
from gpucomm._kernels.reduce cimport GC_MAX_LISTED
from gpucomm._mpi.collectives cimport (
    ALLGATHER, ALLGATHERV, ALLREDUCE, BCAST, GATHER, GATHERV, NEIGHBOR_ALLGATHER, REDUCE, SCATTER,
    SCATTERV,
)
from gpucomm._mpi.table cimport mpi


cdef inline bint is_among_neighbours(const Plan *plan) noexcept nogil:
    return plan.kind >= NEIGHBOR_ALLGATHER


cdef inline bint is_everyone(const Plan *plan) noexcept nogil:
    """Whether every rank of the communicator meets every other."""
    return plan.nodes.count == 1 and not is_among_neighbours(plan)


cdef inline bint is_relayed_allgather(const Plan *plan) noexcept nogil:
    """Across nodes, whoever has a block writes it to the node's other ranks."""
    return plan.kind in (ALLGATHER, ALLGATHERV) and plan.nodes.count > 1


cdef inline Place place_of_kernels(const Plan *plan) noexcept nogil:
    return SEND_DEVICE if plan.workspaces[<int>RECEIVE_DEVICE].context == NULL else RECEIVE_DEVICE


cdef inline int count_candidates(const Plan *plan) noexcept nogil:
    """Of `candidate`."""
    cdef int count = size_of_node(plan.nodes, plan.nodes.node_of[plan.comm.rank])
    if not plan.may_be_direct:
        return 0
    if is_among_neighbours(plan):
        return plan.neighbours.source_count + plan.neighbours.destination_count
    return count if (count > 1 or plan.is_on_stream) and count <= GC_MAX_LISTED else 0


cdef inline int candidate(const Plan *plan, int index) noexcept nogil:
    """A rank with which this one may deal directly, itself included; else -1. Only neighbours come
    up more than once."""
    cdef const Neighbours *neighbours = &plan.neighbours
    cdef int node = plan.nodes.node_of[plan.comm.rank], rank
    if not is_among_neighbours(plan):
        return member_of(plan.nodes, node, index)
    if index < neighbours.source_count:
        rank = neighbours.sources[index]
    else:
        rank = neighbours.destinations[index - neighbours.source_count]
    return rank if rank != mpi.proc_null and plan.nodes.node_of[rank] == node else -1


cdef inline bint reads_from(const Plan *plan, int reader, int owner) noexcept nogil:
    """Not for neighbours. A rank copies its own block without this."""
    if is_reduction(plan.kind):
        return True
    if reader == owner or is_relayed_allgather(plan):
        return False
    if plan.kind in (BCAST, SCATTER, SCATTERV):
        return owner == plan.root
    return reader == plan.root or plan.kind not in (GATHER, GATHERV)


cdef inline bint exposes_input(const Plan *plan) noexcept nogil:
    if plan.kind in (GATHER, GATHERV):
        return plan.comm.rank != plan.root
    return not is_relayed_allgather(plan)


cdef inline int written_blocks(const Plan *plan, int rank) noexcept nogil:
    """How many blocks of that rank's receive buffer other ranks write."""
    if is_relayed_allgather(plan):
        return plan.comm.size
    if plan.kind in (BCAST, REDUCE):
        return (rank == plan.root) == (plan.kind == REDUCE)
    return plan.kind == ALLREDUCE
