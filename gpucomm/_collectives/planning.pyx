"""Turns the arguments of a call into a plan: what each buffer is for, and which way to go."""

cimport cython
from libc.limits cimport INT_MAX
from libc.stdint cimport int64_t, uintptr_t
from libc.stdlib cimport calloc, free

from gpucomm._arrays.protocols cimport FOR_WRITING, WITH_STREAM, WITHOUT_DRIVER
from gpucomm._collectives.agreeing cimport is_small_size
from gpucomm._collectives.algorithms.overlap cimport may_overwrite_input
from gpucomm._collectives.arithmetic cimport choose_arithmetic, read_reduction
from gpucomm._collectives.ordering cimport Team, tag_of_persistent_request, team_of
from gpucomm._collectives.plan cimport (
    HOST, NEEDS_SCHEDULE, NEEDS_SLICES, Neighbours, involves_gpu, is_reduction, is_staged,
)
from gpucomm._message.blocks cimport (
    FORM_EQUAL, FORM_V, FORM_W, Form, Side, parse_blocks, read_integers,
)
from gpucomm._message.message cimport LAYOUT_BYTES
from gpucomm._message.scattered cimport refuse_mixed_orders
from gpucomm._mpi.collectives cimport (
    ALLGATHERV, ALLREDUCE, ALLTOALL, ALLTOALLV, ALLTOALLW, BCAST, EXSCAN, KIND_COUNT,
    NEIGHBOR_ALLGATHER, REDUCE, REDUCE_SCATTER, REDUCE_SCATTER_BLOCK, SCAN, SCATTER, SCATTERV,
    Operand, in_place_address,
)
from gpucomm._mpi.table cimport Handle, mpi

from mpi4py import MPI

from gpucomm._base.errors import BufferValueError, DriverError
from gpucomm._mpi import workarounds
from gpucomm._mpi.collectives import KINDS


cdef enum Holder:
    EVERY_RANK
    THE_ROOT
    THE_OTHERS


cdef enum Blocks:
    ONE
    PER_RANK
    PER_NEIGHBOUR


cdef struct Role:
    Holder holder
    Form form
    Blocks blocks


# Each collective's send buffer and receive buffer.
cdef dict ROLES = {
    "Bcast": ("root one", "others one"),
    "Gather": ("one", "root ranks"),
    "Gatherv": ("one", "root ranks v"),
    "Scatter": ("root ranks", "one"),
    "Scatterv": ("root ranks v", "one"),
    "Allgather": ("one", "ranks"),
    "Allgatherv": ("one", "ranks v"),
    "Alltoall": ("ranks", "ranks"),
    "Alltoallv": ("ranks v", "ranks v"),
    "Alltoallw": ("ranks w", "ranks w"),
    "Reduce": ("one", "root one"),
    "Allreduce": ("one", "one"),
    "Reduce_scatter": ("one", "one"),
    "Reduce_scatter_block": ("ranks", "one"),
    "Scan": ("one", "one"),
    "Exscan": ("one", "one"),
    "Neighbor_allgather": ("one", "neighbours"),
    "Neighbor_allgatherv": ("one", "neighbours v"),
    "Neighbor_alltoall": ("neighbours", "neighbours"),
    "Neighbor_alltoallv": ("neighbours v", "neighbours v"),
    "Neighbor_alltoallw": ("neighbours w", "neighbours w"),
}
cdef Role send_roles[<int>KIND_COUNT]
cdef Role receive_roles[<int>KIND_COUNT]

cdef object IN_PLACE = MPI.IN_PLACE
cdef Handle FLOAT = MPI.FLOAT.handle


cdef Role read_role(str text):
    words = text.split()
    return Role(
        THE_ROOT if "root" in words else THE_OTHERS if "others" in words else EVERY_RANK,
        FORM_V if "v" in words else FORM_W if "w" in words else FORM_EQUAL,
        PER_RANK if "ranks" in words else PER_NEIGHBOUR if "neighbours" in words else ONE,
    )


for _name, (_send, _receive) in ROLES.items():
    send_roles[<int>KINDS[_name]] = read_role(_send)
    receive_roles[<int>KINDS[_name]] = read_role(_receive)


@cython.final
cdef class Edges:
    def __cinit__(self, sources: list[int], destinations: list[int], bint is_grid):
        self.ranks = <int *>calloc(len(sources) + len(destinations) + 1, sizeof(int))
        if self.ranks == NULL:
            raise MemoryError
        for index, rank in enumerate([*sources, *destinations]):
            self.ranks[<int>index] = rank
        self.source_count, self.destination_count = len(sources), len(destinations)
        self.is_grid = is_grid

    def __dealloc__(self):
        free(self.ranks)


@cython.final
@cython.no_gc
@cython.freelist(8)
cdef class Call:
    def __dealloc__(self):
        free(self.counts)


cdef inline bint holds(const Plan *plan, const Role *role) noexcept:
    cdef bint is_root = plan.channel.rank == plan.root
    return role.holder == EVERY_RANK or (role.holder == THE_ROOT) == is_root


cdef bint means_in_place(spec) except -1:
    if isinstance(spec, (list, tuple)):
        return len(spec) > 0 and spec[0] is IN_PLACE
    return spec is None or spec is IN_PLACE


cdef Argument parse(Call call, spec, const Role *role, int purpose):
    cdef Neighbours *neighbours = &call.plan.neighbours
    cdef int blocks = 1 if role.blocks == ONE else call.plan.channel.size
    cdef const int *peers = NULL
    if role.blocks == PER_NEIGHBOUR and purpose & FOR_WRITING:
        blocks, peers = neighbours.source_count, neighbours.sources
    elif role.blocks == PER_NEIGHBOUR:
        blocks, peers = neighbours.destination_count, neighbours.destinations
    try:
        return parse_blocks(
            spec, role.form, blocks, peers, purpose | WITH_STREAM * call.endpoint.is_ordered
        )
    except DriverError as error:
        # The other ranks are waiting. This one takes part as failed, which needs only the sizes.
        call.error = error.with_traceback(None)
    return parse_blocks(spec, role.form, blocks, peers, purpose | WITHOUT_DRIVER)


cdef int read_buffers(Call call, sendbuf, recvbuf) except -1:
    cdef Plan *plan = &call.plan
    cdef Role sending = send_roles[<int>plan.kind], receiving = receive_roles[<int>plan.kind]
    cdef bint sends = holds(plan, &sending), receives = holds(plan, &receiving)
    plan.arguments.send.datatype = plan.arguments.receive.datatype = mpi.byte
    if sends and receives and plan.kind < NEIGHBOR_ALLGATHER:
        if plan.kind in (SCATTER, SCATTERV):
            if means_in_place(recvbuf):
                receives, plan.arguments.receive.address = False, in_place_address
        elif means_in_place(sendbuf):
            sends, plan.is_in_place, plan.arguments.send.address = False, True, in_place_address
            if plan.kind == REDUCE_SCATTER_BLOCK:
                receiving.blocks = PER_RANK
    if receives:
        call.received = parse(call, recvbuf, &receiving, FOR_WRITING)
        plan.receive = &call.received.side
        plan.arguments.receive = plan.receive.operand
    if sends:
        call.sent = parse(call, sendbuf, &sending, 0)
        plan.send = &call.sent.side
        plan.arguments.send = plan.send.operand
    if plan.is_in_place:
        plan.send = plan.receive
    if not receives and plan.kind == BCAST:
        plan.arguments.receive = plan.send.operand
    return 0


cdef int check_count(str what, int64_t count, str other, int64_t expected) except -1:
    if count != expected:
        raise BufferValueError(f"the {what} is {count}, but {other} is {expected}")
    return 0


cdef int read_shares(Call call, counts) except -1:
    """Reduce_scatter's counts."""
    cdef Plan *plan = &call.plan
    cdef int size = plan.channel.size, rank
    call.counts = calloc(size + 1, sizeof(int64_t) + sizeof(int))
    if call.counts == NULL:
        raise MemoryError
    cdef int64_t *starts = <int64_t *>call.counts
    cdef int *narrow = <int *>(starts + size + 1)
    read_integers(counts, size, starts + 1)
    for rank in range(size):
        if not 0 <= starts[rank + 1] <= (1LL << 62) - starts[rank]:
            raise MPI.Exception(MPI.ERR_COUNT)
        narrow[rank] = starts[rank + 1]
        starts[rank + 1] += starts[rank]
    rank = plan.channel.rank
    check_count("count to reduce", plan.send.operand.count, "the counts' sum", starts[size])
    if not plan.is_in_place:
        check_count(
            "receive count", plan.receive.operand.count, f"counts[{rank}]",
            starts[rank + 1] - starts[rank],
        )
    plan.reduction.starts, plan.arguments.receive.count = starts, <uintptr_t>narrow
    return 0


cdef int read_operation(Call call, op, counts) except -1:
    cdef Plan *plan = &call.plan
    call.op = op
    read_reduction(&plan.reduction, op, call.sent, call.received)
    plan.arguments.receive.count = plan.send.operand.count
    plan.arguments.receive.datatype = plan.reduction.datatype
    if plan.kind == REDUCE_SCATTER:
        read_shares(call, counts)
    elif plan.receive != NULL:
        check_count("send count", plan.send.operand.count, "the other", plan.receive.operand.count)
    return 0


cdef inline int64_t common_size(const Plan *plan) noexcept:
    cdef int kind = plan.kind
    if send_roles[kind].form != FORM_EQUAL or receive_roles[kind].form != FORM_EQUAL:
        return -1
    if kind >= NEIGHBOR_ALLGATHER:
        return -1
    return plan.receive.block_size if plan.send == NULL else plan.send.block_size


cdef inline bint is_small(const Plan *plan) noexcept:
    # A user's operation may depend on seeing the whole buffer, as MPI's own would show it.
    if plan.reduction.is_user_defined:
        return plan.send.operand.count <= <size_t>INT_MAX
    return is_small_size(plan, plan.size)


cdef int check_buffers_agree(Call call) except -1:
    """What mpi4py would refuse, or MPI would be sure to find."""
    cdef Plan *plan = &call.plan
    cdef Argument sent = call.sent, received = call.received
    if sent is None or received is None:
        return 0
    if sent.array is not None and sent.derived_types is None:
        if received.array is not None and received.derived_types is None:
            refuse_mixed_orders(sent.array, received.array)
    if plan.size >= 0 and plan.flags & NEEDS_SCHEDULE and not is_reduction(plan.kind):
        check_count("size of a sent block", plan.size, "a received one's", plan.receive.block_size)
    if plan.kind in (REDUCE, ALLREDUCE, SCAN, EXSCAN) and plan.flags == 0:
        if plan.send.operand.address == plan.receive.operand.address and workarounds.ALIAS_IS_IN_PLACE:
            plan.arguments.send.address = in_place_address
    return 0


cdef int flags_of(Call call, const Side *side) noexcept:
    if not is_staged(&call.plan, side) and not involves_gpu(side, call.endpoint.stream):
        return 0
    return NEEDS_SCHEDULE | (NEEDS_SLICES if side.is_scattered else 0)


cdef void describe_staged(Plan *plan, Argument argument, Operand *operand) noexcept:
    """How MPI's own collective is to see the packed copy of a buffer."""
    if argument is not None and is_staged(plan, &argument.side):
        if argument.side.form == FORM_EQUAL and argument.facts.layout != LAYOUT_BYTES:
            operand.count, operand.datatype = argument.side.block_size, mpi.byte


cdef bint mpi_would_err(const Plan *plan) except -1:
    """For buffers that MPI's own can take."""
    if plan.kind == ALLGATHERV and plan.channel.size == 1:
        return workarounds.LONE_ALLGATHERV_IGNORES_DISPLACEMENT and (
            (<const int *>plan.receive.operand.displacements)[0] != 0
        )
    # On one rank, Open MPI 5.0.11 multiplies the displacements by the types' extents. In place,
    # MPICH 4.0's nonblocking and persistent forms mix up derived types.
    return plan.kind == ALLTOALLW and (plan.channel.size == 1 or plan.is_in_place)


cdef int take_function(Call call) except -1:
    """The helper thread may run it while the program goes on, which MPI's lock must not stop."""
    call.plan.reduction.needs_schedule = True  # even with no function, since ranks must agree
    try:
        call.function = call.op.__reduce__()[1][0]
    except ValueError:
        return 0  # it was made in C
    call.plan.reduction.function = <void *>call.function
    return 0


cdef int choose_way(Call call, long long persistent) except -1:
    cdef Plan *plan = &call.plan
    cdef Team *team = team_of(plan.channel)
    plan.flags = flags_of(call, plan.send) | flags_of(call, plan.receive)
    plan.size = common_size(plan)
    check_buffers_agree(call)
    if plan.is_in_place and plan.kind in (ALLTOALL, ALLTOALLV, ALLTOALLW):
        plan.flags |= NEEDS_SLICES
    plan.nodes, plan.reducing_place = &team.nodes, HOST
    if not plan.channel.has_devices:
        plan.is_small = True
    elif persistent >= 0 or plan.kind >= NEIGHBOR_ALLGATHER or plan.reduction.needs_schedule:
        # Persistent requests may start in any order, and neighbours must not wait for strangers.
        plan.flags = NEEDS_SCHEDULE | NEEDS_SLICES
        if persistent >= 0:
            plan.tag = tag_of_persistent_request(persistent)
    else:
        plan.is_small = is_small(plan)
        plan.must_agree = not plan.is_small
        plan.follows_root = plan.kind in (BCAST, SCATTER)
        if not plan.flags & NEEDS_SCHEDULE and mpi_would_err(plan):
            plan.flags |= NEEDS_SCHEDULE
    plan.needs_snapshot = not plan.is_small and call.error is None and may_overwrite_input(plan)

    if not is_reduction(plan.kind):
        if plan.is_small and plan.flags & NEEDS_SCHEDULE:
            describe_staged(plan, call.received, &plan.arguments.receive)
            describe_staged(
                plan, call.sent,
                &plan.arguments.receive if plan.kind == BCAST else &plan.arguments.send,
            )
    elif not plan.is_small:
        choose_arithmetic(&plan.reduction, call.op)
        if not (plan.reduction.commutes or team.nodes_keep_order):
            plan.nodes = &team.one_node
    elif plan.reduction.is_half:
        plan.arguments.receive.datatype = FLOAT
    return 0


cdef Call plan_call(
    Endpoint endpoint, Kind kind, sendbuf, recvbuf, op, int root, extra, long long persistent,
    bint blocks,
):
    cdef Call call = Call.__new__(Call)
    cdef Plan *plan = &call.plan
    cdef Edges edges
    endpoint.check_open()
    if not 0 <= root < endpoint.channel.size:
        raise MPI.Exception(MPI.ERR_ROOT)
    call.endpoint, plan.channel, plan.kind = endpoint, endpoint.channel, kind
    plan.arguments.root = plan.root = root
    if kind >= NEIGHBOR_ALLGATHER:
        edges = call.edges = extra
        plan.neighbours = Neighbours(
            edges.source_count, edges.destination_count, edges.ranks,
            edges.ranks + edges.source_count, edges.is_grid,
        )
    read_buffers(call, sendbuf, recvbuf)
    if is_reduction(kind):
        read_operation(call, op, extra)
        if plan.reduction.is_user_defined and not blocks and workarounds.MAY_LOCK_AROUND_OPERATIONS:
            take_function(call)
    choose_way(call, persistent)
    return call
