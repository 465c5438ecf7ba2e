"""The progress engine: unfinished operations, advanced by whichever thread is waiting.

MPI's poll hook turns it inside MPI's own waits. A helper thread covers the time that the program
spends elsewhere (MPICH does not poll in Barrier). It ticks, never spins, and parks when idle.
"""

from gpucomm._base.log cimport LOG_ERROR, log
from gpucomm._base.threads cimport (
    acquire, atomic_add, atomic_exchange, atomic_load, atomic_publish, atomic_store,
    monotonic_seconds, pthread_cond_signal, pthread_cond_t, pthread_cond_wait, pthread_join,
    pthread_mutex_lock, pthread_mutex_t, pthread_mutex_unlock, pthread_self, pthread_t, release,
    sched_yield, start_thread, try_acquire, use_monotonic_clock, usleep, wait_until,
)
from gpucomm._driver.context cimport (
    enter, leave, never_restore_capture, relax_capture, restore_capture,
)
from gpucomm._driver.table cimport Fault
from gpucomm._mpi.table cimport mpi, thread_in_pass
from gpucomm._progress.active_queue cimport (
    enrol, is_crowded, keep_in_view, strike_off, visit_all, visit_due,
)
from gpucomm._progress.communicator cimport keep_late_failure, release_channel
from gpucomm._progress.keep_alive cimport disown
from gpucomm._progress.operation cimport (
    FINISHED, MOVED, WAITING, Progress, has_failed, release_operation,
)
from gpucomm._progress.trace cimport begin_activity, check_activity, end_activity, is_tracing

from mpi4py import MPI

from gpucomm._base.errors import GpucommError
from gpucomm._mpi.table import supports_cuda

cdef enum:
    TURNS_BEFORE_YIELDING = 256
    TICKS_BEFORE_PARKING = 100  # so that steady traffic pays no wake-up per message
    SWEEPS_PER_TICK = 64
    STEPS_PER_SWEEP = 6  # so that one long pipeline cannot starve the others

cdef double SECONDS_TO_WIND_DOWN = 0.5
cdef double SECONDS_BETWEEN_HOUSEKEEPING = 0.25
# Visits per second; one takes 0.1 to 0.3 microseconds. The helper's would hold up a program that is
# busy with calls of its own, so it then searches little.
cdef double WAITER_SEARCH_RATE = 2e6
cdef double HELPER_SEARCH_RATE = 3e5
cdef double DEFERENT_SEARCH_RATE = 1e4


# What a turn changes in its thread, and must put back.
cdef struct Setup:
    bint is_relaxed
    int capture_mode
    int entered


# Under the engine's lock.
cdef int device_operations = 0
cdef int passed_requests = 0
cdef Context *passed_context = NULL
cdef bint stopped = False
cdef int64_t full_rounds_begun = 0

# Guards the arrivals and the helper's parking. Nothing that can block is called while it is held.
cdef pthread_mutex_t side_lock
cdef pthread_cond_t wake_up
cdef Operation *arrivals = NULL
cdef int64_t has_arrivals = 0
cdef int64_t helper_is_parked = 0
cdef int64_t helper_must_stop = 0
cdef int64_t full_round_is_wanted = 0
cdef int64_t program_is_calling = 0  # since the helper's last tick
cdef int64_t helper_is_working = 0  # set before it reads `pauses`, and read after that is raised
cdef int64_t pauses = 0
cdef int64_t pause_ends = 0  # in milliseconds
cdef pthread_t helper
cdef bint (*tick_callback)() noexcept nogil
cdef int64_t ticks_are_wanted = 0
cdef void (*keep_house)() noexcept nogil  # under the side lock
cdef unsigned tick_microseconds = 1000
cdef bint cancel_may_call_mpi = False
# About any buffer, which on a thread with no context may make one on GPU 0.
cdef bint mpi_asks_cuda = False


cdef void enlist(Operation *operation) noexcept nogil:
    atomic_add(&operation.references, 1)
    atomic_publish(&operation.polled_at, atomic_load(&sweeps))
    if is_tracing:
        begin_activity(&operation.activity)
    if operation.channel != NULL:
        atomic_add(&operation.channel.references, 1)
        atomic_add(&operation.channel.operations, 1)
    atomic_add(&active_operations, 1)


cdef void link(Operation *operation) noexcept nogil:
    global device_operations, passed_context
    enrol(operation)
    device_operations += operation.context != NULL
    if mpi_asks_cuda and operation.context != NULL and not passed_requests:
        passed_context = operation.context


cdef void report_if_unheard(Operation *operation) noexcept nogil:
    cdef bint is_unheard = atomic_load(&operation.references) == 1 and not operation.is_abandoned
    if is_unheard or operation.is_unobserved:
        log(LOG_ERROR, "a transfer that nobody waits for failed: %s", operation.failure.text)
    if operation.channel != NULL:
        if operation.is_unobserved or is_unheard and operation.has_grequest:
            keep_late_failure(operation.channel, operation.failure.text)


cdef void leave_unobserved(Operation *operation) noexcept nogil:
    strike_off(operation)
    operation.is_unobserved = operation.is_patient = True
    enrol(operation)


cdef void retire(Operation *operation) noexcept nogil:
    global device_operations
    strike_off(operation)
    device_operations -= operation.context != NULL
    if is_tracing:
        end_activity(&operation.activity)
    if has_failed(operation):
        report_if_unheard(operation)
    if operation.channel != NULL:
        atomic_add(&operation.channel.operations, -1)
        release_channel(operation.channel)
    if operation.owner != NULL:
        disown(operation)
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
    while progress == MOVED and steps < STEPS_PER_SWEEP:
        progress = operation.advance(operation)
        steps += 1
    if progress == FINISHED:
        retire(operation)
        return overall
    if overall == MOVED:
        keep_in_view(operation)
    if is_tracing:
        check_activity(&operation.activity, overall == MOVED)
    return overall


cdef void submit(Operation *operation) noexcept nogil:
    global current_caller
    enlist(operation)
    acquire(&engine_lock)
    current_caller = FROM_CALL
    atomic_publish(&thread_in_pass, pthread_self())
    link(operation)
    advance(operation)
    atomic_publish(&thread_in_pass, 0)
    release(&engine_lock)


cdef void submit_idle(Operation *operation) noexcept nogil:
    enlist(operation)
    acquire(&engine_lock)
    link(operation)
    release(&engine_lock)


cdef void submit_later(Operation *operation) noexcept nogil:
    global arrivals
    enlist(operation)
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
    passed_context = context
    passed_requests += change


cdef inline void begin_turn(Setup *setup, Caller caller) noexcept nogil:
    global current_caller
    cdef Fault fault
    if atomic_load(&has_arrivals):
        admit_arrivals()
    # Even an event query would break a graph capture that another thread has begun.
    setup.is_relaxed = device_operations > 0 and caller != FROM_RELAXED_CALL
    setup.capture_mode = relax_capture() if setup.is_relaxed else 0
    # If the context is lost, MPI reports it.
    cdef bint needs_context = passed_requests or (
        mpi_asks_cuda and passed_context != NULL and pthread_self() == helper
    )
    setup.entered = enter(passed_context, &fault) if needs_context else -1
    current_caller = caller
    atomic_publish(&thread_in_pass, pthread_self())


cdef inline void end_turn(const Setup *setup) noexcept nogil:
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
        keep_in_view(whole)
    return moved


cdef bint turn(Caller caller, Operation *only, double search_rate) noexcept nogil:
    """Advances the one operation, or else all that are due."""
    global full_rounds, full_rounds_begun
    cdef bint moved = False
    cdef Setup setup
    begin_turn(&setup, caller)
    if only == NULL:
        if atomic_load(&full_round_is_wanted) and atomic_exchange(&full_round_is_wanted, 0):
            full_rounds_begun += 1
            moved = visit_all(advance)
            full_rounds = full_rounds_begun
        else:
            moved = visit_due(advance, search_rate)
        atomic_publish(&sweeps, atomic_load(&sweeps) + 1)
    elif not atomic_load(&only.finished):
        atomic_publish(&program_is_calling, 1)
        moved = advance_with_parts(only)
    end_turn(&setup)
    return moved


cdef int64_t ask_for_full_round() noexcept nogil:
    atomic_store(&full_round_is_wanted, 1)
    return full_rounds_begun + 1


cdef void run_as_turn(void (*callback)(void *) noexcept nogil, void *argument) noexcept nogil:
    cdef Setup setup
    acquire(&engine_lock)
    atomic_add(&active_operations, 1)  # whoever finds none may take it that no note is being read
    if not stopped:
        begin_turn(&setup, FROM_CALL)
        callback(argument)
        end_turn(&setup)
    atomic_add(&active_operations, -1)
    release(&engine_lock)


cdef inline bint try_turn(Caller caller, Operation *only, double search_rate) noexcept nogil:
    if atomic_load(&active_operations) == 0 or not try_acquire(&engine_lock):
        return False
    cdef bint moved = not stopped and turn(caller, only, search_rate)
    release(&engine_lock)
    return moved


cdef bint poll(Caller caller) noexcept nogil:
    return try_turn(caller, NULL, WAITER_SEARCH_RATE)


cdef bint attend(Operation *operation, Caller caller) noexcept nogil:
    return operation.is_patient and is_crowded() and try_turn(caller, operation, 0)


cdef void advance_now(Operation *operation) noexcept nogil:
    acquire(&engine_lock)
    if not stopped:
        turn(FROM_CALL, operation, 0)
    release(&engine_lock)


cdef void advance_soon(Operation *operation) noexcept nogil:
    if not cancel_may_call_mpi or not try_acquire(&engine_lock):
        atomic_store(&full_round_is_wanted, 1)
        return
    if not stopped:
        turn(FROM_INSIDE_MPI, operation, 0)
    release(&engine_lock)


cdef void spin(Caller caller, int *idle_turns) noexcept nogil:
    if poll(caller):
        idle_turns[0] = 0
    elif idle_turns[0] < TURNS_BEFORE_YIELDING:
        idle_turns[0] += 1
    else:
        sched_yield()


cdef void wait_for(Operation *operation, Caller caller) noexcept nogil:
    cdef int idle_turns = 0
    while not atomic_load(&operation.finished):
        if not attend(operation, caller):
            spin(caller, &idle_turns)


cdef int wait_native(Handle *request, Status *status) noexcept nogil:
    cdef int idle_turns = 0, done = 0, code
    while atomic_load(&active_operations):
        code = mpi.test(request, &done, status)
        if done or code != 0:
            return code
        spin(FROM_CALL, &idle_turns)
    return mpi.wait(request, status)


cdef int progress_hook() noexcept nogil:
    return poll(FROM_INSIDE_MPI)


cdef void wake_helper() noexcept nogil:
    atomic_publish(&program_is_calling, 1)
    if atomic_load(&active_operations) and atomic_load(&helper_is_parked):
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
    global keep_house
    pthread_mutex_lock(&side_lock)
    if keep_house == NULL:
        keep_house = callback
        pthread_cond_signal(&wake_up)
    pthread_mutex_unlock(&side_lock)


cdef void run_housekeeping() noexcept nogil:
    pthread_mutex_lock(&side_lock)
    callback = keep_house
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
    # The flag is set before the count is read, and `wake_helper` reads them the other way round.
    pthread_mutex_lock(&side_lock)
    atomic_store(&helper_is_parked, 1)
    while not has_work() and not atomic_load(&helper_must_stop):
        if keep_house == NULL:
            pthread_cond_wait(&wake_up, &side_lock)
        elif monotonic_seconds() < housekeeping_is_due:
            wait_until(&wake_up, &side_lock, housekeeping_is_due)
        else:
            break
    atomic_store(&helper_is_parked, 0)
    pthread_mutex_unlock(&side_lock)


cdef inline bint is_paused() noexcept nogil:
    return atomic_load(&pauses) and 1000 * monotonic_seconds() < atomic_load(&pause_ends)


def pause_helper(double seconds) -> None:
    """Until `resume_helper`, but no longer than that: a peer may need this rank's progress."""
    atomic_store(&pause_ends, <int64_t>(1000 * (monotonic_seconds() + seconds)))
    atomic_add(&pauses, 1)
    with nogil:
        while atomic_load(&helper_is_working) and is_paused():
            usleep(100)


def resume_helper() -> None:
    atomic_add(&pauses, -1)


cdef void wait_out_pause() noexcept nogil:
    atomic_store(&helper_is_working, 1)
    while is_paused():
        atomic_store(&helper_is_working, 0)
        usleep(tick_microseconds)
        atomic_store(&helper_is_working, 1)


cdef void *run_helper(void *_unused) noexcept nogil:
    cdef int idle_ticks = TICKS_BEFORE_PARKING, turns
    cdef int64_t sweeps_before
    cdef double rate, housekeeping_is_due = 0
    never_restore_capture()
    while not atomic_load(&helper_must_stop):
        idle_ticks = 0 if run_tick_callback() or has_work() else idle_ticks + 1
        if idle_ticks > TICKS_BEFORE_PARKING:
            idle_ticks = TICKS_BEFORE_PARKING
            atomic_store(&helper_is_working, 0)
            park(housekeeping_is_due)
        wait_out_pause()
        if monotonic_seconds() >= housekeeping_is_due:
            run_housekeeping()
            housekeeping_is_due = monotonic_seconds() + SECONDS_BETWEEN_HOUSEKEEPING
        sweeps_before = atomic_load(&sweeps)
        atomic_store(&program_is_calling, 0)
        atomic_store(&helper_is_working, 0)
        usleep(tick_microseconds)
        wait_out_pause()
        # A thread that is already turning the engine is better left alone.
        if atomic_exchange(&helper_is_wanted, 0) or atomic_load(&sweeps) == sweeps_before:
            turns = 0
            rate = DEFERENT_SEARCH_RATE if atomic_load(&program_is_calling) else HELPER_SEARCH_RATE
            while turns < SWEEPS_PER_TICK and try_turn(FROM_CALL, NULL, rate):
                turns += 1
    atomic_store(&helper_is_working, 0)
    return NULL


cdef int start_helper() except -1:
    global tick_microseconds
    if mpi.progress_register == NULL and mpi.polled_grequest_start == NULL:
        tick_microseconds = 100
    use_monotonic_clock(&wake_up)
    cdef int code = start_thread(&helper, run_helper)
    if code != 0:
        raise GpucommError(f"cannot start the progress thread: error {code}")
    return 0


cdef int start_engine(bint may_use_threads) except -1:
    global cancel_may_call_mpi, mpi_asks_cuda
    mpi_asks_cuda = supports_cuda()
    vendor, version = MPI.get_vendor()
    # With threads, MPICH 4.0 aborts on a call from a request's cancel callback.
    cancel_may_call_mpi = (
        not may_use_threads or vendor == "Open MPI" or vendor == "MPICH" and version >= (5,)
    )
    if may_use_threads:
        start_helper()
    else:
        atomic_store(&helper_must_stop, 1)
    if mpi.progress_register != NULL:
        mpi.progress_register(progress_hook)
    return 0


cdef void stop_helper() noexcept nogil:
    if atomic_exchange(&helper_must_stop, 1):
        return
    pthread_mutex_lock(&side_lock)
    pthread_cond_signal(&wake_up)
    pthread_mutex_unlock(&side_lock)
    pthread_join(helper, NULL)


cdef Progress ask_to_cancel(Operation *operation) noexcept nogil:
    atomic_store(&operation.cancel_wanted, 1)
    return MOVED


cdef void stop_engine() noexcept nogil:
    global stopped
    cdef double deadline = monotonic_seconds() + SECONDS_TO_WIND_DOWN
    acquire(&engine_lock)
    visit_all(ask_to_cancel)
    release(&engine_lock)
    while atomic_load(&active_operations) and monotonic_seconds() < deadline:
        if not poll(FROM_CALL):
            usleep(100)
    acquire(&engine_lock)
    stopped = True
    release(&engine_lock)
    if mpi.progress_unregister != NULL:
        mpi.progress_unregister(progress_hook)
