from libc.stdint cimport int64_t, uint64_t

from gpucomm._progress.communicator cimport Channel
from gpucomm._progress.operation cimport Operation
from gpucomm._progress.wire cimport NoteKind


# The other end of a transfer.
cdef struct Partner:
    int rank
    uint64_t id  # zero until it is known


# All of these need the engine's lock.

# Gives the operation an id and delivers its notes from now on. Returns -1 if it has failed.
cdef int start_listening(Operation *operation) noexcept nogil
cdef void stop_listening(Operation *operation) noexcept nogil
cdef int fail_protocol(Operation *operation, const Partner *partner) noexcept nogil
# Delivers what has arrived, in order for each peer. True if there was anything.
cdef bint read_notes(Channel *channel) noexcept nogil
cdef bint was_withdrawn(Channel *channel, const Partner *sender) noexcept nogil

# Sends a note from no operation.
cdef void notify(
    Channel *channel, int rank, NoteKind kind, uint64_t target, int64_t number=*, int64_t extra=*
) noexcept nogil
# Sends a note from the operation, with `body_size` bytes of body.
cdef void tell(
    Operation *operation, const Partner *partner, NoteKind kind, int64_t number=*,
    int64_t extra=*, const void *body=*, size_t body_size=*) noexcept nogil


cdef inline bint has_delivered(const Channel *channel, int64_t notes_posted) noexcept nogil:
    """Whether the notes that had been matched when the channel had this count are all delivered."""
    return channel.incoming == NULL or channel.incoming.number >= notes_posted
