"""Runs a collective's segments, a few at a time, round by round."""

from libc.stdlib cimport calloc, free
from libc.string cimport memset

from gpucomm._base.threads cimport atomic_add, atomic_load, atomic_store
from gpucomm._collectives.plan cimport HOST
from gpucomm._collectives.schedule.segment cimport OVER, ROUND_COUNT, Step, begin_segment
from gpucomm._collectives.schedule.steps cimport advance_step
from gpucomm._mpi.table cimport mpi
from gpucomm._progress.operation cimport FINISHED, MOVED, WAITING, fail_mpi

from gpucomm._base import resources

cdef extern from "<stdlib.h>" nogil:
    void *aligned_alloc(size_t alignment, size_t size)

cdef int64_t segments_run = 0, rounds_run = 0


cdef Needs rehearse(const Plan *plan, Writer write, int64_t segment_count) noexcept nogil:
    cdef Segment segment
    cdef Needs needs
    cdef int64_t index
    cdef int place
    memset(&needs, 0, sizeof(Needs))
    memset(&segment, 0, sizeof(Segment))
    segment.plan, segment.is_rehearsal = plan, True
    needs.tracks = min(segment_count, <int64_t>TRACKS)
    for index in range(segment_count):
        begin_segment(&segment, index)
        write(&segment)
        for place in range(<int>PLACE_COUNT):
            needs.per_track[place] = max(needs.per_track[place], segment.scratch_used[place])
    return needs


cdef Schedule *new_schedule(
    const Plan *plan, Writer write, int64_t segment_count, bint is_serial,
) noexcept nogil:
    cdef Needs needs = rehearse(plan, write, segment_count)
    cdef Schedule *schedule = <Schedule *>calloc(1, sizeof(Schedule))
    cdef Track *track
    cdef size_t base
    cdef int index, place
    if schedule == NULL:
        return NULL
    if needs.per_track[<int>HOST]:
        schedule.host_scratch = <char *>aligned_alloc(
            256, needs.tracks * needs.per_track[<int>HOST]
        )
        if schedule.host_scratch == NULL:
            free(schedule)
            return NULL
    schedule.write, schedule.segment_count, schedule.is_serial = write, segment_count, is_serial
    for index in range(<int>TRACKS):
        track = &schedule.tracks[index]
        track.segment.plan, track.next_index, track.round = plan, index, ROUND_COUNT
        for place in range(<int>PLACE_COUNT):
            base = <size_t>schedule.host_scratch
            if place != HOST:
                base = plan.workspaces[place].address
            track.segment.scratch[place] = <char *>(base + index * needs.per_track[place])
    return schedule


cdef bint take_segment(Operation *operation, Schedule *schedule, Track *track) noexcept nogil:
    if track.next_index >= schedule.segment_count:
        return False
    if schedule.is_serial and track.next_index != schedule.segments_over:
        return False
    begin_segment(&track.segment, track.next_index)
    schedule.write(&track.segment)
    if track.segment.is_out_of_memory:
        fail_mpi(operation, mpi.err_no_memory)
    track.next_index += TRACKS
    track.round, track.first_open = -1, track.segment.step_count
    atomic_add(&segments_run, 1)
    return True


cdef void begin_next_round(Track *track) noexcept nogil:
    cdef Segment *segment = &track.segment
    cdef int upcoming = ROUND_COUNT, index
    for index in range(segment.step_count):
        if track.round < segment.steps[index].round < upcoming:
            upcoming, track.first_open = segment.steps[index].round, index
    track.round = upcoming
    atomic_add(&rounds_run, upcoming != ROUND_COUNT)


cdef bint advance_track(
    Operation *operation, Schedule *schedule, Track *track, int tag,
) noexcept nogil:
    cdef Segment *segment = &track.segment
    cdef Step *step
    cdef bint moved = False
    cdef int index
    if track.round == ROUND_COUNT:
        if not take_segment(operation, schedule, track):
            return False
        moved = True
    while True:
        for index in range(track.first_open, segment.step_count):
            step = &segment.steps[index]
            if step.round == track.round and step.state != OVER:
                moved |= advance_step(operation, segment, step, tag)
            if index == track.first_open and (step.round != track.round or step.state == OVER):
                track.first_open += 1
        if track.first_open < segment.step_count:
            return moved
        begin_next_round(track)
        if track.round == ROUND_COUNT:
            schedule.segments_over += 1
            return True


cdef Progress advance_schedule(Operation *operation, Schedule *schedule) noexcept nogil:
    cdef bint moved = False
    cdef Track *track
    cdef int index
    for index in range(<int>TRACKS):
        track = &schedule.tracks[index]
        moved |= advance_track(operation, schedule, track, track.segment.plan.tag + 2 * index)
    if schedule.segments_over < schedule.segment_count:
        return MOVED if moved else WAITING
    for index in range(<int>TRACKS):
        free(schedule.tracks[index].segment.steps)
    free(schedule.host_scratch)
    free(schedule)
    return FINISHED


def _report() -> dict[str, int]:
    return {"segments": atomic_load(&segments_run), "rounds": atomic_load(&rounds_run)}


def _reset() -> None:
    atomic_store(&segments_run, 0)
    atomic_store(&rounds_run, 0)


resources.register("collectives", report=_report, reset=_reset, trim=lambda: None)
