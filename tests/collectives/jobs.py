"""Settings and communicators. Starting a job costs most, so one job serves many sizes."""

from tests.support.messages import unintercepted

KIB = 1024
# With these, a few KiB take the algorithms for large data, and some tens go in segments.
SMALL_LIMITS = {
    "GPUCOMM_COLLECTIVE_LIMIT": "256",
    "GPUCOMM_SEGMENT_SIZE": "16KiB",
    "GPUCOMM_INLINE_LIMIT": "4KiB",
    "GPUCOMM_BOUNCE_SIZE": "4M",
    "GPUCOMM_EMULATOR_DELAY_US": "30",
}
A_GPU_EACH = {"GPUCOMM_EMULATOR_DEVICES": "8"}
NO_KERNELS = {"CUDA_DISABLE_PTX_JIT": "1"}


def every_size(comm):
    """Of five ranks: all, three beside two, and four beside one."""
    return [comm, comm.Split(comm.rank < 3), comm.Split(comm.rank < 4)]


def node_of(comm):
    """The ranks on this one's node."""
    from mpi4py import MPI

    node = unintercepted(comm).Split_type(MPI.COMM_TYPE_SHARED)
    ranks = node.allgather(comm.rank)
    node.Free()
    return ranks


def has_two_nodes(comm):
    from mpi4py import MPI

    is_divided = len(node_of(comm)) < comm.size
    assert is_divided == (MPI.get_vendor()[0] == "MPICH")
    return is_divided


def node_by_node(comm):
    """The same ranks, in an order in which each node's are consecutive."""
    return comm.Split(0, node_of(comm)[0])


def topologies(comm):
    rank, size = comm.rank, comm.size
    # Both graphs have repeated edges and loops. In the second, rank 1 hears from nobody.
    links = [(0, other) for other in range(1, size)] + [(size - 1, size // 2)] * 2
    both_ways = links + [(b, a) for a, b in links]
    neighbors = [[b for a, b in both_ways if a == each] for each in range(size)]
    index = [sum(map(len, neighbors[: each + 1])) for each in range(size)]
    arcs = [(a, b % size) for a in range(size) for b in (a + 1, 0, 2 * a) if b % size != 1]
    grid = [2, size // 2] if size % 2 == 0 else [size, 1]
    return [
        comm.Create_cart(grid, [True, True]),
        comm.Create_cart([*grid, 1], [False, True, False]),
        comm.Create_graph(index, [b for each in neighbors for b in each]),
        comm.Create_dist_graph_adjacent(
            [a for a, b in arcs if b == rank], [b for a, b in arcs if a == rank]
        ),
    ]
