cimport cython
from libc.stdint cimport uint64_t

from gpucomm._message.message cimport Buffer
from gpucomm._mpi.table cimport mpi
from gpucomm._p2p.arguments cimport Call
from gpucomm._progress.communicator cimport Channel, PostedReceive
from gpucomm._progress.wire cimport ENVELOPE_SIZE


# What has become of an envelope that was matched, unless an operation has it.
cdef enum Fate:
    FATE_UNKNOWN  # ask again
    FATE_HELD  # a call has it, and will answer
    FATE_TRUNCATED  # a short receive with its source and tag has failed, or is still open
    FATE_FOREIGN


cdef struct Link:
    Link *previous
    Link *next
    Channel *channel
    int source
    int tag


# Stands for a nonblocking or persistent receive that is too short for an envelope, for as long as
# it lives. Its buffer is never looked into, since the program may have unmapped it.
@cython.final
@cython.no_gc
cdef class ShortReceive:
    cdef Link link
    cdef object owner  # of the buffer


# For one that MPI carries alone: whether an envelope could match it, and be truncated.
cdef inline bint is_short_receive(const Call *call) noexcept nogil:
    return (
        call.channel.has_devices and call.buffer.size < ENVELOPE_SIZE
        and call.peer != mpi.proc_null and call.comm == call.channel.comm
    )


# Needs the GIL.
cdef ShortReceive watch_short_receive(const Call *call, object owner)
# For a short receive that has failed.
cdef void note_truncation(Channel *channel, int source, int tag) noexcept nogil

# Under the match lock, for a receive that no operation in the engine stands for yet. The buffer is
# NULL if MPI has another.
cdef void list_receive(Channel *channel, PostedReceive *entry, const Buffer *buffer) noexcept nogil
# Takes that lock, unless the entry is not listed.
cdef void unlist_receive(Channel *channel, PostedReceive *entry) noexcept nogil

# In a progress pass. A final answer uses up the record of a truncation.
cdef Fate fate_of_envelope(
    Channel *channel, uint64_t sender, int source, int tag, bint is_final) noexcept nogil
