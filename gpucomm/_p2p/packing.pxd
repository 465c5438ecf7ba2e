from libc.stdint cimport int64_t

from gpucomm._driver.context cimport StreamRole
from gpucomm._driver.table cimport Fault, gc_address, gc_stream
from gpucomm._kernels.layout cimport LayoutData
from gpucomm._message.buffer cimport Buffer
from gpucomm._message.message cimport Message
from gpucomm._mpi.table cimport Handle
from gpucomm._p2p.arguments cimport Arguments
from gpucomm._progress.api cimport Event, Operation


# The move between a scattered array and the scratch that stands in for it. All zero for a
# buffer with no stand-in, for which every function here does nothing.
cdef struct Packing:
    const LayoutData *layout  # NULL for a plain copy, which only a send has
    gc_address array
    gc_address scratch
    bint *awaits_pack  # set while a late pack has yet to read the array
    bint is_unpacking
    bint is_due  # it has not been queued yet
    # It is queued only on an internal stream, once the host has seen all that comes before it end.
    # So no earlier event can stand for its end.
    bint is_late
    bint was_put_off
    Event done


# Borrows the call's scratch. The result takes the message's place as the call's owner.
cdef Message add_scratch(Arguments *args, Message message)

# On the user's thread, after `bind_to_stream`. They make the buffer the scratch, and return -1 if
# the operation has failed.

# Unless the pack is late, it is in the buffer's stream from now on.
cdef int prepare_pack(Operation *operation, Packing *packing, Arguments *args) noexcept nogil
cdef int prepare_unpack(Operation *operation, Packing *packing, Arguments *args) noexcept nogil

# The rest needs the progress lock.

# Queues the unpack, unless it is late, behind the copies that fill the scratch. A null stream
# means the internal one.
cdef void unpack_behind(
    Operation *operation, Packing *packing, StreamRole role, gc_stream stream, int64_t size
) noexcept nogil
# Call once the array's stream has been passed, and for an unpack once the bytes are in the
# scratch. True when the first `size` bytes have moved, or never will.
cdef bint has_moved(Operation *operation, Packing *packing, int64_t size) noexcept nogil
# For a send, which may finish only once this is true: its pack is over, or will never start.
cdef bint end_pack(Operation *operation, Packing *packing) noexcept nogil


# 1 MiB of bytes, for counts that an MPI before version 4 cannot take.
cdef Handle mebibyte_type

cdef int prepare_repacking() except -1
# At exit, where some MPICH builds report a datatype that is left.
cdef void end_repacking() noexcept nogil

# Safe on any thread, and inside a progress pass.

# Copies in a message of `size` bytes, which may end inside an item.
cdef int unpack_on_host(
    const Buffer *target, const char *source, int64_t size, Fault *fault) noexcept nogil
# Copies out the first `size` bytes of the message that the buffer holds.
cdef int peek_on_host(const Buffer *source, char *target, int64_t size, Fault *fault) noexcept nogil
