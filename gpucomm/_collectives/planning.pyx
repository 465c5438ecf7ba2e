"""Turns the arguments of a call into a plan: what each buffer is for, and which way to go."""

cimport cython
from libc.limits cimport INT_MAX
from libc.stdint cimport int64_t, uintptr_t
from libc.stdlib cimport calloc, free, malloc
from libc.string cimport memcpy, memset

from gpucomm._arrays.api cimport FOR_WRITING, WITH_STREAM, WITHOUT_DRIVER, element_of, refresh_array
from gpucomm._collectives.agreeing cimport is_small_size
from gpucomm._collectives.algorithms.stand_ins cimport may_overwrite_input
from gpucomm._collectives.ordering cimport tag_of_call
from gpucomm._collectives.plan cimport (
    HOST, NEEDS_SCHEDULE, NEEDS_SLICES, Neighbours, Reduction, is_reduction, is_staged, op_handle,
    side_involves_gpu,
)
from gpucomm._driver.context cimport expect_foreign_code
from gpucomm._driver.pointer cimport is_on_device
from gpucomm._kernels.reduce cimport (
    GC_BAND, GC_BFLOAT16, GC_BOOL, GC_BOR, GC_BXOR, GC_COMPLEX128, GC_COMPLEX64, GC_FLOAT16,
    GC_FLOAT32, GC_FLOAT64, GC_INT16, GC_INT32, GC_INT64, GC_INT8, GC_LAND, GC_LOR, GC_LXOR, GC_MAX,
    GC_MAX_LISTED, GC_MIN, GC_PROD, GC_SUM, GC_UINT16, GC_UINT32, GC_UINT64, GC_UINT8, can_reduce,
)
from gpucomm._message.blocks cimport (
    FORM_EQUAL, FORM_V, FORM_W, Block, Form, Side, parse_blocks, read_integers, stored_blocks,
)
from gpucomm._message.buffer cimport LAYOUT_BYTES
from gpucomm._message.datatypes cimport Facts, is_stand_in
from gpucomm._message.message cimport refuse_mixed_orders
from gpucomm._mpi.collectives cimport (
    ALLGATHERV, ALLREDUCE, ALLTOALL, ALLTOALLV, ALLTOALLW, BCAST, EXSCAN, KIND_COUNT,
    NEIGHBOR_ALLGATHER, REDUCE, REDUCE_SCATTER, REDUCE_SCATTER_BLOCK, SCAN, SCATTER, SCATTERV,
    Operand, in_place_address,
)
from gpucomm._mpi.table cimport Handle, mpi, op_slot
from gpucomm._progress.api cimport CollectiveState

from mpi4py import MPI

from gpucomm._base.errors import BufferTypeError, BufferValueError, DriverError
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
ROLES = {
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
cdef class CollectiveCall:
    def __dealloc__(self):
        free(self.tables)


cdef inline bint holds(const Plan *plan, const Role *role) noexcept:
    cdef bint is_root = plan.comm.rank == plan.root
    return role.holder == EVERY_RANK or (role.holder == THE_ROOT) == is_root


cdef bint means_in_place(spec) except -1:
    if isinstance(spec, (list, tuple)):
        return len(spec) > 0 and spec[0] is IN_PLACE
    return spec is None or spec is IN_PLACE


cdef Argument parse(CollectiveCall call, spec, const Role *role, int purpose):
    cdef Neighbours *neighbours = &call.plan.neighbours
    cdef int blocks = 1 if role.blocks == ONE else call.plan.comm.size
    cdef const int *peers = NULL
    if role.blocks == PER_NEIGHBOUR and purpose & FOR_WRITING:
        blocks, peers = neighbours.source_count, neighbours.sources
    elif role.blocks == PER_NEIGHBOUR:
        blocks, peers = neighbours.destination_count, neighbours.destinations
    try:
        return parse_blocks(
            spec, role.form, blocks, peers, purpose | WITH_STREAM * call.comm_view.is_ordered
        )
    except DriverError as error:
        # The other ranks are waiting. This one takes part as failed, which needs only the sizes.
        call.error = error.with_traceback(None)
    return parse_blocks(spec, role.form, blocks, peers, purpose | WITHOUT_DRIVER)


cdef int read_buffers(CollectiveCall call, sendbuf, recvbuf) except -1:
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


cdef int read_shares(CollectiveCall call, counts) except -1:
    """Reduce_scatter's counts."""
    cdef Plan *plan = &call.plan
    cdef int size = plan.comm.size, rank
    call.tables = calloc(size + 1, sizeof(int64_t) + sizeof(int))
    if call.tables == NULL:
        raise MemoryError
    cdef int64_t *starts = <int64_t *>call.tables
    cdef int *narrow = <int *>(starts + size + 1)
    read_integers(counts, size, starts + 1)
    for rank in range(size):
        if not 0 <= starts[rank + 1] <= (1LL << 62) - starts[rank]:
            raise MPI.Exception(MPI.ERR_COUNT)
        narrow[rank] = starts[rank + 1]
        starts[rank + 1] += starts[rank]
    rank = plan.comm.rank
    check_count("count to reduce", plan.send.operand.count, "the counts' sum", starts[size])
    if not plan.is_in_place:
        check_count(
            "receive count", plan.receive.operand.count, f"counts[{rank}]",
            starts[rank + 1] - starts[rank],
        )
    plan.reduction.starts, plan.arguments.receive.count = starts, <uintptr_t>narrow
    return 0


cdef int read_operation(CollectiveCall call, op, counts) except -1:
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


cdef int check_buffers_agree(CollectiveCall call) except -1:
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
        if (
            plan.send.operand.address == plan.receive.operand.address
            and workarounds.ALIAS_IS_IN_PLACE
        ):
            plan.arguments.send.address = in_place_address
    return 0


cdef int flags_of(CollectiveCall call, const Side *side) noexcept:
    if not is_staged(&call.plan, side) and not side_involves_gpu(side, call.comm_view.stream):
        return 0
    return NEEDS_SCHEDULE | (NEEDS_SLICES if side.is_scattered else 0)


cdef void describe_staged(Plan *plan, Argument argument, Operand *operand) noexcept:
    """How MPI's own collective is to see the packed copy of a buffer."""
    if argument is not None and is_staged(plan, &argument.side):
        if argument.side.form == FORM_EQUAL and argument.facts.layout != LAYOUT_BYTES:
            operand.count, operand.datatype = argument.side.block_size, mpi.byte


cdef bint mpi_would_err(const Plan *plan) except -1:
    """For buffers that MPI's own can take."""
    if plan.kind == ALLGATHERV and plan.comm.size == 1:
        return workarounds.LONE_ALLGATHERV_IGNORES_DISPLACEMENT and (
            (<const int *>plan.receive.operand.displacements)[0] != 0
        )
    # On one rank, Open MPI 5.0.11 multiplies the displacements by the types' extents. In place,
    # MPICH 4.0's nonblocking and persistent forms mix up derived types.
    return plan.kind == ALLTOALLW and (plan.comm.size == 1 or plan.is_in_place)


cdef int take_function(CollectiveCall call) except -1:
    """The progress thread may run it while the program goes on, which MPI's lock must not stop."""
    call.plan.reduction.needs_schedule = True  # even with no function, since ranks must agree
    try:
        call.function = call.op.__reduce__()[1][0]
    except ValueError:
        return 0  # it was made in C
    call.plan.reduction.function = <void *>call.function
    return 0


cdef int choose_way(CollectiveCall call, long long persistent, bint may_queue) except -1:
    cdef Plan *plan = &call.plan
    cdef CollectiveState *collectives = &plan.comm.collectives
    plan.flags = flags_of(call, plan.send) | flags_of(call, plan.receive)
    plan.size = common_size(plan)
    check_buffers_agree(call)
    if plan.is_in_place and plan.kind in (ALLTOALL, ALLTOALLV, ALLTOALLW):
        plan.flags |= NEEDS_SLICES
    plan.nodes, plan.reducing_place = &collectives.nodes, HOST
    plan.may_be_direct = plan.comm.has_devices and not (
        plan.kind in (SCAN, EXSCAN) or plan.reduction.is_user_defined
    )
    plan.is_on_stream = (
        may_queue and plan.comm.is_on_stream and plan.may_be_direct and plan.nodes.count == 1
        and (plan.comm.size <= GC_MAX_LISTED or plan.kind >= NEIGHBOR_ALLGATHER)
    )
    if not plan.comm.has_devices:
        plan.is_small = True
    elif (
        persistent >= 0 or plan.kind >= NEIGHBOR_ALLGATHER or plan.reduction.needs_schedule
        or plan.is_on_stream
    ):
        # Persistent requests may start in any order, and neighbours must not wait for strangers.
        plan.flags = NEEDS_SCHEDULE | NEEDS_SLICES
        if persistent >= 0:
            plan.tag = tag_of_call(persistent, True)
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
        if not (plan.reduction.commutes or collectives.nodes_keep_order):
            plan.nodes = &collectives.one_node
    elif plan.reduction.is_half:
        plan.arguments.receive.datatype = FLOAT
    return 0


cdef CollectiveCall plan_call(
    CommView comm_view, Kind kind, sendbuf, recvbuf, op, int root, extra, long long persistent,
    bint blocks, bint may_queue=False,
):
    cdef CollectiveCall call = CollectiveCall.__new__(CollectiveCall)
    cdef Plan *plan = &call.plan
    cdef Edges edges
    comm_view.check_open()
    if not 0 <= root < comm_view.comm.size:
        raise MPI.Exception(MPI.ERR_ROOT)
    call.comm_view, plan.comm, plan.kind = comm_view, comm_view.comm, kind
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
    choose_way(call, persistent, may_queue)
    return call


cdef inline bint is_refreshed(CollectiveCall call, Argument argument, spec) except -1:
    return argument is None or (
        is_on_device(&argument.side.memory)
        and refresh_array(argument.array, spec, call.comm_view.is_ordered)
    )


cdef inline size_t room_for_side(Argument argument) noexcept:
    return 0 if argument is None else sizeof(Side) + stored_blocks(&argument.side) * sizeof(Block)


cdef Side *copy_side(Argument argument, char *room) noexcept:
    cdef Side *side = <Side *>room
    if argument is None:
        return NULL
    side[0] = argument.side
    side.blocks, side.stream = <Block *>(side + 1), argument.array.stream
    if stored_blocks(side):
        memcpy(side.blocks, argument.side.blocks, stored_blocks(side) * sizeof(Block))
    return side


cdef CollectiveCall plan_again(CollectiveCall first, sendbuf, recvbuf):
    """A run changes its plan and its blocks, so each gets copies."""
    first.comm_view.check_open()
    if first.error is not None or first.plan.reduction.is_user_defined or not (
        is_refreshed(first, first.sent, sendbuf) and is_refreshed(first, first.received, recvbuf)
    ):
        return None
    cdef CollectiveCall call = CollectiveCall.__new__(CollectiveCall)
    cdef size_t for_send = room_for_side(first.sent)
    call.tables = malloc(for_send + room_for_side(first.received) + 1)
    if call.tables == NULL:
        raise MemoryError
    call.plan, call.comm_view, call.first = first.plan, first.comm_view, first
    call.sent, call.received = first.sent, first.received
    call.plan.receive = copy_side(first.received, <char *>call.tables + for_send)
    call.plan.send = copy_side(first.sent, <char *>call.tables)
    if call.plan.is_in_place:
        call.plan.send = call.plan.receive
    return call


# Matches MPI's operations and datatypes with the kernels'.

cdef dict operators = {
    op.handle: operator for op, operator in [
        (MPI.SUM, GC_SUM), (MPI.PROD, GC_PROD), (MPI.MAX, GC_MAX), (MPI.MIN, GC_MIN),
        (MPI.LAND, GC_LAND), (MPI.LOR, GC_LOR), (MPI.LXOR, GC_LXOR),
        (MPI.BAND, GC_BAND), (MPI.BOR, GC_BOR), (MPI.BXOR, GC_BXOR),
    ]
}
# Datatypes by name, with the element for each size that they may have.
cdef dict FAMILIES = {
    "SIGNED_CHAR SHORT INT LONG LONG_LONG INT8_T INT16_T INT32_T INT64_T AINT OFFSET COUNT "
    "INTEGER INTEGER1 INTEGER2 INTEGER4 INTEGER8": {
        1: GC_INT8, 2: GC_INT16, 4: GC_INT32, 8: GC_INT64
    },
    "UNSIGNED_CHAR UNSIGNED_SHORT UNSIGNED UNSIGNED_LONG UNSIGNED_LONG_LONG UINT8_T UINT16_T "
    "UINT32_T UINT64_T": {1: GC_UINT8, 2: GC_UINT16, 4: GC_UINT32, 8: GC_UINT64},
    "FLOAT DOUBLE FLOAT32_T FLOAT64_T REAL DOUBLE_PRECISION REAL4 REAL8": {
        4: GC_FLOAT32, 8: GC_FLOAT64
    },
    "C_FLOAT_COMPLEX C_DOUBLE_COMPLEX CXX_FLOAT_COMPLEX CXX_DOUBLE_COMPLEX COMPLEX DOUBLE_COMPLEX "
    "COMPLEX8 COMPLEX16": {8: GC_COMPLEX64, 16: GC_COMPLEX128},
    "C_BOOL CXX_BOOL": {1: GC_BOOL},
}
cdef dict elements = None  # by handle; made on first use, when MPI is running
cdef set defined_operations = set()  # each with a datatype that MPI has it for
cdef Handle last_op = 0, last_datatype = 0
cdef object BYTE_HANDLE = MPI.BYTE.handle
# An array's element and MPI's datatype, for each of the 16-bit floats.
cdef list HALVES = [
    (GC_FLOAT16, element_of("float16"), getattr(MPI, "FLOAT16_T", None)),
    (GC_BFLOAT16, element_of("bfloat16"), getattr(MPI, "BFLOAT16_T", None)),
]


cdef dict elements_by_handle():
    global elements
    if elements is not None:
        return elements
    found = {}
    for names, by_size in FAMILIES.items():
        for name in names.split():
            datatype = getattr(MPI, name, None)
            try:
                if datatype and datatype.Get_size() in by_size:
                    found[datatype.handle] = by_size[datatype.Get_size()]
            except MPI.Exception:
                pass  # this MPI has the name, but was built without the type
    elements = found
    return found


cdef object half_element(Argument argument):
    if argument.facts.size != 2:
        return None
    for code, element, datatype in HALVES:
        if argument.datatype is None:
            if argument.array.element is element:
                return code
        elif argument.datatype is datatype or datatype and datatype == argument.facts.datatype:
            return code
    return None


cdef int refuse_stand_in(Argument argument, op) except -1:
    if argument is None or argument.datatype is not None:
        return 0
    if is_stand_in(argument.array, argument.facts) and op.is_predefined:
        raise BufferTypeError(
            f"cannot reduce elements of type {argument.array.element.name}, for which MPI has no "
            "arithmetic: convert the array, name a datatype, or define an operation"
        )
    return 0


class _OperationError(MPI.Exception):
    """MPI's own error, whose text would name neither the type nor the cure."""

    __module__, __qualname__ = MPI.Exception.__module__, MPI.Exception.__qualname__

    def __str__(self):
        return self.text

    def __reduce__(self):
        return MPI.Exception, (self.Get_error_code(),)


cdef object operation_error(Handle op, str elements, element):
    names = {it.handle: name for name, it in vars(MPI).items() if isinstance(it, MPI.Op)}
    cure = "convert the array to a type that has it"
    if element == GC_BOOL:
        cure = "use MPI.LOR for any, MPI.LAND for all, or convert the array to integers"
    error = _OperationError(MPI.ERR_OP)
    error.text = f"MPI.{names.get(op)} is not defined for {elements}: {cure}"
    return error


cdef int check_operation(Handle op, Facts facts) except -1:
    """On every rank, at the call. In a schedule only some ranks would find out, and too late."""
    global last_op, last_datatype
    cdef int64_t left[8]
    cdef int64_t right[8]
    if op == last_op and facts.handle == last_datatype:
        return 0
    if (op, facts.handle) not in defined_operations and op in operators:
        memset(left, 0, sizeof(left))
        memset(right, 0, sizeof(right))
        if mpi.reduce_local(left, right, 1, facts.handle, op) != 0:
            raise operation_error(op, facts.datatype.name, elements_by_handle().get(facts.handle))
        defined_operations.add((op, facts.handle))
    last_op, last_datatype = op, facts.handle
    return 0


cdef int read_reduction(Reduction *reduction, op, Argument sent, Argument received) except -1:
    """Checks the operation against the buffers, either of which may be None. It fills in all that
    MPI's own collective needs."""
    cdef Argument argument = received if sent is None else sent
    cdef Facts facts = argument.facts
    reduction.op = op_slot(op)
    reduction.is_user_defined = not op.is_predefined
    if reduction.is_user_defined:
        expect_foreign_code()
    half = half_element(argument)
    if sent is not None and received is not None:
        if facts.handle != received.facts.handle or half != half_element(received):
            raise BufferValueError("the send and receive buffers have different datatypes")
    reduction.datatype, reduction.item_size = facts.handle, facts.size
    reduction.is_packed = facts.layout == LAYOUT_BYTES
    reduction.extent = facts.extent
    reduction.true_low, reduction.true_high = facts.true_low, facts.true_high
    if half is None:
        refuse_stand_in(sent, op)
        refuse_stand_in(received, op)
        if not (reduction.is_user_defined or facts.is_derived) and argument.side.operand.count:
            check_operation(op_handle(reduction), facts)
    elif not reduction.is_user_defined:
        operator = operators.get(op_handle(reduction))
        if operator is None or not can_reduce(operator, half):
            raise operation_error(op_handle(reduction), "16-bit floats", None)
        reduction.operator, reduction.element = operator, half
        reduction.is_half = reduction.is_ours = True
    return 0


cdef int choose_arithmetic(Reduction *reduction, op) except -1:
    """The rest, which only a schedule needs."""
    operator = operators.get(op_handle(reduction))
    reduction.commutes = operator is not None or op.Is_commutative()
    if reduction.is_half or operator is None:
        return 0
    element = elements_by_handle().get(reduction.datatype)
    if reduction.datatype == BYTE_HANDLE and operator in (GC_BAND, GC_BOR, GC_BXOR):
        element = GC_UINT8
    if element is not None and can_reduce(operator, element):
        reduction.operator, reduction.element, reduction.is_ours = operator, element, True
    return 0
