cimport cython
from libc.stdint cimport int64_t, uint64_t

from gpucomm._driver.context cimport Context
from gpucomm._driver.pointer cimport Memory
from gpucomm._driver.table cimport gc_address, gc_event, gc_stream


@cython.final
@cython.no_gc
cdef class ScratchBlock:
    cdef object allocation  # its own, or a reserve
    cdef gc_address address
    cdef Memory memory  # with no size until it is asked for
    cdef Context *context
    cdef size_t capacity
    cdef tuple key
    cdef gc_event last_write  # NULL once it is known to be over
    # If not zero: the stream that has that event, and a place in it after the event.
    cdef uint64_t stream_name
    cdef int64_t place


@cython.final
@cython.no_gc
cdef class Scratch:
    cdef ScratchBlock block
    cdef readonly gc_address address
    cdef readonly size_t size
    cdef gc_stream stream
    cdef object source  # what it is a copy of, which the queued copy still reads

    cdef const Memory *memory(self) except NULL
    # Call after queueing work on it, with its context current. Should it be returned early, the
    # memory is not lent again until that work is over.
    # With a StreamOrder's two numbers, later calls in that stream may borrow it at once.
    cdef int mark_written(self, gc_stream stream, uint64_t stream_name=*, int64_t place=*) except -1


# What a block of that size takes.
cdef size_t capacity_for(size_t size) noexcept
# Needs the GIL. Exportable memory, aligned as cuMemAlloc's. Growth may wait for the whole device.
# A borrower whose every use comes after a place in a stream may name that place, and so get memory
# that is busy until then, or else part of the reserve.
cdef Scratch borrow(Context *context, size_t size, uint64_t stream_name=*, int64_t place=*)
# Needs the GIL. Allocates ahead of need, so that those borrowers seldom wait for the device.
cdef int reserve_scratch(Context *context) except -1
# Needs the GIL. Whether more is in use than the pool may keep. A call must then not leave its
# scratch to a stream, or a loop would take more for every step that the host is ahead of the GPU.
cdef bint is_overdrawn() noexcept
# Needs the GIL. Whether that would be so after one more block.
cdef bint would_overdraw(size_t size) noexcept
