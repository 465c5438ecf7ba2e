from gpucomm._progress.communicator cimport Channel


# Safe anywhere, under the engine's lock too.
cdef void discard_later(Channel *channel, int source, int ticket) noexcept nogil
# Those that have arrived. Needs the engine's lock.
cdef void discard_attachments_from(Channel *channel, int source) noexcept nogil
