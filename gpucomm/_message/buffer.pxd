# A parsed buffer. There is no module behind this file.
from libc.stdint cimport int64_t, uintptr_t

from gpucomm._driver.pointer cimport Memory
from gpucomm._driver.table cimport gc_stream
from gpucomm._kernels.layout cimport LayoutData


# How MPI sees a buffer.
cdef enum Arrangement:
    LAYOUT_BYTES  # `size` contiguous bytes; on a device always, if only once they are packed
    LAYOUT_UNIFORM  # a derived type whose basic elements all have one size, 32 or a factor of it
    LAYOUT_MIXED  # any other type: a message of raw bytes could end inside one of its elements


# One end of a message, in a form that needs no GIL.
cdef struct Buffer:
    char *address  # displacement applied
    int64_t count
    uintptr_t datatype  # mpi4py's `Datatype.handle`
    int64_t size  # bytes on the wire: count times the type's size
    Arrangement layout
    Memory memory  # MEMORY_HOST whenever size is 0
    gc_stream stream  # device only: the work to come after; NULL if there is none
    # Device only: where the bytes lie, from `address`; NULL if they are contiguous there.
    const LayoutData *scattered
