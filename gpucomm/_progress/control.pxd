from libc.stdint cimport int64_t, uint64_t

from gpucomm._progress.communicator cimport Communicator
from gpucomm._progress.operation cimport Operation
from gpucomm._progress.wire cimport Control, ControlKind


# The other end of a transfer.
cdef struct Partner:
    int rank
    uint64_t id  # zero until it is known


ctypedef void (*ControlHandler)(Communicator *comm, int rank, const Control *control) noexcept nogil

# At import, for a kind that goes to no operation. The handler runs under the progress lock.
cdef void set_control_handler(ControlKind kind, ControlHandler handler) noexcept

# The rest needs the progress lock.

# Gives the operation an id and delivers its control messages from now on.
cdef int start_listening(Operation *operation) noexcept nogil
cdef void stop_listening(Operation *operation) noexcept nogil
cdef int fail_protocol(Operation *operation, const Partner *partner) noexcept nogil
# Delivers what has arrived, in order for each peer. True if there was anything.
cdef bint read_controls(Communicator *comm) noexcept nogil

# Sends a control message from no operation.
cdef void notify(
    Communicator *comm, int rank, ControlKind kind, uint64_t target, int64_t number=*,
    int64_t extra=*, const char *text=*
) noexcept nogil
# Sends a control message from the operation, with `body_size` bytes of body.
cdef void send_control(
    Operation *operation, const Partner *partner, ControlKind kind, int64_t number=*,
    int64_t extra=*, const void *body=*, size_t body_size=*) noexcept nogil


cdef inline bint has_delivered(const Communicator *comm, int64_t controls_posted) noexcept nogil:
    """Whether the control messages that had been matched when the communicator had this count are
    all delivered."""
    return comm.incoming == NULL or comm.incoming.number >= controls_posted
