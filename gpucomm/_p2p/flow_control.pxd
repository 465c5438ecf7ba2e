from libc.stdint cimport int64_t

from gpucomm._progress.communicator cimport Channel
from gpucomm._progress.operation cimport Operation


# The permission to post one attachment. Zeroed, but for the first four fields, it is withheld.
cdef struct Credit:
    Operation *holder
    Operation *send
    int peer
    int tag
    bint is_granted
    bint is_eager  # granted before its receiver asked
    Credit *next


# All of these need the engine's lock.

cdef void add_credit(Credit *credit) noexcept nogil
cdef void remove_credit(Credit *credit) noexcept nogil
# True if that has granted it.
cdef bint grant_if_room(Credit *credit) noexcept nogil
# For the attachments that a peer has posted receives for.
cdef void grant_asked(Channel *channel, int peer, int64_t ticket, int64_t count) noexcept nogil
