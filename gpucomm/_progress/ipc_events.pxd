from gpucomm._driver.context cimport Context
from gpucomm._driver.table cimport gc_event, gc_stream
from gpucomm._progress.communicator cimport Communicator
from gpucomm._progress.events cimport StreamOrder
from gpucomm._progress.operation cimport Operation
from gpucomm._progress.wait_streams cimport WaitStream
from gpucomm._progress.wire cimport IpcEventHandle


cdef enum PeerEventState:
    EVENT_UNSEEN
    EVENT_ASKED_ABOUT
    EVENT_AWAITED  # by the wait stream
    EVENT_PASSED


# A record of a peer's. Zeroed, or with no serial, there is nothing to wait for.
cdef struct PeerEvent:
    IpcEventHandle name
    PeerEventState state
    Operation *asker
    PeerEvent *next


# All need the progress lock. After a failure `stats` says why the host waits.

# Records an event on a stream of the operation's context, and fills in `name`, with no serial if it
# cannot. A wait binds to an event's latest record. So the event is not recorded again until it has
# had `acks` acknowledgements, or with none until it is released.
cdef bint record_interprocess_event(
    Operation *operation, gc_stream stream, int acks, IpcEventHandle *name) noexcept nogil
# False while so many are out that a message should wait for its peers to give some back, and not
# use up the pool.
cdef bint has_spare_events(const Communicator *comm, bint for_acks) noexcept nogil
# Once no peer will begin to wait for it. It clears the serial.
cdef void release_interprocess_event(IpcEventHandle *name) noexcept nogil
cdef void acknowledge_event(Communicator *comm, int rank, const IpcEventHandle *name) noexcept nogil

# Any process's, this one's too. NULL if it cannot.
cdef gc_event open_interprocess_event(
    Context *context, const IpcEventHandle *name, bint *is_lasting=*) noexcept nogil
# True once later work on the wait stream comes after the event. If that is NULL or cannot wait, the
# host does, by asking the peer, and then this must be called again until it is true.
cdef bint come_after(
    Operation *operation, WaitStream *wait_stream, int rank, PeerEvent *event) noexcept nogil


cdef inline StreamOrder order_of(const IpcEventHandle *name) noexcept nogil:
    return StreamOrder(name.process, name.stream, name.place)
