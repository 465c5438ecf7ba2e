"""Contexts, and the streams and events that gpucomm keeps in each."""

from libc.stdint cimport int64_t
from libc.stdlib cimport calloc
from libc.string cimport memcpy

from gpucomm._base.threads cimport (
    atomic_load, atomic_store, pthread_atfork, pthread_mutex_lock, pthread_mutex_t,
    pthread_mutex_unlock,
)
from gpucomm._driver.table cimport (
    GC_CAPTURE_MODE_RELAXED, GC_EVENT_DISABLE_TIMING, GC_INVALID_DEVICE, GC_OUT_OF_MEMORY,
    GC_STREAM_LEGACY, GC_STREAM_NON_BLOCKING, GC_STREAM_PER_THREAD, GC_SUCCESS, cu, failed,
    gc_device, gc_result, gc_uuid,
)

cdef enum:
    MAX_DEVICES = 256
    MAX_IDLE_EVENTS = 1024
    KNOWN_BUFFERS = 256
    PUSHES_BETWEEN_LOOKS = 64

# What `enter` returns.
cdef enum:
    WAS_CURRENT
    PUSHED
    KEPT

# What `relax_capture` returns besides a mode.
cdef enum:
    NOTHING_TO_RESTORE = -1


cdef struct KnownBuffer:
    uint64_t id
    Context *context


cdef struct ThreadState:
    int relaxations
    bint may_stay_relaxed
    bint stays_relaxed
    Context *kept  # current, unless `pushes` is nonzero, until a relaxation ends
    int kept_users
    bint kept_was_pushed
    int pushes  # other than of `kept`, and not yet popped
    int pushes_before_looking
    KnownBuffer buffers[KNOWN_BUFFERS]


cdef extern from * nogil:
    """
    #define THREAD_LOCAL(model) ({ static __thread __typeof__(*(model)) value; &value; })
    """
    ThreadState *THREAD_LOCAL(ThreadState *model)


# Guards the lists below. Never held across a driver call, which may wait for the GPU.
cdef pthread_mutex_t lock
cdef Context *contexts = NULL
cdef Context *primaries[MAX_DEVICES]
cdef Context *inherited = NULL  # the part of `contexts` that belongs to a parent process
# False once any MPI call may run code that uses contexts, as an MPI given device addresses does.
cdef int64_t may_keep = True


cdef ThreadState *this_thread() noexcept nogil:
    return THREAD_LOCAL(<ThreadState *>NULL)


cdef gc_context pop_context() noexcept nogil:
    cdef gc_context popped = NULL
    # Once more, since the caller's next kernel would otherwise run in our context.
    if cu.context_pop(&popped) != GC_SUCCESS:
        cu.context_pop(&popped)
    return popped


cdef Context *find(gc_context handle, unsigned long long identity) noexcept nogil:
    cdef Context *context = contexts
    while context != inherited:
        if context.handle == handle and context.id == identity:
            return context
        context = context.next
    return NULL


cdef Context *context_from_handle(gc_context handle, Fault *fault) noexcept nogil:
    global contexts
    # A new context may get a destroyed one's handle, but never its id.
    cdef unsigned long long identity = 0
    if cu.context_id != NULL and failed(cu.context_id(handle, &identity), "cuCtxGetId", fault):
        return NULL
    pthread_mutex_lock(&lock)
    cdef Context *context = find(handle, identity)
    pthread_mutex_unlock(&lock)
    if context != NULL:
        return context

    cdef gc_device device = 0
    cdef gc_uuid uuid
    cdef uint64_t halves[2]
    if failed(cu.context_push(handle), "cuCtxPushCurrent", fault):
        return NULL
    cdef bint broken = failed(cu.context_device(&device), "cuCtxGetDevice", fault)
    pop_context()
    if broken or failed(cu.device_uuid(&uuid, device), "cuDeviceGetUuid", fault):
        return NULL
    memcpy(halves, uuid.bytes, sizeof(halves))

    pthread_mutex_lock(&lock)
    context = find(handle, identity)
    if context == NULL:
        context = <Context *>calloc(1, sizeof(Context))
        if context == NULL:
            failed(GC_OUT_OF_MEMORY, "calloc", fault)
        else:
            context.handle = handle
            context.id = identity
            context.device = device
            context.gpu = halves[0] * 0x9E3779B97F4A7C15ULL + halves[1]
            context.next = contexts
            contexts = context
    pthread_mutex_unlock(&lock)
    return context


cdef Context *primary_context(int device, Fault *fault) noexcept nogil:
    cdef gc_device handle = 0
    cdef gc_context retained = NULL
    if not 0 <= device < MAX_DEVICES:
        failed(GC_INVALID_DEVICE, "cuDeviceGet", fault)
        return NULL
    pthread_mutex_lock(&lock)
    cdef Context *context = primaries[device]
    pthread_mutex_unlock(&lock)
    if context != NULL and is_alive(context):
        return context
    if failed(cu.device_get(&handle, device), "cuDeviceGet", fault):
        return NULL
    # Retained for good: the last release would reset the device under the program's arrays.
    if failed(cu.primary_retain(&retained, handle), "cuDevicePrimaryCtxRetain", fault):
        return NULL
    context = context_from_handle(retained, fault)
    pthread_mutex_lock(&lock)
    primaries[device] = context
    pthread_mutex_unlock(&lock)
    return context


cdef Context *context_of_memory(const Memory *memory, Fault *fault) noexcept nogil:
    if memory.context == NULL:
        return primary_context(memory.device, fault)
    # An allocation ends with its context, and its id is never used again.
    cdef KnownBuffer *known = &this_thread().buffers[memory.buffer_id % KNOWN_BUFFERS]
    if (
        known.context == NULL or known.id != memory.buffer_id
        or known.context.handle != memory.context
    ):
        known[0] = KnownBuffer(memory.buffer_id, context_from_handle(memory.context, fault))
    return known.context


cdef Context *next_context(Context *context) noexcept nogil:
    pthread_mutex_lock(&lock)
    context = contexts if context == NULL else context.next
    pthread_mutex_unlock(&lock)
    return NULL if context == inherited else context


cdef bint is_alive(Context *context) noexcept nogil:
    cdef unsigned long long identity = 0
    if inherited != NULL and find(context.handle, context.id) != context:
        return False
    if cu.context_id == NULL:
        return True
    # Asked twice, since whatever a context that passes for dead holds is never released.
    if cu.context_id(context.handle, &identity) != GC_SUCCESS:
        if cu.context_id(context.handle, &identity) != GC_SUCCESS:
            return False
    return identity == context.id


cdef int push(Context *context, Fault *fault) noexcept nogil:
    return -1 if failed(cu.context_push(context.handle), "cuCtxPushCurrent", fault) else PUSHED


cdef int push_unless_current(Context *context, Fault *fault) noexcept nogil:
    cdef gc_context current = NULL
    if failed(cu.context_current(&current), "cuCtxGetCurrent", fault):
        return -1
    return WAS_CURRENT if current == context.handle else push(context, fault)


cdef void expect_foreign_code() noexcept nogil:
    atomic_store(&may_keep, False)


cdef void let_go(ThreadState *thread) noexcept nogil:
    cdef gc_context popped
    if thread.kept != NULL and thread.kept_was_pushed:
        # The pop tells what was current, which spares asking first.
        popped = pop_context()
        if popped != thread.kept.handle and popped != NULL:
            cu.context_push(popped)
            expect_foreign_code()
    thread.kept = NULL


cdef void let_go_of_context() noexcept nogil:
    cdef ThreadState *thread = this_thread()
    if thread.kept_users == thread.pushes == 0:
        let_go(thread)


cdef int confirm_kept(Context *context, Fault *fault) noexcept nogil:
    """Before making what the context keeps for good, in case unexpected code has switched away."""
    cdef ThreadState *thread = this_thread()
    if thread.kept != context or thread.pushes:
        return 0
    cdef int entered = push_unless_current(context, fault)
    if entered == PUSHED:
        thread.kept_was_pushed = True
        expect_foreign_code()
    return entered


cdef int keep(ThreadState *thread, Context *context, Fault *fault) noexcept nogil:
    cdef int entered
    let_go(thread)
    # A thread that had to push will most likely have to again, which makes looking a waste.
    if thread.pushes_before_looking:
        thread.pushes_before_looking -= 1
        entered = push(context, fault)
    else:
        entered = push_unless_current(context, fault)
        thread.pushes_before_looking = PUSHES_BETWEEN_LOOKS if entered == PUSHED else 0
    if entered >= 0:
        thread.kept, thread.kept_was_pushed = context, entered == PUSHED
    return entered


cdef int enter(Context *context, Fault *fault) noexcept nogil:
    cdef ThreadState *thread = this_thread()
    if not atomic_load(&may_keep):
        let_go_of_context()
    elif thread.relaxations and thread.pushes == 0:
        if thread.kept != context and thread.kept_users == 0 and keep(thread, context, fault) < 0:
            return -1
        if thread.kept == context:
            thread.kept_users += 1
            return KEPT
    cdef int entered = push_unless_current(context, fault)
    thread.pushes += entered == PUSHED
    return entered


cdef void leave(int entered) noexcept nogil:
    cdef ThreadState *thread = this_thread()
    if entered == PUSHED:
        thread.pushes -= 1
        pop_context()
    elif entered == KEPT:
        thread.kept_users -= 1
    if thread.relaxations == thread.kept_users == thread.pushes == 0:
        let_go(thread)


cdef int relax_capture() noexcept nogil:
    cdef ThreadState *thread = this_thread()
    cdef int mode = GC_CAPTURE_MODE_RELAXED
    thread.relaxations += 1
    if thread.relaxations > 1 or thread.stays_relaxed:
        return NOTHING_TO_RESTORE
    # The entry is NULL without a driver.
    if cu.exchange_capture_mode == NULL or cu.exchange_capture_mode(&mode) != GC_SUCCESS:
        return NOTHING_TO_RESTORE
    thread.stays_relaxed = thread.may_stay_relaxed
    return NOTHING_TO_RESTORE if thread.stays_relaxed else mode


cdef void never_restore_capture() noexcept nogil:
    this_thread().may_stay_relaxed = True


cdef void restore_capture(int mode) noexcept nogil:
    cdef ThreadState *thread = this_thread()
    thread.relaxations -= 1
    let_go_of_context()
    if mode != NOTHING_TO_RESTORE and cu.exchange_capture_mode(&mode) != GC_SUCCESS:
        cu.exchange_capture_mode(&mode)


cdef int release_in(
    Context *context, gc_result (*release)(gc_address) noexcept nogil, gc_address address,
) noexcept nogil:
    cdef Fault fault
    cdef int entered
    # After a fork or a reset the address may be someone else's.
    if not is_alive(context):
        return 0
    cdef int mode = relax_capture()
    cdef bint is_released = False
    # Nobody could act on an error here, so one more try is all that stands before a leak.
    for _ in range(2):
        entered = enter(context, &fault)
        is_released = entered >= 0 and release(address) == GC_SUCCESS
        leave(entered)
        if is_released:
            break
    restore_capture(mode)
    return 0 if is_released else -1


cdef int free_memory(Context *context, gc_address address) noexcept nogil:
    return release_in(context, cu.device_free, address)


cdef int close_mapping(Context *context, gc_address base) noexcept nogil:
    return release_in(context, cu.ipc_close_memory, base)


cdef gc_result unregister(gc_address address) noexcept nogil:
    return cu.host_unregister(<void *><size_t>address)


cdef int unregister_memory(Context *context, void *address) noexcept nogil:
    return release_in(context, unregister, <size_t>address)


cdef gc_stream internal_stream(Context *context, StreamRole role, Fault *fault) noexcept nogil:
    cdef gc_stream created = NULL
    pthread_mutex_lock(&lock)
    cdef gc_stream stream = context.streams[<int>role]
    pthread_mutex_unlock(&lock)
    if stream != NULL:
        return stream
    if confirm_kept(context, fault) < 0:
        return NULL
    if failed(cu.stream_create(&created, GC_STREAM_NON_BLOCKING), "cuStreamCreate", fault):
        return NULL
    pthread_mutex_lock(&lock)
    if context.streams[<int>role] == NULL:
        context.streams[<int>role] = created
    stream = context.streams[<int>role]
    pthread_mutex_unlock(&lock)
    if stream != created:
        cu.stream_destroy(created)
    return stream


cdef gc_event record_event(Context *context, gc_stream stream, Fault *fault) noexcept nogil:
    cdef gc_event event = NULL
    pthread_mutex_lock(&lock)
    if context.idle_event_count:
        context.idle_event_count -= 1
        event = context.idle_events[context.idle_event_count]
    pthread_mutex_unlock(&lock)
    if event == NULL:
        if confirm_kept(context, fault) < 0:
            return NULL
        if failed(cu.event_create(&event, GC_EVENT_DISABLE_TIMING), "cuEventCreate", fault):
            return NULL
    if failed(cu.event_record(event, stream), "cuEventRecord", fault):
        recycle_event(context, event)
        return NULL
    return event


cdef void recycle_event(Context *context, gc_event event) noexcept nogil:
    cdef Fault fault
    cdef int entered
    pthread_mutex_lock(&lock)
    if context.idle_events == NULL:
        context.idle_events = <gc_event *>calloc(MAX_IDLE_EVENTS, sizeof(gc_event))
    cdef bint kept = context.idle_events != NULL and context.idle_event_count < MAX_IDLE_EVENTS
    if kept:
        context.idle_events[context.idle_event_count] = event
        context.idle_event_count += 1
    pthread_mutex_unlock(&lock)
    if not kept:
        entered = enter(context, &fault)
        cu.event_destroy(event)
        leave(entered)


cdef Context *context_of_stream(Context *context, gc_stream stream, Fault *fault) noexcept nogil:
    cdef gc_context handle = NULL
    if stream == GC_STREAM_LEGACY or stream == GC_STREAM_PER_THREAD:
        return context
    if failed(cu.stream_context(stream, &handle), "cuStreamGetCtx", fault):
        return NULL
    return context if handle == context.handle else context_from_handle(handle, fault)


cdef int order_streams(
    Context *waiting, gc_stream later, Context *awaited, gc_stream earlier, Fault *fault,
) noexcept nogil:
    cdef int entered = enter(awaited, fault)
    cdef gc_event event = NULL if entered < 0 else record_event(awaited, earlier, fault)
    leave(entered)
    if event == NULL:
        return -1
    entered = enter(waiting, fault)
    cdef bint broken = entered < 0 or failed(
        cu.stream_wait_event(later, event, 0), "cuStreamWaitEvent", fault
    )
    leave(entered)
    recycle_event(awaited, event)
    return -1 if broken else 0


cdef void before_fork() noexcept nogil:
    pthread_mutex_lock(&lock)


cdef void after_fork_in_parent() noexcept nogil:
    pthread_mutex_unlock(&lock)


cdef void after_fork_in_child() noexcept nogil:
    global inherited
    inherited = contexts
    pthread_mutex_unlock(&lock)


pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child)
