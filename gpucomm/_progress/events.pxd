from libc.stdint cimport int64_t, uint64_t

from gpucomm._driver.context cimport Context, StreamRole
from gpucomm._driver.table cimport Fault, gc_event, gc_stream
from gpucomm._message.buffer cimport Buffer
from gpucomm._progress.operation cimport Operation


# A point in a stream. With no event, it has been passed.
cdef struct Event:
    Context *context
    gc_event handle


# A place in a user's stream. Work at a later place comes after it in any case, so one wait stream
# can take both without making anything wait for more.
cdef struct StreamOrder:
    uint64_t process  # zero for this one
    uint64_t stream
    int64_t place


# Called from the user's thread, since stream handle 2 names another stream on any other.
# They return -1 if the operation has failed.

# Sets `operation.context`, and makes `buffer.stream` the one stream to come after: `view_stream`
# if there is one, which is then made to wait for the array's own.
cdef int bind_to_stream(Operation *operation, Buffer *buffer, gc_stream view_stream) noexcept nogil
# Marks the end of the work queued on the stream so far.
cdef int record_ready_event(Operation *operation, gc_stream stream, Event *event) noexcept nogil
# 1 if work for the operation's context can be queued in the user's stream, and else 0.
cdef int stream_takes_work(Operation *operation, gc_stream stream) noexcept nogil
# Queues a download in the user's stream itself. Returns 0 if that stream cannot take it.
cdef int download_in_stream(
    Operation *operation, gc_stream stream, void *target, const void *source, size_t size,
    Event *event) noexcept nogil

# Whether a device buffer's stream is known to be idle.
cdef bint has_no_work(const Buffer *buffer) noexcept nogil

# The end of the work queued so far.
cdef StreamOrder place_in_stream(gc_stream stream, const Context *context) noexcept nogil

# The rest is for any thread.

# Queues a copy in the direction that the role names, and marks its end. A null stream means the
# internal one. With `source_context`, this context's GPU needs no access to the source. Returns -1,
# with nothing left running, on a fault.
cdef int start_copy(
    Context *context, StreamRole role, gc_stream stream, void *target, const void *source,
    size_t size, Event *event, Fault *fault, Context *source_context=*) noexcept nogil
# Marks the end of work that has just been queued in the stream, whose context must be current.
# Returns -1, with nothing left running, on a fault.
cdef int record_done_event(
    Context *context, gc_stream stream, Event *event, Fault *fault) noexcept nogil
# True also when it failed, which fails the operation.
cdef bint is_complete(Operation *operation, Event *event) noexcept nogil
cdef void release_event(Event *event) noexcept nogil
