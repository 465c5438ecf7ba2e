from libc.stdint cimport int64_t

from gpucomm._driver.table cimport Fault, gc_address, gc_stream
from gpucomm._kernels.layout cimport LayoutData


# Packs or unpacks with the driver's copies alone, and may wait for the stream. The context must be
# current, and capture relaxed. Returns -1, with nothing left running, on a fault.
cdef int move_by_copies(
    gc_stream stream, const LayoutData *layout, gc_address base, gc_address packed,
    int64_t first_byte, int64_t nbytes, bint unpack, Fault *fault) noexcept nogil
