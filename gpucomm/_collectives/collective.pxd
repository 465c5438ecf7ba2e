from libc.stdint cimport int64_t

from gpucomm._collectives.agreeing cimport SentNotifications
from gpucomm._collectives.direct.meeting cimport Meeting
from gpucomm._collectives.plan cimport Plan
from gpucomm._collectives.schedule.runner cimport Schedule
from gpucomm._mpi.table cimport Handle
from gpucomm._progress.api cimport Caller, Event, Operation


cdef struct Collective:
    Operation operation
    Plan *plan  # kept by the operation's owner, or by a caller that blocks
    Event ready_events[2]  # the work queued on the buffers' streams
    Operation *predecessors[2]  # in its scratch; the plan's keeper keeps them
    Schedule *schedule
    Meeting *meeting
    int64_t portions_over
    Handle request
    SentNotifications *notifications
    unsigned polls
    bint needs_python  # and so must end before the interpreter does
    int64_t controls_posted  # the communicator's, when MPI's own call ended
    # A blocking call has no sequence number, since nothing is called after it. MPI matches a
    # blocking collective only with another, so its caller's thread makes that call.
    bint is_blocking
    int64_t sequence_number
    int64_t needs_caller  # atomic
    int callers_code


# NULL if memory ran out.
cdef Collective *new_collective(Plan *plan) noexcept nogil
# The scratch that its schedules take on each device, whatever the other ranks say.
cdef void measure_scratch(Plan *plan, int64_t *sizes) noexcept nogil
# Submits it, and takes a sequence number if it needs one.
cdef void start_collective(Collective *collective) noexcept nogil
# Submits it, and returns when it has finished or can be left to its stream. The ranks must have
# agreed, and no sequence number be out.
cdef void run_collective(Collective *collective, Caller caller) noexcept nogil
# MPI's own collective on the plan's arguments, which does not block if there is a request.
cdef int make_call(Plan *plan, Handle *request) noexcept nogil
