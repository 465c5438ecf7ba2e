# What ranks say to each other. Declarations only. `wrap` checks that versions agree.
#
# A large device message is matched by MPI through an envelope, on the user's communicator and
# tag. Everything after that is notes and chunks on the channel's private communicator:
#
#   sender                                          receiver
#   envelope, with the first offer          ->
#                                           <-      SEEN
#                                           <-      DOUBT, before its first copy from that GPU
#   SAMPLE, or else OFFER                   ->
#                                           <-      REFUSED, if it cannot take the offer
#   OFFER, the next route                   ->
#   READY, once its stream has caught up    ->      (ipc, local: the receiver copies)
#                                           <-      PULL (bounce, passthrough, staged)
#   CHUNK, or a chunk of bytes              ->
#                                           <-      TAKEN (bounce)
#                                           <-      DONE, with any failure
#
# A sender that fails says FAILED and still waits for DONE. A receiver that fails still takes
# every chunk. So both ends always reach the end, and neither frees what the other is using.
# A send that the driver fails before MPI has it may leave an envelope with only the failure; see
# failed_send.pyx.
from libc.stdint cimport int64_t, uint64_t

from gpucomm._driver.table cimport gc_ipc_event
from gpucomm._memory.ipc_handle cimport Exported


cdef enum:
    # Under the eager limits of MPICH and Open MPI, and a multiple of every basic element's
    # size: MPICH aborts when a message ends inside an element.
    ENVELOPE_SIZE = 3360
    # Keeps a note within the 256 bytes that Open MPI sends without the receiver's help.
    TEXT_SIZE = 208
    # Chunks use the odd tags of the private communicator. Of the other even ones, attachments
    # use the lower half and collectives the upper. The very last closes the channel.
    NOTE_TAG = 0


cdef struct Offer:
    int route
    uint64_t gpu  # that the receiver would copy from
    uint64_t offset  # into `exported`; on the local route, the address itself
    Exported exported  # the array's allocation (ipc) or the ring (bounce)


# The start of an envelope; the rest is zero.
cdef struct Envelope:
    char secret[16]
    uint64_t sender
    int64_t size
    bint ready
    uint64_t stream  # names the sender's, if it is inside one; else zero
    Offer offer
    char failure[TEXT_SIZE]  # unless it is empty, nobody listens for notes


cdef union EnvelopeBytes:
    Envelope fields
    char padded[ENVELOPE_SIZE]


# An interprocess event that its owner has just recorded.
cdef struct SignalName:
    uint64_t process
    uint64_t serial
    gc_ipc_event handle


cdef enum NoteKind:
    NOTE_SEEN  # number: whether the receiver wants SIGNAL rather than waiting for READY
    NOTE_REFUSED  # number: the routes it can take; extra: routes to drop for good; text: why
    NOTE_OFFER
    NOTE_DOUBT
    NOTE_SAMPLE  # a known pattern on the offer's GPU
    NOTE_READY
    NOTE_PULL  # number: the bytes wanted; extra: the largest chunk
    NOTE_CHUNK  # number: its size; extra: its offset in the ring
    NOTE_TAKEN
    NOTE_DONE  # text: empty, or the failure
    NOTE_FAILED  # number: the bytes sent in chunks so far; text: the failure
    NOTE_PING  # to no operation: who has the envelope? number: is this the last? extra: its tag
    NOTE_PONG  # number: the envelope's Fate
    NOTE_WITHDRAWN  # the sender has given up waiting for SEEN
    NOTE_ALARM  # to no operation; number: the collective that has failed; text: the failure
    NOTE_AGREEING  # to no operation; number: the collective that has waited long; extra: its size
    NOTE_FETCH  # to no operation; number, extra: the first and the count of attachments to post
    # To no operation, from an exporter whose memory may be mapped:
    NOTE_FREED  # number: the allocation's buffer id
    NOTE_SHORT_OF_MEMORY
    # For calls inside a stream, on the ipc route:
    NOTE_SIGNAL  # to the receiver: the data is ready after this event
    NOTE_QUEUED  # to the sender: the copy is over after this event
    NOTE_WAITED  # to the receiver: that event may be recorded again


cdef union NoteBody:
    Offer offer
    Exported sample
    SignalName signal
    char text[TEXT_SIZE]


cdef struct Note:
    NoteKind kind
    uint64_t target  # operation ids
    uint64_t origin
    int64_t number
    int64_t extra
    NoteBody body


cdef inline int chunk_tag(uint64_t sender) noexcept nogil:
    return 2 * <int>(sender & 0x3fffffff) + 1
