from gpucomm._progress.communicator cimport Channel


# The list of open channels. Safe anywhere. A channel must be off it before its last reference goes.
cdef void list_channel(Channel *channel) noexcept nogil
cdef void unlist_channel(Channel *channel) noexcept nogil
cdef int count_open_channels() noexcept nogil
# With a new reference; NULL if there is none.
cdef Channel *any_open_channel() noexcept nogil

# Afterwards an idle helper makes no MPI call.
cdef void stop_housekeeping() noexcept nogil
