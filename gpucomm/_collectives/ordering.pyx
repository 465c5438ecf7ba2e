"""Where a communicator's ranks are, and the order and the tags of its collectives."""

from libc.stdlib cimport calloc

from gpucomm._p2p.comm_view cimport Endpoint
from gpucomm._progress.communicator cimport largest_tag
from gpucomm._progress.engine cimport FROM_CALL, spin

from mpi4py import MPI

cdef enum:
    TAGS_EACH = 2 * TRACKS

# The upper half of the tags: calls have its first half, and persistent requests its second.
cdef int first_tag = 0, numbers = 0


cdef int tag_of_call(int64_t number) noexcept nogil:
    return first_tag + TAGS_EACH * <int>(number % numbers)


cdef int tag_of_persistent_request(int64_t number) noexcept nogil:
    return tag_of_call(number) + TAGS_EACH * numbers


cdef void await_tickets(Team *team) noexcept nogil:
    cdef int idle_turns = 0
    while has_tickets_out(team):
        spin(FROM_CALL, &idle_turns)


cdef int *arrange(Nodes *nodes, list labels, int *space) except NULL:
    """Takes 3 * len(labels) + 1 ints from `space`, and returns what is left of it."""
    cdef int size = len(labels), placed = 0, rank
    groups = {}
    for rank in range(size):
        groups.setdefault(labels[rank], []).append(rank)
    nodes[0] = Nodes(0, space, space + size, space + 2 * size)
    for group in groups.values():
        for rank in group:
            nodes.node_of[rank], nodes.members[placed] = nodes.count, rank
            placed += 1
        nodes.count += 1
        nodes.starts[nodes.count] = placed
    return space + 3 * size + 1


def form_team(Endpoint endpoint, labels: list[int]) -> None:
    """For a new channel. Ranks with equal labels share a node."""
    global first_tag, numbers
    cdef int size = len(labels), largest_tag = MPI.COMM_WORLD.Get_attr(MPI.TAG_UB), rank
    first_tag, numbers = 2 * (largest_tag // 4 + 1), largest_tag // 4 // TAGS_EACH - 1
    cdef Team *team = <Team *>calloc(1, sizeof(Team) + 2 * (3 * size + 1) * sizeof(int))
    if team == NULL:
        raise MemoryError
    endpoint.channel.team = team
    arrange(&team.one_node, [0] * size, arrange(&team.nodes, labels, <int *>(team + 1)))
    team.nodes_keep_order = True
    for rank in range(size):
        team.nodes_keep_order &= team.nodes.members[rank] == rank


def node_labels(Endpoint endpoint) -> list[int]:
    cdef Team *team = team_of(endpoint.channel)
    return [team.nodes.node_of[rank] for rank in range(endpoint.channel.size)]


def await_turn(Endpoint endpoint) -> None:
    """Block until the caller may use the private communicator collectively."""
    with nogil:
        await_tickets(team_of(endpoint.channel))
