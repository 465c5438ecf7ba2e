from libc.stdint cimport int64_t

from gpucomm._message.message cimport Buffer
from gpucomm._mpi.table cimport Handle


# 1 MiB of bytes, for counts that an MPI before version 4 cannot take.
cdef Handle mebibyte_type

cdef int prepare_repacking() except -1
# At exit, where some MPICH builds report a datatype that is left.
cdef void end_repacking() noexcept nogil

# Safe on any thread, and inside a progress pass. They return MPI's error code.

# Copies in a message of `size` bytes, which may end inside an item.
cdef int unpack(const Buffer *target, const char *source, int64_t size) noexcept nogil
# Copies out the first `size` bytes of the message that the buffer holds.
cdef int peek(const Buffer *source, char *target, int64_t size) noexcept nogil
