from gpucomm._driver.context cimport Context, Lane
from gpucomm._driver.table cimport Fault, gc_event, gc_stream
from gpucomm._message.message cimport Buffer
from gpucomm._progress.operation cimport Operation


# A point in a stream. With no event, it has been passed.
cdef struct Marker:
    Context *context
    gc_event event


# Called from the user's thread, since stream handle 2 names another stream on any other.
# They return -1 if the operation has failed.

# Sets `operation.context`, and makes `buffer.stream` the one stream to come after: `view_stream`
# if there is one, which is then made to wait for the array's own.
cdef int bind_to_stream(Operation *operation, Buffer *buffer, gc_stream view_stream) noexcept nogil
# Marks the end of the work queued on the stream so far.
cdef int mark_stream(Operation *operation, gc_stream stream, Marker *marker) noexcept nogil
# 1 if work for the operation's context can be queued in the user's stream, and else 0.
cdef int stream_takes_work(Operation *operation, gc_stream stream) noexcept nogil
# Queues a download in the user's stream itself. Returns 0 if that stream cannot take it.
cdef int download_in_stream(
    Operation *operation, gc_stream stream, void *target, const void *source, size_t size,
    Marker *marker) noexcept nogil

# The rest is for any thread.

# Queues a copy in the direction that the lane names, and marks its end. A null stream means the
# lane's own. Returns -1, with nothing left running, on a fault.
cdef int start_copy(
    Context *context, Lane lane, gc_stream stream, void *target, const void *source, size_t size,
    Marker *marker, Fault *fault) noexcept nogil
# Marks the end of work that has just been queued in the stream, whose context must be current.
# Returns -1, with nothing left running, on a fault.
cdef int mark_work(Context *context, gc_stream stream, Marker *marker, Fault *fault) noexcept nogil
# True also when it failed, which fails the operation.
cdef bint has_passed(Operation *operation, Marker *marker) noexcept nogil
cdef void drop_marker(Marker *marker) noexcept nogil
