from libc.stdint cimport int64_t

from gpucomm._collectives.ordering cimport TRACKS
from gpucomm._collectives.plan cimport PLACE_COUNT, Plan
from gpucomm._collectives.schedule.segment cimport Segment
from gpucomm._progress.api cimport Operation, Progress

# Adds the steps of the segment that has just been begun.
ctypedef void (*Writer)(Segment *) noexcept nogil


# Runs every TRACKS-th segment, under a tag and in scratch of its own.
cdef struct Track:
    Segment segment
    int64_t next_index
    int round  # ROUND_COUNT when it has no segment
    int first_open  # the round's steps before this one are over


cdef struct Schedule:
    Writer write
    int64_t segment_count
    int64_t segments_over
    bint is_serial  # a segment must wait for the one before it
    char *host_scratch
    Track tracks[<int>TRACKS]


cdef struct WorkspaceSize:
    int64_t per_track[<int>PLACE_COUNT]
    int tracks


# The scratch that a schedule takes. The plan's workspaces must then have it on the devices.
cdef WorkspaceSize measure_workspace(
    const Plan *plan, Writer write, int64_t segment_count) noexcept nogil
# NULL if memory ran out.
cdef Schedule *new_schedule(
    const Plan *plan, Writer write, int64_t segment_count, bint is_serial) noexcept nogil
# Needs the progress lock. The schedule is freed when this returns FINISHED.
cdef Progress advance_schedule(Operation *operation, Schedule *schedule) noexcept nogil
# For `stats`.
cdef void count_direct_call() noexcept nogil
