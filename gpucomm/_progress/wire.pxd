# What ranks say to each other. Declarations only. `wrap` checks that versions agree.
#
# MPI matches a large device message through an RTS, on the user's communicator and tag. Everything
# after that is control messages and chunks on the private communicator:
#
#   sender                                          receiver
#   RTS, with the first route's remote key  ->
#                                           <-      RTS_ACK
#                                           <-      CHECK_REQUEST, before a first copy from that GPU
#   CHECK_PATTERN, or else REMOTE_KEY       ->
#                                           <-      NACK, if it cannot take the route
#   REMOTE_KEY, the next route's            ->
#   READY, once its stream has caught up    ->      (then a route without chunks copies)
#                                           <-      CTS, on a route with chunks
#   the route's own messages               <->
#                                           <-      FIN, with any failure
#
# A sender that fails says FAILED and still waits for FIN. A receiver that fails still takes
# every chunk. So both ends always reach the end, and neither frees what the other is using.
# A send that the driver fails before MPI has it may leave an RTS with only the failure.
#
# On a stream communicator the RTS may name the sender's ready event, and HANDOVER may take the
# place of FIN as soon as the copy is queued. handover.pxd has what follows.
from libc.stdint cimport int64_t, uint64_t

from gpucomm._driver.table cimport gc_ipc_event
from gpucomm._memory.api cimport IpcHandle


cdef enum:
    # Under the eager limits of MPICH and Open MPI, and a multiple of every basic element's
    # size: MPICH aborts when a message ends inside an element.
    RTS_SIZE = 3360
    # Keeps a control message within the 256 bytes that Open MPI sends without the receiver's help.
    TEXT_SIZE = 208
    REFUSAL_SIZE = 200
    # Chunks use the odd tags of the private communicator. Of the other even ones, out-of-band
    # buffers use the lower half and collectives the upper. The very last closes the communicator.
    CONTROL_TAG = 0


cdef struct RemoteKey:
    int route
    uint64_t gpu  # that the receiver would copy from
    # The route's own.
    uint64_t offset
    IpcHandle ipc_handle


# An interprocess event that its owner has just recorded. With the serial 0 there is none.
cdef struct IpcEventHandle:
    uint64_t process
    uint64_t serial
    uint64_t stream  # these two are the record's StreamOrder
    int64_t place
    gc_ipc_event handle


# The start of an RTS; the rest is zero.
cdef struct Rts:
    char secret[16]
    uint64_t sender
    int64_t size
    bint ready
    bint is_in_stream
    bint may_hand_over
    IpcEventHandle ready_event
    uint64_t sources  # see confirmation.pxd
    RemoteKey key
    char failure[TEXT_SIZE]  # unless it is empty, nobody listens for control messages


cdef union RtsBytes:
    Rts fields
    char padded[RTS_SIZE]


cdef struct Nack:
    int reason
    int result  # the driver's, or 0
    char text[REFUSAL_SIZE]


cdef enum ControlKind:
    # To no operation.
    CONTROL_PING  # who has the RTS? number: is this the last ping? extra: its tag
    CONTROL_WITHDRAWN  # the sender has given up waiting for RTS_ACK
    CONTROL_ERROR  # number: the collective that has failed; text: the failure
    CONTROL_AGREEING  # number: the collective that has waited long; extra: its size
    CONTROL_FETCH  # number, extra: the first and the count of out-of-band buffers to post
    CONTROL_FREED  # number: the buffer id of an allocation that may be mapped
    CONTROL_SHORT_OF_MEMORY  # from an exporter
    # The number of these three is an event's serial.
    CONTROL_EVENT_ACK  # it may be recorded again, as far as this rank goes
    CONTROL_EVENT_QUERY  # from a rank that cannot wait for it; extra: nor for any later one
    CONTROL_EVENT_PASSED  # the answer; text: empty, or the failure
    CONTROL_CONFIRM  # has the GPU failed?
    CONTROL_CONFIRMED  # the answer, which follows any SPOILED
    CONTROL_SPOILED  # text: the failure

    # The rendezvous.
    CONTROL_RTS_ACK  # number: does it want READY_EVENT in place of READY? extra: its GPU, or 0
    CONTROL_PONG  # number: the RTS's Fate
    CONTROL_NACK  # number: the routes that it can take; extra: those to drop for good
    CONTROL_REMOTE_KEY
    CONTROL_CHECK_REQUEST
    CONTROL_CHECK_PATTERN  # a known pattern on the key's GPU
    CONTROL_READY
    CONTROL_CTS  # number: the bytes wanted; extra: the largest chunk
    CONTROL_FAILED  # number: the bytes sent in chunks so far; text: the failure
    CONTROL_HANDOVER  # the copy is over after this event, and no FIN follows
    CONTROL_FIN  # text: empty, or the failure

    # Any later kind goes to the transfer's route, which may number more of its own.
    CONTROL_CHUNK  # bounce; number: its size; extra: its offset in the ring
    CONTROL_CREDIT  # bounce: that chunk's slot is free
    CONTROL_READY_EVENT  # to the receiver: the data is ready after this event
    CONTROL_DONE_EVENT  # to the sender: the copy is over after this event


cdef union ControlBody:
    RemoteKey key
    IpcHandle pattern
    IpcEventHandle event
    Nack nack
    char text[TEXT_SIZE]


cdef struct Control:
    ControlKind kind
    uint64_t target  # operation ids
    uint64_t origin
    int64_t number
    int64_t extra
    ControlBody body


cdef inline int chunk_tag(uint64_t sender) noexcept nogil:
    return 2 * <int>(sender & 0x3fffffff) + 1
