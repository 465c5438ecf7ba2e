from libc.stdint cimport int64_t

from gpucomm._collectives.plan cimport PLACE_COUNT, Place, Plan, Way
from gpucomm._driver.pointer cimport Memory
from gpucomm._kernels.layout cimport LayoutData
from gpucomm._kernels.reduce cimport Sources, Targets
from gpucomm._message.blocks cimport Block, Side
from gpucomm._mpi.table cimport Handle
from gpucomm._progress.api cimport Event, Operation


# A rank starts a round once its steps in the earlier ones are over. Between two ranks, messages
# match in the order of their rounds, and within a round in the order in which they were added.
cdef enum Round:
    PACK
    COLLECT
    COMBINE
    CROSS
    FINISH
    DELIVER
    FORWARD
    UNPACK
    ROUND_COUNT


cdef enum:
    PEER_BUCKETS = 32


# A run of bytes, in the order in which they travel.
cdef struct Piece:
    Place place
    char *address
    int64_t size
    const Memory *memory  # on a device
    const LayoutData *layout  # as in a Block; only a copy may have one, and at one end
    int64_t offset


cdef enum StepKind:
    SEND
    RECEIVE
    COPY
    REDUCTION
    # By kernels that reach peers' buffers. A round's fetches are one launch.
    FETCH
    FAN_OUT


cdef enum StepState:
    DUE
    RUNNING
    OVER


cdef struct Step:
    StepKind kind
    int round
    Piece target
    Piece source
    int peer
    Block *whole_block  # a message's, if `travels_whole` holds for it
    const Way *way  # a message's, unless it is needed whatever the peer says
    int earlier_send  # one that must reach MPI first; -1 if there is none
    int earlier_in_bucket
    Sources operands
    Targets others
    int64_t items

    # The executor's.
    StepState state
    Operation *message
    bint is_plain  # then MPI carries it alone, and `request` takes the place of that
    Handle request
    bint is_void  # the message only stands in for one that a failure has prevented
    char *discarded
    Event event


# A bounded part of a collective, as steps. It does not depend on any other segment.
cdef struct Segment:
    const Plan *plan
    int64_t index
    bint is_measuring  # it only adds up the scratch that it takes
    char *scratch[<int>PLACE_COUNT]
    int64_t scratch_used[<int>PLACE_COUNT]
    Step *steps
    int step_count
    int capacity
    bint is_out_of_memory
    int last_sends[<int>ROUND_COUNT][<int>PEER_BUCKETS]  # plus one


cdef void begin_segment(Segment *segment, int64_t index) noexcept nogil

# Steps on empty pieces are left out.
cdef void add_send(Segment *segment, Round round, int peer, Piece source) noexcept nogil
cdef void add_receive(Segment *segment, Round round, int peer, Piece target) noexcept nogil
cdef void add_copy(Segment *segment, Round round, Piece target, Piece source) noexcept nogil
# Those of one round run in order. The target and the operands are in the plan's reducing place.
cdef void add_combine(
    Segment *segment, Round round, Piece target, Sources operands, int64_t items,
    const Targets *others=*) noexcept nogil
# Copies to the others, and to the target unless that is empty.
cdef void add_fan_out(
    Segment *segment, Round round, Piece target, Targets others, Piece source) noexcept nogil

cdef Piece take_scratch(Segment *segment, Place place, int64_t size) noexcept nogil
# Contiguous stand-ins, which are filled in the first round and emptied in the last.
cdef Piece snapshot(Segment *segment, Piece piece) noexcept nogil
cdef Piece readable(Segment *segment, Piece piece) noexcept nogil
cdef Piece writable(Segment *segment, Piece piece) noexcept nogil

cdef Piece piece_of(const Plan *plan, const Side *side, const Block *block) noexcept nogil
# Both are empty for a side that is NULL. The whole is for FORM_EQUAL only.
cdef Piece whole_of(const Plan *plan, const Side *side) noexcept nogil
cdef Piece block_of(const Plan *plan, const Side *side, int index) noexcept nogil
# For a plan that is mapped: what a block of the receive buffer is copied from, and the places of
# one of the blocks that peers write.
cdef Piece mapped_input(const Plan *plan, int block) noexcept nogil
cdef Targets mapped_outputs(const Plan *plan, int block, int64_t offset) noexcept nogil
# As much of the range as the piece has.
cdef Piece part_of(Piece piece, int64_t start, int64_t size) noexcept nogil
cdef bint is_same_place(const Plan *plan, Place first, Place second) noexcept nogil


cdef inline int64_t padded(int64_t size) noexcept nogil:
    """Scratch is aligned for the kernels' widest loads."""
    return (size + 255) // 256 * 256


cdef inline int64_t parts_in(int64_t total, int64_t part) noexcept nogil:
    return (total + part - 1) // part


cdef inline bint is_same_piece(Piece first, Piece second) noexcept nogil:
    return (
        first.address == second.address and first.size == second.size
        and first.layout == second.layout and first.offset == second.offset
    )
