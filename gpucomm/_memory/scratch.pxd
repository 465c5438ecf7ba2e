cimport cython

from gpucomm._driver.context cimport Context
from gpucomm._driver.table cimport gc_address, gc_event, gc_stream


@cython.final
@cython.no_gc
cdef class ScratchBlock:
    cdef object allocation
    cdef Context *context
    cdef size_t capacity
    cdef tuple key
    cdef gc_event last_write  # NULL once it is known to be over


@cython.final
@cython.no_gc
cdef class Scratch:
    cdef ScratchBlock block
    cdef readonly gc_address address
    cdef readonly size_t size
    cdef gc_stream stream
    cdef object source  # what it is a copy of, which the queued copy still reads

    # Call after queueing work on it, with its context current. Should it be returned early, the
    # memory is not lent again until that work is over.
    cdef int mark_written(self, gc_stream stream) except -1


# What a block of that size takes.
cdef size_t capacity_for(size_t size) noexcept
# Needs the GIL. Exportable memory, aligned as cuMemAlloc's. Growth may wait for the whole device.
cdef Scratch borrow(Context *context, size_t size)
# Needs the GIL. Whether more is in use than the pool may keep. A call must then not leave its
# scratch to a stream, or a loop would take more for every step that the host is ahead of the GPU.
cdef bint is_overdrawn() noexcept
# Needs the GIL. Whether that would be so after one more block.
cdef bint would_overdraw(size_t size) noexcept
