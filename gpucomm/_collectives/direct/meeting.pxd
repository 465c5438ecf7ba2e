# What the ranks of a node say and keep for one direct collective. Declarations only.
#
#   every rank                                       every other
#   Opening, once its buffers are ready         ->
#   Outcome, of mapping theirs                  ->   (only where there are several nodes)
#   Outcome, once its kernels have ended        ->
#
# On a stream communicator either may be sent as soon as that is queued, and then names an event.
# They are plain messages on the private communicator, with the last of the collective's tags.
from libc.stdint cimport int64_t, uint64_t

from gpucomm._collectives.plan cimport Drain, Mapped, Plan, Readiness, Ways
from gpucomm._driver.context cimport Context
from gpucomm._memory.api cimport IpcHandle, MappingRequest
from gpucomm._mpi.table cimport Handle
from gpucomm._progress.api cimport TEXT_SIZE, Event, IpcEventHandle, PeerEvent
from gpucomm._routes.api cimport PeerCheck, ShownPattern


# Ranges follow it, from the bases of the two allocations: `reads` of the input, which the receiver
# is to read, and then the `written_blocks` of the output.
cdef struct Opening:
    Readiness readiness
    int reads
    int64_t size  # the plan's
    uint64_t digest  # of the other arguments that must match
    uint64_t balance  # see `balance_of`
    uint64_t gpu
    uint64_t sources  # see confirmation.pxd
    # The message ends here unless the rank is ABLE.
    IpcHandle input, output, pattern
    IpcEventHandle ready_event


cdef enum Result:
    DONE
    DECLINED  # it cannot reach some buffer, and has launched nothing
    FAILED


cdef struct Outcome:
    Result result
    bint cannot_map_vmm  # the member's, now or later
    IpcEventHandle done_event
    char text[TEXT_SIZE]  # sent only after a failure


cdef enum MappingStage:
    TO_CHECK
    TO_MAP_INPUT
    TO_MAP_OUTPUT
    REACHED
    OUT_OF_REACH


# Of all the node's ranks together, or among neighbours of each pair.
cdef enum Phase:
    EXPORTING
    OPENING
    MAPPING
    CONFIRMING
    OPEN
    FETCHING
    CLOSING
    CLOSED


# One rank of the node, as another sees it. This rank is one too, and hears its own Opening.
cdef struct Member:
    int rank
    bint is_direct  # the two deal with each other by kernels, as far as is known
    bint may_have_mapped
    Phase phase  # among neighbours
    Opening *told
    Opening *heard
    Outcome told_outcome, heard_outcome
    Handle requests[2]
    bint is_posted[2]
    MappingStage stage
    PeerCheck check
    MappingRequest input, output
    PeerEvent ready_event, done_event
    Drain before_closing  # among neighbours


# One allocation, with all that it points to.
cdef struct Meeting:
    Plan *plan
    Context *context  # NULL for a rank with no bytes on a device
    Phase phase
    Member *members  # in the node's order, unless they are neighbours
    int count
    int first_open  # the members before this one have no request open
    size_t opening_size
    Opening own  # without its ranges
    ShownPattern pattern
    bint has_declined
    Mapped mapped
    Drain before_opening, before_closing
    # Among neighbours.
    Ways *ways  # by member
    double launch_time  # zero until some member is ready for a launch
    Event fetched
    Drain before_messages
