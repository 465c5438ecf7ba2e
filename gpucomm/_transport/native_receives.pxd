cimport cython
from libc.stdint cimport int64_t, uint64_t

from gpucomm._message.message cimport Buffer
from gpucomm._transport.channel_state cimport Channel, PostedReceive


# What has become of an envelope that was matched, unless an operation has it.
cdef enum Fate:
    FATE_UNKNOWN  # ask again
    FATE_HELD  # a call has it, and will answer
    FATE_TRUNCATED
    FATE_FOREIGN


cdef struct Link:
    Link *previous
    Link *next
    Channel *channel
    const char *address
    int64_t size


# Stands for a receive that is too short for an envelope, for as long as it lives.
@cython.final
@cython.no_gc
cdef class ShortReceive:
    cdef Link link
    cdef object owner  # of the buffer


# Needs the GIL.
cdef ShortReceive watch_short_receive(Channel *channel, const Buffer *buffer, object owner)

# Under the match lock, for a receive that no operation in the engine stands for yet. The buffer is
# NULL if MPI has another.
cdef void list_receive(Channel *channel, PostedReceive *entry, const Buffer *buffer) noexcept nogil
# Takes that lock, unless the entry is not listed.
cdef void unlist_receive(Channel *channel, PostedReceive *entry) noexcept nogil

# In a progress pass. A final answer uses up the record of a truncation.
cdef Fate fate_of_envelope(Channel *channel, uint64_t sender, bint is_final) noexcept nogil
