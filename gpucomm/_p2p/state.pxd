from libc.stdint cimport int64_t

from gpucomm._mpi.table cimport Handle
from gpucomm._progress.communicator cimport Channel


cdef int64_t unattached  # atomic; channels that an operation is about to attach

# Starts the engine, once. MPI must be running.
cdef int start_transport() except -1
# With one reference, for the caller. Each rank has a bit mask of routes, and a process identity.
cdef Channel *new_channel(
    int rank, bint has_devices, bytes secret, bytes routes, list processes) except NULL
# From here on the channel belongs to `comm`, and closes when that is freed.
cdef int attach_channel(Channel *channel, Handle comm, Handle private_comm) noexcept nogil
# Safe anywhere, any number of times. Transfers under way carry on.
cdef void close_channel(Channel *channel) noexcept nogil
# Blocks until every send so far has been handed to MPI.
cdef void flush_held_sends(Channel *channel) noexcept nogil
