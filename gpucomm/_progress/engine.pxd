from libc.stdint cimport int64_t

from gpucomm._base.threads cimport PolledLock
from gpucomm._driver.context cimport Context
from gpucomm._mpi.table cimport Handle, Status
from gpucomm._progress.operation cimport Operation, Progress


# Who is making a progress pass.
cdef enum Caller:
    FROM_CALL
    FROM_RELAXED_CALL  # this thread's stream capture mode is relaxed already
    FROM_INSIDE_MPI


# Never wait for this lock with the GIL held, or inside an MPI callback.
cdef PolledLock progress_lock
cdef int64_t active_operations  # atomic
cdef int64_t operations_needing_python  # atomic; those with a user-defined reduction
cdef int64_t passes  # atomic
cdef int64_t full_passes  # under the lock
cdef Caller current_caller  # under the lock
# Atomic. Set by an operation that cannot move inside an MPI callback, to get the progress thread's
# turn.
cdef int64_t thread_is_wanted
# With devices but no progress thread, `poll` runs that thread's callbacks. It then counts as an
# active operation, so that no wait blocks in MPI and leaves a peer without an answer.
cdef bint callers_tick

# Without `may_use_threads` there is no progress thread, and only waiting makes progress.
cdef int start_engine(bint may_use_threads) except -1
cdef void stop_progress_thread() noexcept nogil
# As a `ProgressPause` that lives for good. Call it with the GIL, or once Python has ended.
cdef void begin_last_pause(double seconds) noexcept nogil
# Then this one without it, until the thread is out of MPI.
cdef void await_pause() noexcept nogil
# The progress thread calls it at every tick, without the lock, and does not park while it returns
# true.
cdef void set_tick_callback(bint (*callback)() noexcept nogil) noexcept nogil
# Call once the callback has something to do.
cdef void keep_ticking() noexcept nogil
# From now on the progress thread calls it four times a second, parked or not, without the lock.
cdef void start_housekeeping(void (*callback)() noexcept nogil) noexcept nogil
# Asks every operation to cancel, gives them a moment to end, and then never runs again.
cdef void stop_engine() noexcept nogil

# The engine takes a reference of its own. This one advances the operation at once.
cdef void submit(Operation *operation) noexcept nogil
# This one leaves its first step to the next pass.
cdef void submit_idle(Operation *operation) noexcept nogil
# This one is safe anywhere, under the lock and inside MPI callbacks too.
cdef void submit_later(Operation *operation) noexcept nogil
# Under the lock, for an unfinished operation whose outcome no caller will look at. A failure is
# then kept on its communicator.
cdef void leave_unobserved(Operation *operation) noexcept nogil
# Call when leaving operations behind: the progress thread then sees them through.
cdef void wake_progress_thread() noexcept nogil

# Advances every operation once, lazily polled ones aside when they are many, unless another thread
# is doing so. True if anything moved.
cdef bint poll(Caller caller) noexcept nogil
# Advances this operation and its parts, if it is one that `poll` may leave out. True if any moved.
cdef bint attend(Operation *operation, Caller caller) noexcept nogil
# The same for any operation, and waits for the lock to do so.
cdef void advance_now(Operation *operation) noexcept nogil
# For MPI's cancel callback. If that may not make a pass now, the next one visits everything.
cdef void advance_soon(Operation *operation) noexcept nogil
# Under the lock. Once `full_passes` has reached the result, every operation has been advanced anew.
cdef int64_t ask_for_full_pass() noexcept nogil
# Waits for the lock, and calls `callback` in the state in which operations are advanced.
cdef void run_as_pass(void (*callback)(void *) noexcept nogil, void *argument) noexcept nogil
# Under the lock: counts MPI's requests on device addresses. MPI may move them in any call, so
# while there are some, every pass runs in the context that was named last.
cdef void count_passed_requests(Context *context, int change) noexcept nogil
# One pass of a waiting loop; `idle_passes` starts at zero.
cdef void spin(Caller caller, int *idle_passes) noexcept nogil
cdef void wait_for(Operation *operation, Caller caller) noexcept nogil
# MPI_Wait that makes progress meanwhile.
cdef int wait_native(Handle *request, Status *status) noexcept nogil


ctypedef Progress (*Visit)(Operation *) noexcept nogil


# All need the progress lock.

cdef void enqueue(Operation *operation) noexcept nogil
# For an unfinished operation that is likely to move soon.
cdef void mark_recent(Operation *operation) noexcept nogil

# For one that is about to move, and to finish soon.
cdef void poll_every_pass(Operation *operation) noexcept nogil
