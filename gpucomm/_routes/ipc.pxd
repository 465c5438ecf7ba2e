from libc.stdint cimport int64_t, uint64_t

from gpucomm._driver.context cimport Context
from gpucomm._driver.table cimport gc_event, gc_stream
from gpucomm._progress.wire cimport SignalName


# A place in a user's stream. Work at a later place comes after it in any case, so one relay can
# take both without making anything wait for more.
cdef struct StreamOrder:
    uint64_t process  # that has the stream, if the relay copies; zero if it only signals
    uint64_t stream
    int64_t place


cdef struct Relay:
    gc_stream stream
    int users
    StreamOrder latest


# A wait binds to an event's latest record, so a signal is returned only once the peer has waited.
cdef struct Signal:
    gc_event event
    SignalName name
    Signal *next


# On the user's thread: the end of the work queued so far.
cdef StreamOrder place_in_stream(gc_stream stream, const Context *context) noexcept nogil

# The rest needs the engine's lock. On NULL the reason is counted, and the caller waits on the host.

# A stream that now waits for both events, of which either may be null.
cdef Relay *take_relay(
    Context *context, StreamOrder order, gc_event first, gc_event second) noexcept nogil
cdef void return_relay(Relay *relay) noexcept nogil
cdef Signal *record_signal(Context *context, Relay *relay) noexcept nogil
cdef void return_signal(Context *context, Signal *signal) noexcept nogil
# A peer's signal. It stays open for the life of the process, as the peer's original does.
cdef gc_event open_signal(Context *context, const SignalName *name) noexcept nogil
