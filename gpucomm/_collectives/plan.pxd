# One rank's part in one collective. Declarations only.
from libc.stdint cimport int64_t, uint64_t
from libc.stdlib cimport calloc
from libc.string cimport memcpy

from gpucomm._base.log cimport LOG_ERROR, log
from gpucomm._driver.context cimport DEVICE_STREAM, Context, internal_stream
from gpucomm._driver.pointer cimport Memory, follows_a_stream
from gpucomm._driver.table cimport Fault, gc_address, gc_stream
from gpucomm._kernels.reduce cimport GC_MAX_LISTED, gc_element, gc_operator
from gpucomm._memory.api cimport Slot
from gpucomm._message.blocks cimport Side
from gpucomm._mpi.collectives cimport (
    EXSCAN, REDUCE, REDUCE_SCATTER, REDUCE_SCATTER_BLOCK, CollectiveArguments, Kind,
)
from gpucomm._mpi.table cimport Handle, abort_job, mpi
from gpucomm._progress.api cimport Communicator, Event, Handover, Nodes, StreamOrder, WaitStream


# Where bytes are. The two buffers may be on different devices.
cdef enum Place:
    SEND_DEVICE
    RECEIVE_DEVICE
    HOST
    PLACE_COUNT


# What ranks learn of each other before a large collective. Any rank's flag holds for all.
cdef enum:
    NEEDS_SCHEDULE = 1  # MPI's own cannot take some buffer
    NEEDS_SLICES = 2  # some buffer goes through scratch, so a block cannot move in one piece


# The places of what they say. Each rank gets the maxima.
cdef enum:
    ANY_NEEDS_SCHEDULE
    ANY_NEEDS_SLICES
    LARGEST_SIZE
    MINUS_SMALLEST_SIZE
    AGREED_NUMBERS


cdef struct Reduction:
    const void *op  # inside mpi4py's object, so a freed operation reads as null
    Handle datatype
    int64_t item_size
    bint is_packed  # the datatype's items lie in memory as they travel
    int64_t extent, true_low, true_high
    bint commutes
    bint is_user_defined
    bint needs_schedule
    void *function  # if not NULL, the user's Python function, which is called outside MPI
    # If our own arithmetic serves. Otherwise MPI's does, on the host.
    bint is_ours
    gc_operator operator
    gc_element element
    bint is_half  # float16 or bfloat16, which are combined as float32
    const int64_t *starts  # Reduce_scatter: each rank's first item, and then the end


cdef struct Neighbours:
    int source_count, destination_count
    const int *sources
    const int *destinations
    bint is_grid


# Device memory that stands ready for one place.
cdef struct Workspace:
    Context *context  # NULL unless this place has a device buffer
    gc_address address
    gc_address snapshot  # of the send buffer, after what the schedule takes
    gc_address stand_in  # after that
    Memory memory


# The host memory that MPI's own collective gets in the place of a buffer.
cdef struct Staging:
    char *packed
    Slot *slot  # that holds it, unless it is pageable
    char *expanded  # the same items, if MPI's arithmetic needs them in another shape
    void *allocation  # that holds those


# Whether a rank can take part in a direct collective.
cdef enum Readiness:
    UNABLE
    UNWILLING  # by a setting, or for want of a kernel for the operation
    ON_HOST  # it shares its GPU, and has put host memory in the place of its buffers
    ABLE


# Bytes of a buffer.
cdef struct Range:
    int64_t start
    int64_t size


# The buffers of a node's ranks, at the addresses where this rank's kernels reach them.
cdef struct Mapped:
    Place place  # whose context that is
    gc_address inputs[<int>GC_MAX_LISTED]  # of a reduction, in the node's order
    Range *incoming  # by block of the receive buffer: what it is copied from
    # For each block that peers write: the other ranks' that have one, from the next rank round.
    gc_address *outputs
    int output_count


cdef enum Way:
    UNDECIDED
    BY_MESSAGE
    BY_KERNEL


# How blocks travel between this rank and a neighbour on its node. The schedule has their messages
# in any case, and each waits to hear whether it is needed.
cdef struct Ways:
    int rank
    Way incoming, outgoing


# Contiguous memory that takes a buffer's place. Index 0 is for the send buffer.
cdef struct StandIns:
    bint are_needed[2]
    Slot *slots[2]  # on the host; else the workspaces have them
    Side *substitutes  # two, which describe one portion of the buffers or their stand-ins
    # Within a portion: the program's own.
    Side *given[2]
    bint is_given_in_place


# A wait of the host for what is in the wait stream as it begins. Zeroed, it has not begun.
cdef struct Drain:
    bint has_begun
    Event event


cdef struct Plan:
    Kind kind
    Communicator *comm
    const Nodes *nodes
    int root
    # Either is NULL where this rank has none. In place, both are the receive buffer.
    Side *send
    Side *receive
    bint is_in_place
    bint needs_snapshot  # receiving may overwrite what is yet to be sent
    CollectiveArguments arguments  # for MPI's own
    Reduction reduction
    Neighbours neighbours

    int64_t number  # among the communicator's calls
    int tag
    int64_t size  # of a block, which must be the same on every rank; -1 in the v and w forms
    bint follows_root  # the root's size, which every rank hears first, decides the next two
    bint is_small  # every rank calls MPI's own without asking the others
    bint must_agree
    int64_t root_size
    int64_t agreed[<int>AGREED_NUMBERS]
    bint sizes_differ  # where that matters; `agreed` then has two of them
    int flags  # this rank's, and once they have agreed every rank's
    Place reducing_place
    Workspace workspaces[<int>HOST]
    Staging staging[2]  # for the send buffer and the receive buffer

    bint may_be_direct  # the same on every rank
    Readiness readiness
    StandIns stand_ins
    int64_t portion
    # What the opening round has found, and then the closing round.
    const Mapped *mapped  # NULL unless the schedule is to use kernels on the node
    const Ways *ways  # for neighbours, in its place
    int way_count
    bint is_all_on_host
    uint64_t launched  # a bit for each rank whose share the schedule must not do again

    # For a stream communicator; see direct/queueing.pyx.
    bint is_on_stream  # the same on every rank
    StreamOrder order  # of the program's stream, at the call
    WaitStream *wait_stream  # NULL unless steps are being queued there
    Drain last_drain
    Handover handover  # with no stream unless this rank may queue


cdef inline bint is_reduction(Kind kind) noexcept nogil:
    return REDUCE <= kind <= EXSCAN


cdef inline bint scatters_result(Kind kind) noexcept nogil:
    return kind in (REDUCE_SCATTER, REDUCE_SCATTER_BLOCK)


cdef inline int block_sent(const Neighbours *neighbours, int turn) noexcept nogil:
    """On a grid what goes up arrives from below, though both neighbours are the same rank."""
    return turn ^ 1 if neighbours.is_grid else turn


cdef inline bint is_mapped(const Plan *plan, int rank) noexcept nogil:
    return plan.mapped != NULL and plan.nodes.node_of[rank] == plan.nodes.node_of[plan.comm.rank]


cdef inline bint is_all_mapped(const Plan *plan) noexcept nogil:
    return plan.mapped != NULL and plan.nodes.count == 1


cdef inline gc_stream stream_of_steps(
    const Plan *plan, Context *context, Fault *fault,
) noexcept nogil:
    """Needs the context to be current. NULL on a fault."""
    if plan.wait_stream != NULL:
        return plan.wait_stream.stream
    return internal_stream(context, DEVICE_STREAM, fault)


cdef inline void *allocate_or_abort(const Plan *plan, size_t size) noexcept nogil:
    """Zeroed. For the little without which a rank could not even tell its peers of a failure."""
    cdef void *memory = calloc(1, size)
    if memory == NULL:
        log(LOG_ERROR, "out of host memory in a collective, for which the other ranks are waiting")
        abort_job(plan.comm.private_comm)
    return memory


cdef inline bint uses_mpis_own(const Plan *plan) noexcept nogil:
    """Once the ranks have agreed, if they must."""
    return plan.is_small or not plan.flags & NEEDS_SCHEDULE


cdef inline bint is_staged(const Plan *plan, const Side *side) noexcept nogil:
    """Whether MPI's own collective would need a copy of the buffer."""
    return side != NULL and (plan.reduction.is_half or not side.suits_mpi)


cdef inline Handle op_handle(const Reduction *reduction) noexcept nogil:
    cdef Handle handle = 0
    memcpy(&handle, reduction.op, mpi.op_size)
    return handle


cdef inline bint side_involves_gpu(const Side *side, gc_stream view_stream) noexcept nogil:
    return side != NULL and follows_a_stream(&side.memory, view_stream)
