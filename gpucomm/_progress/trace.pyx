"""Shows what is under way: as ranges in a profiler, and as reports of waits that are stuck."""

from libc.stdint cimport int32_t, uint16_t, uint32_t
from libc.stdio cimport snprintf
from libc.string cimport memset, strcmp, strcpy, strlen
from posix.dlfcn cimport RTLD_LAZY, dlerror, dlopen, dlsym

from gpucomm._base.log cimport LOG_ERROR, LOG_WARNING, log, log_level
from gpucomm._base.threads cimport atomic_load, monotonic_seconds
from gpucomm._base.varargs cimport va_end, va_list, va_start, vsnprintf
from gpucomm._mpi.table cimport mpi
from gpucomm._progress.communicator cimport LABEL_SIZE

import os

from gpucomm._base import settings
from gpucomm._base.log import warning

# Whether GPUCOMM_NVTX is on and a profiler listens. Constant after import.
cdef bint has_profiler

cdef enum:
    LINE_SIZE = 256
    OBSTACLE_KINDS = 4

cdef const char *obstacle_names[OBSTACLE_KINDS]
obstacle_names[:] = [
    b"a peer", b"work in a stream", b"a free slot in a pool", b"its turn, behind an earlier call",
]

cdef double report_after = settings.REPORT_WAITS or 0
is_reporting = report_after > 0
cdef bytes host_name = os.fsencode(os.uname().nodename)
cdef const char *host = host_name


cdef const char *label_of(Communicator *comm) noexcept nogil:
    cdef char name[LINE_SIZE]  # no less than MPI_MAX_OBJECT_NAME
    cdef char label[LABEL_SIZE]
    cdef int length = 0
    if not is_reporting or atomic_load(&comm.closed):
        return comm.label
    if mpi.comm_name(comm.mpi_comm, name, &length) != 0 or length == 0:
        # The same on all its ranks.
        snprintf(name, LINE_SIZE, "communicator %04x", (<const uint16_t *>comm.secret)[0])
    snprintf(label, LABEL_SIZE, "rank %d of %.80s", comm.rank, name)
    if strcmp(label, comm.label) != 0:  # a report may be reading it
        strcpy(comm.label, label)
    return comm.label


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
    # What is left is a control message from one.
    cdef int obstacles = activity.obstacles or FOR_PEER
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
    if activity.kind == NULL or report_after == 0 or activity.was_reported:
        return
    cdef double now = monotonic_seconds()
    if has_moved:
        activity.last_moved = now
    elif now - activity.last_moved >= report_after:
        activity.was_reported = True
        report(activity, now - activity.last_moved)


cdef void end_activity(Activity *activity) noexcept nogil:
    if activity.kind != NULL and has_profiler:
        end_range(activity.range_id)


# NVTX ranges, with no NVTX library.
#
# NVTX 3 is a protocol, which its headers compile into each program. A profiler names a library in
# NVTX_INJECTION64_PATH. The program calls that library's entry point, which asks for the program's
# tables of function pointers and fills in the ones that it wants called.

# The numbers and layouts are NVTX's.
cdef enum:
    NVTX_VERSION = 3
    EXPORT_CALLBACKS = 1
    EXPORT_VERSION = 3
    MODULE_DOMAINS = 5
    LAST_MODULE = 6
    DOMAIN_RANGE_START = 2
    DOMAIN_RANGE_END = 3
    DOMAIN_CREATE = 12
    LONGEST_TABLE = 16
    MESSAGE_ASCII = 1


cdef struct Attributes:
    uint16_t version
    uint16_t size
    uint32_t category
    int32_t color_type
    uint32_t color
    int32_t payload_type
    int32_t reserved
    uint64_t payload
    int32_t message_type
    const char *message


cdef struct CallbacksExport:
    size_t size
    int (*get_table)(int module, void ****table, unsigned *length) noexcept nogil


cdef struct VersionExport:
    size_t size
    uint32_t version
    uint32_t reserved
    void (*set_profiler_version)(uint32_t version) noexcept nogil


ctypedef int (*Initialize)(const void *(*get_export)(uint32_t) noexcept nogil) noexcept nogil
ctypedef void *(*CreateDomain)(const char *name) noexcept nogil
ctypedef uint64_t (*StartRange)(void *domain, const Attributes *attributes) noexcept nogil
ctypedef void (*EndRange)(void *domain, uint64_t range_id) noexcept nogil

# A profiler may give up unless it finds every module, so the unused ones have tables too.
cdef unsigned table_lengths[LAST_MODULE + 1]
table_lengths[:] = [0, 16, 9, 15, 7, 16, 7]
cdef void *functions[LAST_MODULE + 1][LONGEST_TABLE]
# A table points at the function pointers from index 1 on, and ends in NULL.
cdef void **tables[LAST_MODULE + 1][LONGEST_TABLE + 1]
cdef CallbacksExport callbacks_export
cdef VersionExport version_export
cdef void *domain = NULL


cdef int get_table(int module, void ****table, unsigned *length) noexcept nogil:
    cdef unsigned index
    if not 1 <= module <= LAST_MODULE:
        return False
    for index in range(1, table_lengths[module]):
        tables[module][index] = &functions[module][index]
    if table != NULL:
        table[0] = tables[module]
    if length != NULL:
        length[0] = table_lengths[module]
    return True


cdef void ignore_version(uint32_t _version) noexcept nogil:
    pass


cdef const void *get_export(uint32_t export_id) noexcept nogil:
    if export_id == EXPORT_CALLBACKS:
        return &callbacks_export
    return &version_export if export_id == EXPORT_VERSION else NULL


cdef str attach_profiler():
    """Why it could not be done, or None."""
    global domain
    cdef void **wanted = functions[<int>MODULE_DOMAINS]
    path = os.environb.get(b"NVTX_INJECTION64_PATH")
    if not path:
        return "NVTX_INJECTION64_PATH is not set"
    cdef void *library = dlopen(path, RTLD_LAZY)
    cdef void *entry = NULL if library == NULL else dlsym(library, "InitializeInjectionNvtx2")
    if entry == NULL:
        return f"NVTX_INJECTION64_PATH cannot be used: {os.fsdecode(<bytes>dlerror())}"
    callbacks_export.size, callbacks_export.get_table = sizeof(CallbacksExport), get_table
    version_export.size, version_export.version = sizeof(VersionExport), NVTX_VERSION
    version_export.set_profiler_version = ignore_version
    if not (<Initialize>entry)(get_export):
        return f"{os.fsdecode(path)} refused to start"
    if wanted[<int>DOMAIN_RANGE_START] == NULL:
        warning(f"GPUCOMM_NVTX is on, but {os.fsdecode(path)} has not asked for ranges so far")
    if wanted[<int>DOMAIN_CREATE] != NULL:
        domain = (<CreateDomain>wanted[<int>DOMAIN_CREATE])("gpucomm")
    return None


cdef uint64_t start_range(const char *text) noexcept nogil:
    """Only if there is a profiler. Safe without the GIL, and a range may end on another thread."""
    # Read at each call, since a profiler may change its entries later.
    cdef StartRange start = <StartRange>functions[<int>MODULE_DOMAINS][<int>DOMAIN_RANGE_START]
    cdef Attributes attributes
    memset(&attributes, 0, sizeof(Attributes))
    attributes.version, attributes.size = NVTX_VERSION, sizeof(Attributes)
    attributes.message_type, attributes.message = MESSAGE_ASCII, text
    return 0 if start == NULL else start(domain, &attributes)


cdef void end_range(uint64_t range_id) noexcept nogil:
    cdef EndRange end = <EndRange>functions[<int>MODULE_DOMAINS][<int>DOMAIN_RANGE_END]
    if end != NULL:
        end(domain, range_id)


if settings.NVTX:
    _problem = attach_profiler()
    has_profiler = _problem is None
    if not has_profiler:
        warning(
            f"GPUCOMM_NVTX is on, but no profiler listens ({_problem}). Install NVIDIA Nsight "
            "Systems, and start each rank under `nsys profile --trace=cuda,nvtx`."
        )
is_tracing = has_profiler or is_reporting
