"""Ends a stream communicator's call in its stream, and keeps its arrays until that has passed."""

cimport cython
from cpython.object cimport PyObject
from cpython.ref cimport Py_DECREF, Py_INCREF

from gpucomm._arrays.api cimport Description
from gpucomm._base.threads cimport atomic_load
from gpucomm._driver.context cimport Context, leave
from gpucomm._driver.devices cimport make_current
from gpucomm._driver.table cimport gc_stream
from gpucomm._memory.api cimport Scratch
from gpucomm._message.blocks cimport Argument
from gpucomm._message.message cimport Message
from gpucomm._progress.api cimport (
    FROM_CALL, Left, StreamOrder, attend, leave_to_stream, place_in_stream, release_operation,
    spin, wait_for, wake_progress_thread,
)

from gpucomm._base.errors import DriverError

# A loop that makes new arrays at every step would fill the GPU with them, so past either limit it
# waits for its stream.
cdef enum:
    MAX_ARRAYS = 4096
    ARRAYS_OF_ANY_SIZE = 8

cdef size_t MAX_BYTES = <size_t>2 << 30


@cython.final
@cython.internal
@cython.no_gc
@cython.freelist(4)
cdef class _Kept:
    """A batch's. Of the owners of the same bytes it keeps two: either may be a mere pointer, or may
    have given its memory up since."""

    cdef dict first, latest
    cdef size_t size
    cdef bint is_too_much

    cdef int add(self, key, size_t size, owner) except -1:
        if self.first is None:
            self.first, self.latest = {}, {}
        if key in self.first:
            self.latest[key] = owner
            return 0
        self.first[key] = owner
        self.size += size
        self.is_too_much = len(self.first) > (
            ARRAYS_OF_ANY_SIZE if self.size > MAX_BYTES else MAX_ARRAYS
        )
        return 0


cdef int keep_array(_Kept kept, Description array, holder, list scratch) except -1:
    if array is None:  # BOTTOM, whose memory the program keeps
        return 0
    if array.members is not None:
        for member in array.members:
            keep_array(kept, member, member, scratch)
    elif type(array.owner) is Scratch:
        keep(kept, array.owner, scratch)
    else:
        kept.add((array.address + array.low, array.high - array.low), array.nbytes, holder)
    return 0


cdef int keep(_Kept kept, loan, list scratch) except -1:
    if type(loan) is Scratch:
        scratch.append(loan)
        keep(kept, (<Scratch>loan).source, scratch)
    elif type(loan) is Message and type((<Message>loan).owner) is tuple:
        keep(kept, (<Message>loan).owner, scratch)
    elif type(loan) is Message:
        keep_array(kept, (<Message>loan).owner, loan, scratch)
    elif type(loan) is Argument:
        keep_array(kept, (<Argument>loan).array, loan, scratch)
    elif type(loan) is tuple or type(loan) is list:
        for each in loan:
            keep(kept, each, scratch)
    elif loan is not None and type(loan) is not int:
        kept.add(id(loan), 0, loan)
    return 0


cdef bint pass_on_scratch(list scratch, Context *context, gc_stream stream) except -1:
    """Later calls in the stream may use it at once, so that a loop takes no more."""
    cdef StreamOrder order = place_in_stream(stream, context)
    cdef int entered = -1
    try:
        if scratch:
            entered = make_current(context)
        for each in scratch:
            (<Scratch>each).mark_written(stream, order.stream, order.place)
    except DriverError:
        return False
    finally:
        leave(entered)
    return True


cdef bint try_to_leave(Operation *operation, tuple loans) except -1:
    cdef _Kept kept = _Kept.__new__(_Kept)
    cdef list scratch = []
    cdef Left left
    cdef bint may_go_on = False
    Py_INCREF(kept)
    with nogil:
        left = leave_to_stream(operation, <PyObject *>kept)
        wake_progress_thread()
    if not left.has_taken_owner:
        Py_DECREF(kept)
    if left.batch == NULL:
        return False
    try:
        # Only a thread with the GIL clears it, once the work is over.
        if left.batch.keep_alive != NULL:
            kept = <_Kept>left.batch.keep_alive
        kept.is_too_much = False
        keep(kept, loans, scratch)
        may_go_on = not kept.is_too_much
        may_go_on &= pass_on_scratch(scratch, left.batch.context, left.stream)
    finally:
        with nogil:
            if not may_go_on:
                wait_for(left.batch, FROM_CALL)
            release_operation(left.batch)
    return True


cdef inline bint is_queued(Operation *operation) noexcept nogil:
    return atomic_load(&operation.has_done_event) and not atomic_load(&operation.finished)


cdef int finish_in_stream(Operation *operation, tuple loans) except -1:
    cdef int idle_passes = 0
    with nogil:
        while not (atomic_load(&operation.finished) or is_queued(operation)):
            if not attend(operation, FROM_CALL):
                spin(FROM_CALL, &idle_passes)
    if is_queued(operation):
        try_to_leave(operation, loans)
    with nogil:
        wait_for(operation, FROM_CALL)
    return 0


cdef int wait_in_stream(Pending pending) except -1:
    if pending.loans is not None:
        finish_in_stream(pending.operation, pending.loans)
        pending.loans = None
    return 0


cdef bint test_in_stream(Pending pending) except -1:
    cdef Operation *operation = pending.operation
    cdef tuple loans = pending.loans
    if loans is None:
        return False
    if not is_queued(operation):
        with nogil:
            attend(operation, FROM_CALL)
    if not (is_queued(operation) and try_to_leave(operation, loans)):
        return False
    with nogil:
        wait_for(operation, FROM_CALL)
    pending.loans = None
    return True
