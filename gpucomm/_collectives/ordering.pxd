# The order and the tags of a communicator's collectives. There is no module behind this file.
from libc.stdint cimport int64_t

from gpucomm._base.threads cimport atomic_add, atomic_load
from gpucomm._mpi.table cimport Handle, mpi
from gpucomm._progress.api cimport FROM_CALL, CollectiveState, Communicator, Nodes, spin


cdef enum:
    TRACKS = 2  # the segments of one collective that are under way at once
    TAGS = TRACKS + 1  # one for each, and one for the rounds of a direct collective


cdef inline int tag_of_call(int64_t number, bint is_persistent) noexcept nogil:
    """The first of TAGS even tags that no other collective under way has. They are in the upper
    half of the tags: calls have its first half, and persistent requests its second."""
    cdef int quarter = mpi.largest_tag // 4, numbers = quarter // (2 * TAGS) - 1
    return 2 * (quarter + 1) + 2 * TAGS * (<int>(number % numbers) + is_persistent * numbers)


cdef inline Handle collective_comm(const Communicator *comm) noexcept nogil:
    return comm.private_comm if comm.has_devices else comm.mpi_comm


cdef inline int64_t take_sequence_number(CollectiveState *collectives) noexcept nogil:
    return atomic_add(&collectives.next_sequence, 1) - 1


cdef inline bint is_current(CollectiveState *collectives, int64_t sequence_number) noexcept nogil:
    return atomic_load(&collectives.current_sequence) == sequence_number


cdef inline bint has_unposted_collectives(CollectiveState *collectives) noexcept nogil:
    return not is_current(collectives, atomic_load(&collectives.next_sequence))


cdef inline void await_unposted(CollectiveState *collectives) noexcept nogil:
    """Afterwards the calling thread may post."""
    cdef int idle_passes = 0
    while has_unposted_collectives(collectives):
        spin(FROM_CALL, &idle_passes)


cdef inline void advance_sequence(CollectiveState *collectives) noexcept nogil:
    atomic_add(&collectives.current_sequence, 1)


cdef inline int size_of_node(const Nodes *nodes, int node) noexcept nogil:
    return nodes.starts[node + 1] - nodes.starts[node]


cdef inline int member_of(const Nodes *nodes, int node, int index) noexcept nogil:
    return nodes.members[nodes.starts[node] + index]
