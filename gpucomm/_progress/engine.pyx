"""The progress engine: unfinished operations, advanced by whichever thread is waiting.

MPI's poll hook makes passes inside MPI's own waits. A progress thread covers the time that the
program spends elsewhere (MPICH does not poll in Barrier). It ticks, never spins, and parks when
idle. Below THREAD_MULTIPLE there is no such thread, and waiting calls do its work.
"""

cimport cython

from gpucomm._base.log cimport LOG_ERROR, log
from gpucomm._base.threads cimport (
    acquire, assert_held, atomic_add, atomic_exchange, atomic_load, atomic_publish, atomic_store,
    monotonic_seconds, pthread_cond_signal, pthread_cond_t, pthread_cond_wait, pthread_join,
    pthread_mutex_lock, pthread_mutex_t, pthread_mutex_unlock, pthread_self, pthread_t, release,
    sched_yield, start_thread, try_acquire, use_monotonic_clock, usleep, wait_until,
)
from gpucomm._driver.context cimport (
    enter, leave, never_restore_capture, relax_capture, restore_capture,
)
from gpucomm._driver.table cimport Fault
from gpucomm._driver.worker cimport await_workers, is_inside_pass, thread_in_pass
from gpucomm._mpi.table cimport mpi
from gpucomm._progress.communicator cimport release_communicator
from gpucomm._progress.operation cimport (
    FINISHED, MOVED, WAITING, defer_release, has_failed, keep_late_failure, release_operation,
)
from gpucomm._progress.trace cimport begin_activity, check_activity, end_activity, is_tracing

import bisect

from gpucomm._base.errors import GpucommError
from gpucomm._mpi import workarounds
from gpucomm._mpi.table import supports_cuda

cdef enum:
    PASSES_BEFORE_YIELDING = 256
    TICKS_BEFORE_PARKING = 100  # so that steady traffic pays no wake-up per message
    PASSES_PER_TICK = 64
    STEPS_PER_PASS = 6  # so that one long pipeline cannot starve the others

cdef double SECONDS_TO_WIND_DOWN = 0.5
cdef double SECONDS_BETWEEN_HOUSEKEEPING = 0.25
# Visits per second; one takes 0.1 to 0.3 microseconds. The progress thread's would hold up a
# program that is busy with calls of its own, so it then searches little.
cdef double WAITER_SEARCH_RATE = 2e6
cdef double THREAD_SEARCH_RATE = 3e5
cdef double DEFERENT_SEARCH_RATE = 1e4


# What a pass changes in its thread, and must put back.
cdef struct Setup:
    bint is_relaxed
    int capture_mode
    int entered


# Under the progress lock.
cdef int device_operations = 0
cdef int passed_requests = 0
cdef Context *passed_context = NULL
cdef bint stopped = False
cdef int64_t full_passes_begun = 0

# Guards the arrivals and the progress thread's parking. Nothing that can block is called while it
# is held.
cdef pthread_mutex_t side_lock
cdef pthread_cond_t wake_up
cdef Operation *arrivals = NULL
cdef int64_t has_arrivals = 0
cdef int64_t thread_is_parked = 0
cdef int64_t thread_must_stop = 0
cdef int64_t full_pass_is_wanted = 0
cdef int64_t program_is_calling = 0  # since the progress thread's last tick
cdef int64_t thread_is_working = 0  # set before it reads `pause_ends`, and read after a store
cdef int64_t pause_ends = 0  # in milliseconds; the latest of these two, which need the GIL
cdef list live_pauses = []  # their ends, sorted
cdef int64_t last_pause_ends = 0
cdef pthread_t progress_thread
cdef bint (*tick_callback)() noexcept nogil
cdef int64_t ticks_are_wanted = 0
cdef void (*housekeeping_callback)() noexcept nogil  # under the side lock
cdef unsigned tick_microseconds = 1000
cdef bint cancel_may_call_mpi = False
# About any buffer, which on a thread with no context may make one on GPU 0.
cdef bint mpi_asks_cuda = False
cdef bint has_thread = False
cdef double next_tick = 0, next_housekeeping = 0


cdef void register_operation(Operation *operation) noexcept nogil:
    atomic_add(&operation.references, 1)
    atomic_publish(&operation.polled_at, atomic_load(&passes))
    if is_tracing:
        begin_activity(&operation.activity)
    if operation.comm != NULL:
        atomic_add(&operation.comm.references, 1)
        atomic_add(&operation.comm.operations, 1)
    atomic_add(&active_operations, 1)


cdef void link(Operation *operation) noexcept nogil:
    global device_operations, passed_context
    enqueue(operation)
    device_operations += operation.context != NULL
    if mpi_asks_cuda and operation.context != NULL and not passed_requests:
        passed_context = operation.context


cdef void report_if_unheard(Operation *operation) noexcept nogil:
    cdef bint is_unheard = atomic_load(&operation.references) == 1 and not operation.is_abandoned
    if is_unheard or operation.is_unobserved:
        log(LOG_ERROR, "a transfer that nobody waits for failed: %s", operation.failure.text)
    if operation.comm != NULL:
        if operation.is_unobserved or is_unheard and operation.has_grequest:
            keep_late_failure(operation.comm, operation.failure.text)


cdef void leave_unobserved(Operation *operation) noexcept nogil:
    dequeue(operation)
    operation.is_unobserved = operation.polls_lazily = True
    enqueue(operation)


cdef void retire(Operation *operation) noexcept nogil:
    global device_operations
    dequeue(operation)
    device_operations -= operation.context != NULL
    if is_tracing:
        end_activity(&operation.activity)
    if has_failed(operation):
        report_if_unheard(operation)
    if operation.comm != NULL:
        atomic_add(&operation.comm.operations, -1)
        release_communicator(operation.comm)
    if operation.keep_alive != NULL:
        defer_release(operation)
    atomic_add(&active_operations, -1)
    if operation.has_grequest:
        mpi.grequest_complete(operation.grequest)
    atomic_publish(&operation.finished, 1)
    release_operation(operation)


cdef Progress advance(Operation *operation) noexcept nogil:
    operation.activity.obstacles = 0
    cdef Progress progress = operation.advance(operation)
    cdef Progress overall = progress
    cdef int steps = 1
    while progress == MOVED and steps < STEPS_PER_PASS:
        progress = operation.advance(operation)
        steps += 1
    if progress == FINISHED:
        retire(operation)
        return overall
    if overall == MOVED:
        mark_recent(operation)
    if is_tracing:
        check_activity(&operation.activity, overall == MOVED)
    return overall


cdef void submit(Operation *operation) noexcept nogil:
    global current_caller
    register_operation(operation)
    acquire(&progress_lock)
    current_caller = FROM_CALL
    atomic_publish(&thread_in_pass, pthread_self())
    link(operation)
    advance(operation)
    atomic_publish(&thread_in_pass, 0)
    release(&progress_lock)


cdef void submit_idle(Operation *operation) noexcept nogil:
    register_operation(operation)
    acquire(&progress_lock)
    link(operation)
    release(&progress_lock)


cdef void submit_later(Operation *operation) noexcept nogil:
    global arrivals
    register_operation(operation)
    pthread_mutex_lock(&side_lock)
    operation.next = arrivals
    arrivals = operation
    atomic_store(&has_arrivals, 1)
    pthread_mutex_unlock(&side_lock)


cdef void admit_arrivals() noexcept nogil:
    global arrivals
    cdef Operation *operation
    pthread_mutex_lock(&side_lock)
    while arrivals != NULL:
        operation, arrivals = arrivals, arrivals.next
        link(operation)
    atomic_store(&has_arrivals, 0)
    pthread_mutex_unlock(&side_lock)


cdef void count_passed_requests(Context *context, int change) noexcept nogil:
    global passed_context, passed_requests
    assert_held(&progress_lock)
    passed_context = context
    passed_requests += change


cdef inline void begin_pass(Setup *setup, Caller caller) noexcept nogil:
    global current_caller
    assert_held(&progress_lock)
    cdef Fault fault
    if atomic_load(&has_arrivals):
        admit_arrivals()
    # Even an event query would break a graph capture that another thread has begun.
    setup.is_relaxed = device_operations > 0 and caller != FROM_RELAXED_CALL
    setup.capture_mode = relax_capture() if setup.is_relaxed else 0
    # If the context is lost, MPI reports it.
    cdef bint needs_context = passed_requests or (
        mpi_asks_cuda and passed_context != NULL and pthread_self() == progress_thread
    )
    setup.entered = enter(passed_context, &fault) if needs_context else -1
    current_caller = caller
    atomic_publish(&thread_in_pass, pthread_self())


cdef inline void end_pass(const Setup *setup) noexcept nogil:
    atomic_publish(&thread_in_pass, 0)
    if setup.entered >= 0:
        leave(setup.entered)
    if setup.is_relaxed:
        restore_capture(setup.capture_mode)


cdef bint advance_with_parts(Operation *whole) noexcept nogil:
    # The whole goes first, since it passes a cancellation on to its parts.
    cdef bint moved = advance(whole) != WAITING
    cdef int index
    if atomic_load(&whole.finished):
        return True
    for index in range(2):
        if whole.parts[index] != NULL and not atomic_load(&whole.parts[index].finished):
            moved |= advance(whole.parts[index]) != WAITING
    if moved:
        mark_recent(whole)
    return moved


cdef bint run_pass(Caller caller, Operation *only, double search_rate) noexcept nogil:
    """Advances the one operation, or else all that are due."""
    global full_passes, full_passes_begun
    cdef bint moved = False
    cdef Setup setup
    begin_pass(&setup, caller)
    if only == NULL:
        if atomic_load(&full_pass_is_wanted) and atomic_exchange(&full_pass_is_wanted, 0):
            full_passes_begun += 1
            moved = visit_all(advance)
            full_passes = full_passes_begun
        else:
            moved = visit_due(advance, search_rate)
        atomic_publish(&passes, atomic_load(&passes) + 1)
    elif not atomic_load(&only.finished):
        atomic_publish(&program_is_calling, 1)
        moved = advance_with_parts(only)
    end_pass(&setup)
    return moved


cdef int64_t ask_for_full_pass() noexcept nogil:
    assert_held(&progress_lock)
    atomic_store(&full_pass_is_wanted, 1)
    return full_passes_begun + 1


cdef void run_as_pass(void (*callback)(void *) noexcept nogil, void *argument) noexcept nogil:
    cdef Setup setup
    acquire(&progress_lock)
    # Whoever finds none may take it that no control message is being read.
    atomic_add(&active_operations, 1)
    if not stopped:
        begin_pass(&setup, FROM_CALL)
        callback(argument)
        end_pass(&setup)
    atomic_add(&active_operations, -1)
    release(&progress_lock)


cdef inline bint try_pass(Caller caller, Operation *only, double search_rate) noexcept nogil:
    if atomic_load(&active_operations) == 0 or not try_acquire(&progress_lock):
        return False
    cdef bint moved = not stopped and run_pass(caller, only, search_rate)
    release(&progress_lock)
    return moved


cdef void tick_if_due() noexcept nogil:
    """In the progress thread's place. The thread level keeps other callers out."""
    global next_tick, next_housekeeping
    cdef double now = monotonic_seconds()
    if now < next_tick or is_inside_pass():
        return
    next_tick = now + 1e-6 * tick_microseconds
    cdef int capture_mode = relax_capture()
    run_tick_callback()
    if now >= next_housekeeping:
        next_housekeeping = now + SECONDS_BETWEEN_HOUSEKEEPING
        run_housekeeping()
    restore_capture(capture_mode)


cdef bint poll(Caller caller) noexcept nogil:
    if callers_tick and caller != FROM_INSIDE_MPI:
        tick_if_due()
    return try_pass(caller, NULL, WAITER_SEARCH_RATE)


cdef bint attend(Operation *operation, Caller caller) noexcept nogil:
    return operation.polls_lazily and has_many_lazy() and try_pass(caller, operation, 0)


cdef void advance_now(Operation *operation) noexcept nogil:
    acquire(&progress_lock)
    if not stopped:
        run_pass(FROM_CALL, operation, 0)
    release(&progress_lock)


cdef void advance_soon(Operation *operation) noexcept nogil:
    if not cancel_may_call_mpi or not try_acquire(&progress_lock):
        atomic_store(&full_pass_is_wanted, 1)
        return
    if not stopped:
        run_pass(FROM_INSIDE_MPI, operation, 0)
    release(&progress_lock)


cdef void spin(Caller caller, int *idle_passes) noexcept nogil:
    if poll(caller):
        idle_passes[0] = 0
    elif idle_passes[0] < PASSES_BEFORE_YIELDING:
        idle_passes[0] += 1
    else:
        sched_yield()


cdef void wait_for(Operation *operation, Caller caller) noexcept nogil:
    cdef int idle_passes = 0
    while not atomic_load(&operation.finished):
        if not attend(operation, caller):
            spin(caller, &idle_passes)


cdef int wait_native(Handle *request, Status *status) noexcept nogil:
    cdef int idle_passes = 0, done = 0, code
    while atomic_load(&active_operations):
        code = mpi.test(request, &done, status)
        if done or code != 0:
            return code
        spin(FROM_CALL, &idle_passes)
    return mpi.wait(request, status)


cdef int progress_hook() noexcept nogil:
    return poll(FROM_INSIDE_MPI)


cdef void wake_progress_thread() noexcept nogil:
    atomic_publish(&program_is_calling, 1)
    if atomic_load(&active_operations) and atomic_load(&thread_is_parked):
        pthread_mutex_lock(&side_lock)
        pthread_cond_signal(&wake_up)
        pthread_mutex_unlock(&side_lock)


cdef void set_tick_callback(bint (*callback)() noexcept nogil) noexcept nogil:
    global tick_callback
    tick_callback = callback


cdef void keep_ticking() noexcept nogil:
    if not atomic_load(&ticks_are_wanted):
        atomic_store(&ticks_are_wanted, 1)
        pthread_mutex_lock(&side_lock)
        pthread_cond_signal(&wake_up)
        pthread_mutex_unlock(&side_lock)


cdef void start_housekeeping(void (*callback)() noexcept nogil) noexcept nogil:
    global housekeeping_callback, callers_tick
    pthread_mutex_lock(&side_lock)
    if housekeeping_callback == NULL:
        housekeeping_callback, callers_tick = callback, not has_thread
        atomic_add(&active_operations, callers_tick)
        pthread_cond_signal(&wake_up)
    pthread_mutex_unlock(&side_lock)


cdef void run_housekeeping() noexcept nogil:
    pthread_mutex_lock(&side_lock)
    callback = housekeeping_callback
    pthread_mutex_unlock(&side_lock)
    if callback != NULL:
        callback()


cdef bint has_work() noexcept nogil:
    return atomic_load(&active_operations) or atomic_load(&ticks_are_wanted)


cdef bint run_tick_callback() noexcept nogil:
    # Cleared first, so that what the callback misses asks anew.
    cdef bint was_wanted = atomic_exchange(&ticks_are_wanted, 0)
    return tick_callback != NULL and tick_callback() or was_wanted


cdef void park(double housekeeping_is_due) noexcept nogil:
    # The flag is set before the count is read, and `wake_progress_thread` reads them the other way
    # round.
    pthread_mutex_lock(&side_lock)
    atomic_store(&thread_is_parked, 1)
    while not has_work() and not atomic_load(&thread_must_stop):
        if housekeeping_callback == NULL:
            pthread_cond_wait(&wake_up, &side_lock)
        elif monotonic_seconds() < housekeeping_is_due:
            wait_until(&wake_up, &side_lock, housekeeping_is_due)
        else:
            break
    atomic_store(&thread_is_parked, 0)
    pthread_mutex_unlock(&side_lock)


cdef inline bint is_paused() noexcept nogil:
    cdef int64_t ends = atomic_load(&pause_ends)
    return ends and not atomic_load(&thread_must_stop) and 1000 * monotonic_seconds() < ends


cdef void begin_last_pause(double seconds) noexcept nogil:
    global last_pause_ends
    last_pause_ends = <int64_t>(1000 * (monotonic_seconds() + seconds))
    atomic_store(&pause_ends, max(last_pause_ends, atomic_load(&pause_ends)))


cdef void await_pause() noexcept nogil:
    while atomic_load(&thread_is_working) and is_paused():
        usleep(100)


@cython.final
cdef class ProgressPause:
    """Keeps the progress thread out of MPI while it lives, but for no longer than `seconds`: a peer
    may need this rank's progress."""

    cdef int64_t ends

    def __cinit__(self, double seconds):
        cdef int64_t ends = <int64_t>(1000 * (monotonic_seconds() + seconds))
        bisect.insort(live_pauses, ends)
        self.ends = ends
        atomic_store(&pause_ends, max(ends, atomic_load(&pause_ends)))
        with nogil:
            await_pause()

    def __dealloc__(self):
        if self.ends and live_pauses is not None:
            live_pauses.remove(self.ends)
            atomic_store(&pause_ends, max(last_pause_ends, live_pauses[-1] if live_pauses else 0))


cdef void wait_out_pause() noexcept nogil:
    atomic_store(&thread_is_working, 1)
    while is_paused():
        atomic_store(&thread_is_working, 0)
        usleep(tick_microseconds)
        atomic_store(&thread_is_working, 1)


cdef void *run_progress_thread(void *_unused) noexcept nogil:
    cdef int idle_ticks = TICKS_BEFORE_PARKING, count
    cdef int64_t passes_before
    cdef double rate, housekeeping_is_due = 0
    never_restore_capture()
    wait_out_pause()
    while not atomic_load(&thread_must_stop):
        idle_ticks = 0 if run_tick_callback() or has_work() else idle_ticks + 1
        if idle_ticks > TICKS_BEFORE_PARKING:
            idle_ticks = TICKS_BEFORE_PARKING
            atomic_store(&thread_is_working, 0)
            park(housekeeping_is_due)
        wait_out_pause()
        if monotonic_seconds() >= housekeeping_is_due:
            run_housekeeping()
            housekeeping_is_due = monotonic_seconds() + SECONDS_BETWEEN_HOUSEKEEPING
        passes_before = atomic_load(&passes)
        atomic_store(&program_is_calling, 0)
        atomic_store(&thread_is_working, 0)
        usleep(tick_microseconds)
        wait_out_pause()
        # A thread that is already making passes is better left alone.
        if atomic_exchange(&thread_is_wanted, 0) or atomic_load(&passes) == passes_before:
            count = 0
            rate = DEFERENT_SEARCH_RATE if atomic_load(&program_is_calling) else THREAD_SEARCH_RATE
            while count < PASSES_PER_TICK and try_pass(FROM_CALL, NULL, rate):
                count += 1
    atomic_store(&thread_is_working, 0)
    return NULL


cdef int start_progress_thread() except -1:
    global tick_microseconds
    if mpi.progress_register == NULL and mpi.polled_grequest_start == NULL:
        tick_microseconds = 100
    use_monotonic_clock(&wake_up)
    cdef int code = start_thread(&progress_thread, run_progress_thread)
    if code != 0:
        raise GpucommError(f"cannot start the progress thread: error {code}")
    return 0


cdef int start_engine(bint may_use_threads) except -1:
    global cancel_may_call_mpi, mpi_asks_cuda, has_thread
    has_thread = may_use_threads
    mpi_asks_cuda = supports_cuda()
    cancel_may_call_mpi = not (may_use_threads and workarounds.CANCEL_CALLBACK_MAY_NOT_CALL_MPI)
    if may_use_threads:
        start_progress_thread()
    else:
        atomic_store(&thread_must_stop, 1)
    if mpi.progress_register != NULL:
        mpi.progress_register(progress_hook)
    return 0


cdef void stop_progress_thread() noexcept nogil:
    if atomic_exchange(&thread_must_stop, 1):
        return
    pthread_mutex_lock(&side_lock)
    pthread_cond_signal(&wake_up)
    pthread_mutex_unlock(&side_lock)
    pthread_join(progress_thread, NULL)


cdef Progress ask_to_cancel(Operation *operation) noexcept nogil:
    atomic_store(&operation.cancel_wanted, 1)
    return MOVED


cdef void stop_engine() noexcept nogil:
    global stopped, callers_tick
    atomic_add(&active_operations, -callers_tick)
    callers_tick = False
    cdef double deadline = monotonic_seconds() + SECONDS_TO_WIND_DOWN
    acquire(&progress_lock)
    visit_all(ask_to_cancel)
    release(&progress_lock)
    while atomic_load(&active_operations) and monotonic_seconds() < deadline:
        if not poll(FROM_CALL):
            usleep(100)
    acquire(&progress_lock)
    stopped = True
    release(&progress_lock)
    await_workers()
    if mpi.progress_unregister != NULL:
        mpi.progress_unregister(progress_hook)


# The unfinished operations, and which of them a pass looks at.
#
# A program may leave thousands of requests open, and a look at one costs a call into MPI. So once
# the lazily polled operations are many, a pass visits only the oldest, those that last moved or got
# a control message, and the next few of a search that goes round them all. Every other one is
# visited at every pass.

# A visit that finds something to do is not counted against these.
cdef enum:
    OLDEST_VISITS = 4
    SEARCH_VISITS = 4
    RECENT_COUNT = 16
    MANY = OLDEST_VISITS + SEARCH_VISITS + RECENT_COUNT

# However slowly the callers would search: a sender gives up on a receive that does not answer.
cdef double FEWEST_LAPS_PER_SECOND = 2


cdef struct Queue:
    Operation *first
    Operation *last
    int64_t length


cdef Queue every_pass, lazy
cdef Operation *recent[RECENT_COUNT]
cdef int next_recent_index = 0
cdef Operation *search_position = NULL
# A lap ends by count, since operations may join the queue faster than the search goes along it.
cdef int64_t visits_left_in_lap = 0
cdef double last_pass = 0


cdef void enqueue(Operation *operation) noexcept nogil:
    assert_held(&progress_lock)
    cdef Queue *queue = &lazy if operation.polls_lazily else &every_pass
    operation.previous, operation.next = queue.last, NULL
    if queue.last == NULL:
        queue.first = operation
    else:
        queue.last.next = operation
    queue.last = operation
    queue.length += 1
    mark_recent(operation)


cdef void dequeue(Operation *operation) noexcept nogil:
    global search_position
    assert_held(&progress_lock)
    cdef Queue *queue = &lazy if operation.polls_lazily else &every_pass
    if operation.previous == NULL:
        queue.first = operation.next
    else:
        operation.previous.next = operation.next
    if operation.next == NULL:
        queue.last = operation.previous
    else:
        operation.next.previous = operation.previous
    queue.length -= 1
    if search_position == operation:
        search_position = operation.next
    if recent[operation.recent_index] == operation:
        recent[operation.recent_index] = NULL


cdef void mark_recent(Operation *operation) noexcept nogil:
    global next_recent_index
    assert_held(&progress_lock)
    if operation.polls_lazily and recent[operation.recent_index] != operation:
        operation.recent_index = next_recent_index
        recent[next_recent_index] = operation
        next_recent_index = (next_recent_index + 1) % RECENT_COUNT


cdef void poll_every_pass(Operation *operation) noexcept nogil:
    assert_held(&progress_lock)
    if operation.polls_lazily and not atomic_load(&operation.finished):
        dequeue(operation)
        operation.polls_lazily = False
        enqueue(operation)


cdef bint has_many_lazy() noexcept nogil:
    """Whether a pass now leaves some lazily polled operations out. Without the lock, this is a
    hint."""
    return lazy.length > MANY


cdef bint visit_oldest(Queue *queue, int64_t idle_visits, Visit visit) noexcept nogil:
    cdef bint moved = False
    cdef Operation *operation
    cdef Operation *position = queue.first
    while position != NULL and idle_visits > 0:
        operation, position = position, position.next
        if visit(operation) == WAITING:
            idle_visits -= 1
        else:
            moved = True
    return moved


cdef bint search_lazy(int64_t idle_visits, Visit visit) noexcept nogil:
    global search_position, visits_left_in_lap
    cdef bint moved = False
    cdef Operation *operation
    if search_position == NULL or visits_left_in_lap == 0:
        search_position, visits_left_in_lap = lazy.first, lazy.length
    while search_position != NULL and visits_left_in_lap > 0 and idle_visits > 0:
        operation, search_position = search_position, search_position.next
        visits_left_in_lap -= 1
        if visit(operation) == WAITING:
            idle_visits -= 1
        else:
            moved = True
    return moved


cdef bint visit_all(Visit visit) noexcept nogil:
    """`visit` may dequeue its own operation, and no other. True if any visit was not WAITING."""
    cdef bint moved = visit_oldest(&every_pass, every_pass.length, visit)
    return visit_oldest(&lazy, lazy.length, visit) or moved


cdef bint visit_due(Visit visit, double rate) noexcept nogil:
    """The same for those that are due. `rate` is how many visits to spend on searching the lazily
    polled, for each second since the last pass."""
    global last_pass
    cdef int index
    if not has_many_lazy():
        return visit_all(visit)
    rate = max(rate, FEWEST_LAPS_PER_SECOND * lazy.length)
    # A caller that comes seldom searches further, so the time to find an operation has a bound.
    cdef double earned = min((monotonic_seconds() - last_pass) * rate, <double>lazy.length)
    cdef bint moved = visit_oldest(&every_pass, every_pass.length, visit)
    moved |= visit_oldest(&lazy, OLDEST_VISITS, visit)
    for index in range(RECENT_COUNT):
        if recent[index] != NULL:
            moved |= visit(recent[index]) != WAITING
    moved |= search_lazy(SEARCH_VISITS + <int64_t>earned, visit)
    last_pass = monotonic_seconds()
    return moved
