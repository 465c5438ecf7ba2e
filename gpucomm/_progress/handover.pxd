from cpython.object cimport PyObject
from libc.stdint cimport uint64_t

from gpucomm._driver.table cimport gc_stream
from gpucomm._memory.api cimport Mapping
from gpucomm._progress.communicator cimport Communicator
from gpucomm._progress.events cimport Event
from gpucomm._progress.operation cimport Operation


# What is left of an operation on a stream communicator once all its work is queued. It ends when
# that work does, or sooner, when a call from Python leaves the work to the program's stream.
cdef struct Handover:
    gc_stream stream  # the program's, in the operation's context
    uint64_t stream_name  # as in a StreamOrder
    Event done
    bint is_in_stream  # the event is that stream's own
    uint64_t sources  # see confirmation.pxd
    Mapping **mappings  # that the work uses; the array is the operation's
    int mapping_count


# What `leave_to_stream` has done.
cdef struct Left:
    Operation *batch  # with a new reference; its `keep_alive` lasts until the work is over
    gc_stream stream
    bint has_taken_owner


# Under the progress lock. The first call offers it to `leave_to_stream`, and sets `has_done_event`.
# After true the operation may finish.
cdef bint is_handed_over(Operation *operation, Handover *handover) noexcept nogil

# These take the lock.

# On the program's thread: makes its stream wait for the operation and its parts, which will then
# finish. `batch` stays NULL if it cannot, and they then wait for their work. `owner` becomes the
# `keep_alive` of a new batch, which takes over a reference to it.
cdef Left leave_to_stream(Operation *whole, PyObject *owner) noexcept nogil
# Before a call: waits until what the program may have read has been confirmed or has failed.
cdef void confirm_batches(Communicator *comm) noexcept nogil
