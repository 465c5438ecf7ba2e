from gpucomm._collectives.schedule.segment cimport Segment, Step
from gpucomm._progress.operation cimport Operation


# Starts the step or looks after it, under the engine's lock. True if its state has changed.
cdef bint advance_step(Operation *operation, Segment *segment, Step *step, int tag) noexcept nogil
