from libc.stdint cimport int64_t, uint64_t

from gpucomm._driver.pointer cimport Memory
from gpucomm._driver.table cimport Fault, gc_address, gc_context, gc_event, gc_stream


cdef enum StreamRole:
    DOWNLOAD_STREAM
    UPLOAD_STREAM
    DEVICE_STREAM
    STREAM_ROLES


# What the layers above keep for a context. Each is NULL until its user fills it, under its own
# lock.
cdef enum ContextSlot:
    BOUNCE_RING
    CHECK_PATTERN
    CHECKED_PATHS
    IPC_EVENTS
    KERNELS
    SEND_RING
    WAIT_STREAMS
    CONTEXT_SLOTS


# What gpucomm keeps for one CUDA context. Never freed, so a pointer to it stays valid.
cdef struct Context:
    gc_context handle
    unsigned long long id
    int device
    uint64_t gpu  # from its UUID, and so the same in every process
    gc_stream streams[<int>STREAM_ROLES]
    gc_event *idle_events
    int idle_event_count
    int64_t busy_streams  # atomic; nonzero while a stream communicator has work in one
    void *slots[<int>CONTEXT_SLOTS]
    Context *next


# Everything here is safe on any thread without the GIL. NULL or -1 means that `fault` is set.

cdef Context *context_from_handle(gc_context handle, Fault *fault) noexcept nogil
# Creates the primary context if need be: only for a device that the program uses.
cdef Context *primary_context(int device, Fault *fault) noexcept nogil
cdef Context *context_of_memory(const Memory *memory, Fault *fault) noexcept nogil
# An event can be recorded only in its own context's streams. The default ones are `context`'s.
cdef Context *context_of_stream(Context *context, gc_stream stream, Fault *fault) noexcept nogil
# Goes through those of this process, from NULL to NULL.
cdef Context *next_context(Context *context) noexcept nogil
# False once the context was destroyed or reset, or the process forked or is exiting.
cdef bint is_alive(Context *context) noexcept nogil

# Makes the context current. Pass the result, unless it is -1, to `leave`.
cdef int enter(Context *context, Fault *fault) noexcept nogil
cdef void leave(int entered) noexcept nogil

# Lets this thread allocate while another captures a graph. Pass the result to `restore_capture`.
# In between, `leave` may put off its work, so that a message enters its context only once. So no
# code that depends on the thread's context, or changes it, may run there without `enter`.
cdef int relax_capture() noexcept nogil
cdef void restore_capture(int mode) noexcept nogil
# Does that work now, unless the thread is inside an `enter`. Call before code that is not ours.
cdef void let_go_of_context() noexcept nogil
# For a thread of gpucomm's own, whose polls then cost no calls but their queries.
cdef void never_restore_capture() noexcept nogil
# Says that from now on any MPI call, on any thread, may run such code. `leave` then puts nothing
# off and every `enter` checks, which costs a message a few more driver calls.
cdef void expect_foreign_code() noexcept nogil

# These give up a resource of the context's, which may wait for the GPU. They fail if the driver
# refuses twice. A context that is not alive has taken its resources with it.
cdef int free_memory(Context *context, gc_address address) noexcept nogil
cdef int close_mapping(Context *context, gc_address base) noexcept nogil
cdef int unregister_memory(Context *context, void *address) noexcept nogil

# These two need the context to be current.
# An internal stream is non-blocking, and must never wait for a user's stream, since all share it.
cdef gc_stream internal_stream(Context *context, StreamRole role, Fault *fault) noexcept nogil
# A pooled event, recorded on the stream. Give it back with `recycle_event`.
cdef gc_event record_event(Context *context, gc_stream stream, Fault *fault) noexcept nogil
cdef void recycle_event(Context *context, gc_event event) noexcept nogil

# Makes `later`, a stream of `waiting`, wait for what is now queued in `earlier`, one of `awaited`.
cdef int order_streams(
    Context *waiting, gc_stream later, Context *awaited, gc_stream earlier, Fault *fault
) noexcept nogil
