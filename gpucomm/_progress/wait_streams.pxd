from gpucomm._driver.context cimport Context
from gpucomm._driver.table cimport Fault, gc_event, gc_stream
from gpucomm._progress.events cimport Event, StreamOrder


cdef struct WaitStream:
    gc_stream stream
    Context *context
    int reservations  # by users that will queue more on it in a later pass
    StreamOrder latest[2]


# All need the progress lock. After a failure `stats` says why the host waits.

# One for work that comes after those two places, either of which may be all zero. NULL if there is
# none.
cdef WaitStream *take_wait_stream(
    Context *context, StreamOrder first, StreamOrder second) noexcept nogil
# True also for a null event.
cdef bint make_wait(WaitStream *wait_stream, gc_event event) noexcept nogil
# Marks the end of its work so far.
cdef bint mark_end(WaitStream *wait_stream, Event *event) noexcept nogil
cdef void count_host_wait(const Fault *fault) noexcept nogil
