from gpucomm._progress.api cimport Activity, Communicator


# The list of open communicators. Safe anywhere. A communicator must be off it before its last
# reference goes.
cdef void list_communicator(Communicator *comm) noexcept nogil
cdef void unlist_communicator(Communicator *comm) noexcept nogil
cdef int count_open_communicators() noexcept nogil
# With a new reference; NULL if there is none.
cdef Communicator *any_open_communicator() noexcept nogil

# Afterwards an idle progress thread makes no MPI call.
cdef void stop_housekeeping() noexcept nogil


# On the stack of a thread that is blocked inside MPI.
cdef struct BlockedCall:
    Communicator *comm
    Activity *activity
    int ticks
    BlockedCall *next


# Between these two, the progress thread now and then reads the communicator's control messages, and
# checks the activity; either may be NULL. What it has read is stored by the time that the second
# returns. Call neither with the GIL or the progress lock.
cdef void begin_blocked_call(
    BlockedCall *blocked_call, Communicator *comm, Activity *activity) noexcept nogil
cdef void end_blocked_call(BlockedCall *blocked_call) noexcept nogil
