# One rank's part in one collective. Declarations only.
from libc.stdint cimport int64_t
from libc.string cimport memcpy

from gpucomm._driver.context cimport Context
from gpucomm._driver.pointer cimport Memory, follows_a_stream
from gpucomm._driver.table cimport gc_address, gc_stream
from gpucomm._kernels.reduce cimport gc_element, gc_operator
from gpucomm._memory.api cimport Slot
from gpucomm._message.blocks cimport Side
from gpucomm._mpi.collectives cimport EXSCAN, REDUCE, CollectiveArguments, Kind
from gpucomm._mpi.table cimport Handle, mpi
from gpucomm._progress.api cimport Communicator, Nodes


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
    Memory memory


# The host memory that MPI's own collective gets in the place of a buffer.
cdef struct Staging:
    char *packed
    Slot *slot  # that holds it, unless it is pageable
    char *expanded  # the same items, if MPI's arithmetic needs them in another shape
    void *allocation  # that holds those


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


cdef inline bint is_reduction(Kind kind) noexcept nogil:
    return REDUCE <= kind <= EXSCAN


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
