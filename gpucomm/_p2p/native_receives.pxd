cimport cython

from gpucomm._message.buffer cimport Buffer
from gpucomm._mpi.table cimport mpi
from gpucomm._p2p.arguments cimport Arguments
from gpucomm._progress.api cimport RTS_SIZE, Communicator, PostedReceive


# What has become of an RTS that was matched, unless an operation has it.
cdef enum Fate:
    FATE_UNKNOWN  # ask again
    FATE_HELD  # a call has it, and will answer
    FATE_TRUNCATED  # a short receive with its source and tag has failed, or is still open
    FATE_FOREIGN


cdef struct Link:
    Link *previous
    Link *next
    Communicator *comm
    int source
    int tag


# Stands for a nonblocking or persistent receive that is too short for an RTS, for as long as
# it lives. Its buffer is never looked into, since the program may have unmapped it.
@cython.final
@cython.no_gc
cdef class ShortReceive:
    cdef Link link
    cdef object owner  # of the buffer


# For one that MPI carries alone: whether an RTS could match it, and be truncated.
cdef inline bint is_short_receive(const Arguments *args) noexcept nogil:
    return (
        args.comm.has_devices and not args.comm.is_on_stream and args.buffer.size < RTS_SIZE
        and args.peer != mpi.proc_null and args.mpi_comm == args.comm.mpi_comm
    )


# Needs the GIL.
cdef ShortReceive watch_short_receive(const Arguments *args, object owner)
# For a short receive that has failed.
cdef void record_truncation(Communicator *comm, int source, int tag) noexcept nogil

# Under the match lock, for a receive that no operation in the engine stands for yet. The buffer is
# NULL if MPI has another.
cdef void list_receive(
    Communicator *comm, PostedReceive *entry, const Buffer *buffer) noexcept nogil
# Takes that lock, unless the entry is not listed.
cdef void unlist_receive(Communicator *comm, PostedReceive *entry) noexcept nogil
