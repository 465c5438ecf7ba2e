"""Shows what is under way: as ranges in a profiler, and as reports of waits that are stuck."""

from libc.stdint cimport uint16_t
from libc.stdio cimport snprintf
from libc.string cimport strcmp, strcpy, strlen

from gpucomm._base.log cimport LOG_ERROR, LOG_WARNING, log, log_level
from gpucomm._base.nvtx cimport end_range, has_profiler, start_range
from gpucomm._base.threads cimport atomic_load, monotonic_seconds
from gpucomm._base.varargs cimport va_end, va_list, va_start, vsnprintf
from gpucomm._mpi.table cimport mpi
from gpucomm._progress.communicator cimport LABEL_SIZE

import os

from gpucomm._base import settings

cdef enum:
    LINE_SIZE = 256
    OBSTACLE_KINDS = 4

cdef const char *obstacle_names[OBSTACLE_KINDS]
obstacle_names[:] = [
    b"a peer", b"work in a stream", b"a free slot in a pool", b"its turn, behind an earlier call",
]

cdef double patience = settings.REPORT_WAITS or 0
is_reporting = patience > 0
is_tracing = has_profiler or is_reporting
cdef bytes host_name = os.fsencode(os.uname().nodename)
cdef const char *host = host_name


cdef const char *label_of(Channel *channel) noexcept nogil:
    cdef char name[LINE_SIZE]  # no less than MPI_MAX_OBJECT_NAME
    cdef char label[LABEL_SIZE]
    cdef int length = 0
    if not is_reporting or atomic_load(&channel.closed):
        return channel.label
    if mpi.comm_name(channel.comm, name, &length) != 0 or length == 0:
        # The same on all its ranks.
        snprintf(name, LINE_SIZE, "communicator %04x", (<const uint16_t *>channel.secret)[0])
    snprintf(label, LABEL_SIZE, "rank %d of %.80s", channel.rank, name)
    if strcmp(label, channel.label) != 0:  # a report may be reading it
        strcpy(channel.label, label)
    return channel.label


cdef void append(char *line, const char *template, ...) noexcept nogil:
    cdef size_t used = strlen(line)
    cdef va_list arguments
    va_start(arguments, template)
    vsnprintf(line + used, LINE_SIZE - used, template, arguments)
    va_end(arguments)


cdef void write_description(const Activity *activity, char *line) noexcept nogil:
    snprintf(line, LINE_SIZE, "%s", activity.kind)
    if activity.relation != NULL:
        if activity.peer == mpi.any_source:
            append(line, " %s any rank", activity.relation)
        else:
            append(line, " %s rank %d", activity.relation, activity.peer)
    if activity.tag >= 0:
        append(line, ", tag %d", activity.tag)
    if activity.size >= 0:
        append(line, ", %lld bytes", <long long>activity.size)


cdef void begin_activity(Activity *activity) noexcept nogil:
    cdef char line[LINE_SIZE]
    if activity.kind == NULL:
        return
    activity.last_moved = monotonic_seconds()
    if has_profiler:
        write_description(activity, line)
        activity.range_id = start_range(line)


cdef void report(const Activity *activity, double seconds) noexcept nogil:
    cdef char line[LINE_SIZE]
    cdef const char *joint = " for"
    cdef int index
    cdef int obstacles = activity.obstacles or FOR_PEER  # what is left is a note from one
    write_description(activity, line)
    append(line, ": has waited %.1f s", seconds)
    for index in range(OBSTACLE_KINDS):
        if obstacles & 1 << index:
            append(line, "%s %s", joint, obstacle_names[index])
            joint = " and for"
    # It was asked for, so no log level hides it.
    cdef int level = LOG_WARNING if log_level >= LOG_WARNING else LOG_ERROR
    log(level, "%s, on %s: %s", activity.label, host, line)


cdef void check_activity(Activity *activity, bint has_moved) noexcept nogil:
    if activity.kind == NULL or patience == 0 or activity.was_reported:
        return
    cdef double now = monotonic_seconds()
    if has_moved:
        activity.last_moved = now
    elif now - activity.last_moved >= patience:
        activity.was_reported = True
        report(activity, now - activity.last_moved)


cdef void end_activity(Activity *activity) noexcept nogil:
    if activity.kind != NULL and has_profiler:
        end_range(activity.range_id)
