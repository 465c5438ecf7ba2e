from libc.stdint cimport int64_t

from gpucomm._base.threads cimport atomic_add, atomic_load
from gpucomm._mpi.table cimport Handle
from gpucomm._progress.communicator cimport Channel


cdef enum:
    TRACKS = 2  # the segments of one collective that are under way at once


# Ranks by node. Nodes are in the order of their first ranks.
cdef struct Nodes:
    int count
    int *node_of  # by rank
    int *members  # every rank, node after node
    int *starts  # each node's place in `members`, and then the end


# What a channel keeps for its collectives. Constant but for the counters, which are atomic.
cdef struct Team:
    Nodes nodes
    Nodes one_node  # as if all ranks shared one
    bint nodes_keep_order  # `nodes.members` is in rank order

    # Every rank makes the same calls in the same order, so these count alike everywhere.
    int64_t calls
    int64_t persistent_requests
    # MPI matches its own collectives in the order of posting. So whatever has yet to post one on
    # the private communicator holds a ticket, and holds back all that were called after it.
    int64_t tickets_issued
    int64_t tickets_served
    # On Open MPI: open Idups, and calls on the program's communicator that one holds back.
    int64_t idups


# The first of TRACKS even tags that no other collective under way has.
cdef int tag_of_call(int64_t number) noexcept nogil
cdef int tag_of_persistent_request(int64_t number) noexcept nogil
# Blocks until no ticket is out, after which the calling thread may post.
cdef void await_tickets(Team *team) noexcept nogil


cdef inline Team *team_of(const Channel *channel) noexcept nogil:
    return <Team *>channel.team


cdef inline Handle collective_comm(const Channel *channel) noexcept nogil:
    return channel.private_comm if channel.has_devices else channel.comm


cdef inline int64_t take_ticket(Team *team) noexcept nogil:
    return atomic_add(&team.tickets_issued, 1) - 1


cdef inline bint is_served(Team *team, int64_t ticket) noexcept nogil:
    return atomic_load(&team.tickets_served) == ticket


cdef inline bint has_tickets_out(Team *team) noexcept nogil:
    return not is_served(team, atomic_load(&team.tickets_issued))


cdef inline void give_up_ticket(Team *team) noexcept nogil:
    atomic_add(&team.tickets_served, 1)


cdef inline int size_of_node(const Nodes *nodes, int node) noexcept nogil:
    return nodes.starts[node + 1] - nodes.starts[node]


cdef inline int member_of(const Nodes *nodes, int node, int index) noexcept nogil:
    return nodes.members[nodes.starts[node] + index]
