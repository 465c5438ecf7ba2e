from gpucomm._progress.communicator cimport Channel
from gpucomm._progress.trace cimport Activity


# On the stack of a thread that is blocked inside MPI.
cdef struct Vigil:
    Channel *channel
    Activity *activity
    int ticks
    Vigil *next


# Between these two, the helper thread now and then reads the channel's notes, and checks the
# activity; either may be NULL. What it has read is stored by the time that the second returns.
# Call neither with the GIL or the engine's lock.
cdef void begin_vigil(Vigil *vigil, Channel *channel, Activity *activity) noexcept nogil
cdef void end_vigil(Vigil *vigil) noexcept nogil
