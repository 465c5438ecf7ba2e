from gpucomm._transport.operation cimport Channel


# On the stack of a thread that is blocked inside MPI.
cdef struct Vigil:
    Channel *channel
    int ticks
    Vigil *next


# Between these two, the helper thread reads the channel's notes now and then. What it has read is
# stored by the time that the second returns. Call neither with the GIL or the engine's lock.
cdef void begin_vigil(Vigil *vigil, Channel *channel) noexcept nogil
cdef void end_vigil(Vigil *vigil) noexcept nogil
