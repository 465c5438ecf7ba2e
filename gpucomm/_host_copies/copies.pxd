cimport cython
from libc.stdint cimport int64_t

from gpucomm._driver.context cimport Context
from gpucomm._driver.table cimport Fault, gc_address
from gpucomm._message.blocks cimport Argument, Side
from gpucomm._message.buffer cimport Buffer


# All that a copy needs, in a form that needs no GIL.
cdef struct Copying:
    Context *context
    const Side *side
    char *packed  # the blocks' bytes, end to end
    int64_t size
    gc_address scratch  # for scattered blocks
    Buffer expanded  # what MPI is given, if that has gaps; else its size is zero


@cython.final
cdef class HostCopy:
    cdef Copying copying
    cdef Argument argument
    cdef tuple parsing  # `parse_blocks`'s arguments
    cdef object scratch
    cdef list kept
    cdef readonly list spec
    cdef public int64_t written

    cdef int parse(self) except -1
    cdef object make_room(self, object datatype, int64_t count)


# Both are for the first `size` bytes, and are safe on any thread without the GIL.

# From what MPI has written into `packed`, where the two differ. It calls MPI.
cdef int repack(const Copying *copying, int64_t size, Fault *fault) noexcept nogil
# Returns when the copy is over. It may wait for the device, and calls no MPI.
cdef int copy_blocks(
    const Copying *copying, bint to_device, int64_t size, Fault *fault) noexcept nogil
