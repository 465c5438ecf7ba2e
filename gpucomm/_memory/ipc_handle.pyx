"""CUDA IPC handles of this process's allocations."""

from libc.stdlib cimport calloc, free
from libc.string cimport memset
from posix.unistd cimport getpid

from gpucomm._base.threads cimport (
    monotonic_seconds, pthread_atfork, pthread_mutex_lock, pthread_mutex_t, pthread_mutex_unlock,
)
from gpucomm._driver.context cimport (
    context_of_memory, enter, is_alive, leave, relax_capture, restore_capture,
)
from gpucomm._driver.pointer cimport query_memory
from gpucomm._driver.table cimport GC_NOT_SUPPORTED, GC_SUCCESS, cu, failed, gc_result

import os

cdef enum:
    EXPORT_SLOTS = 4096

cdef uint64_t GOLDEN_RATIO = 0x9E3779B97F4A7C15ULL
cdef uint64_t identity = int.from_bytes(os.urandom(8), "little") | 1

cdef pthread_mutex_t lock
# Direct-mapped, since buffer ids count up and a collision costs only one cheap call.
cdef IpcHandle exports[EXPORT_SLOTS]


cdef uint64_t process_identity() noexcept nogil:
    return identity


def identity_of_process() -> int:
    return identity


cdef int export_memory(const Memory *memory, IpcHandle *ipc_handle, Fault *fault) noexcept nogil:
    cdef IpcHandle *slot = &exports[memory.buffer_id % EXPORT_SLOTS]
    pthread_mutex_lock(&lock)
    cdef IpcHandle found = slot[0]
    pthread_mutex_unlock(&lock)
    if found.process == identity and found.buffer_id == memory.buffer_id:
        ipc_handle[0] = found
        return 0

    if cu.ipc_export_memory == NULL:
        failed(GC_NOT_SUPPORTED, "cuIpcGetMemHandle", fault)
        return -1
    cdef Context *context = context_of_memory(memory, fault)
    cdef int entered = -1 if context == NULL else enter(context, fault)
    if entered == -1:
        return -1
    cdef int capture_mode = relax_capture()
    cdef gc_result code = cu.ipc_export_memory(&found.handle, memory.base)
    restore_capture(capture_mode)
    leave(entered)
    if failed(code, "cuIpcGetMemHandle", fault):
        return -1
    found.process = identity
    found.buffer_id = memory.buffer_id
    found.base = memory.base
    found.size = memory.size
    pthread_mutex_lock(&lock)
    slot[0] = found
    pthread_mutex_unlock(&lock)
    ipc_handle[0] = found
    return 0


cdef void after_fork_in_child() noexcept nogil:
    global identity
    cdef uint64_t nanoseconds = <uint64_t>(monotonic_seconds() * 1e9)
    identity = ((identity ^ nanoseconds) * GOLDEN_RATIO + <uint64_t>getpid()) * GOLDEN_RATIO
    memset(&lock, 0, sizeof(lock))


pthread_atfork(NULL, NULL, after_fork_in_child)


# Which peers may have this process's memory mapped, and when to ask them to close it.
#
# A close can stall the importer, and is needless while the allocation lives and its GPU has room.
# Only the exporter can see either, and it can without waiting for the device.

cdef enum:
    BUCKETS = 1024
    CHECKS_OUT_OF_STEADY_USE = 5
    ROOMY_SHARE = 8  # a GPU has room while one part in this many is free
    # The buffer id of a record that stands for all that an importer could close, in one context.
    ANY_BUFFER = 0


cdef struct Import:
    uint64_t process
    uint64_t buffer_id
    gc_address base
    Context *context
    int checks_since_use
    Import *next


# Held for no driver call. Records join a bucket at its front, and only the checker removes them.
cdef pthread_mutex_t imports_lock
cdef Import *buckets[BUCKETS]


cdef void add_record(
    uint64_t process, uint64_t buffer_id, gc_address base, Context *context,
) noexcept nogil:
    cdef Import **bucket = &buckets[buffer_id % BUCKETS]
    pthread_mutex_lock(&imports_lock)
    cdef Import *record = bucket[0]
    while record != NULL and not (
        record.buffer_id == buffer_id and record.process == process and record.context == context
    ):
        record = record.next
    if record != NULL:
        record.checks_since_use = 0
    elif (record := <Import *>calloc(1, sizeof(Import))) != NULL:
        record[0] = Import(process, buffer_id, base, context, 0, bucket[0])
        bucket[0] = record
    pthread_mutex_unlock(&imports_lock)


cdef void add_importer(
    uint64_t process, const IpcHandle *ipc_handle, Context *context,
) noexcept nogil:
    add_record(process, ipc_handle.buffer_id, ipc_handle.base, context)


cdef bint is_freed(const Import *record) noexcept nogil:
    cdef Memory memory
    cdef Fault fault
    return query_memory(record.base, &memory, &fault) == 0 and memory.buffer_id != record.buffer_id


cdef bint is_short_of_memory(Context *context) noexcept nogil:
    cdef Fault fault
    cdef size_t available = 0, total = 0
    cdef int mode = relax_capture()
    cdef int entered = enter(context, &fault) if is_alive(context) else -1
    cdef bint is_known = entered >= 0 and cu.memory_info(&available, &total) == GC_SUCCESS
    leave(entered)
    restore_capture(mode)
    return is_known and available < total // ROOMY_SHARE


cdef bint stays_after_check(const Import *record, int checks, Notifier notify) noexcept nogil:
    if record.buffer_id == ANY_BUFFER:
        if is_short_of_memory(record.context):
            return notify(record.process, ANY_BUFFER) == 0
        return True
    cdef bint is_gone = checks > 1 and is_freed(record)  # so steady traffic costs no driver call
    if is_gone and notify(record.process, record.buffer_id) < 0:
        return False
    # Frameworks free their caches when memory runs out, and try again at once. So what they may
    # free must be closed by then.
    if is_gone or checks >= CHECKS_OUT_OF_STEADY_USE:
        add_record(record.process, ANY_BUFFER, 0, record.context)
    return not is_gone


cdef void remove_record(Import *record) noexcept nogil:
    cdef Import **link = &buckets[record.buffer_id % BUCKETS]
    while link[0] != record:
        link = &link[0].next
    link[0] = record.next
    free(record)


cdef void check_exports(Notifier notify) noexcept nogil:
    cdef Import *record
    cdef Import *checked
    cdef int index, checks
    cdef bint stays
    pthread_mutex_lock(&imports_lock)
    for index in range(BUCKETS):
        record = buckets[index]
        while record != NULL:
            checks = min(record.checks_since_use + 1, <int>CHECKS_OUT_OF_STEADY_USE)
            record.checks_since_use = checks
            pthread_mutex_unlock(&imports_lock)
            stays = stays_after_check(record, checks, notify)
            pthread_mutex_lock(&imports_lock)
            checked, record = record, record.next
            if not stays:
                remove_record(checked)
    pthread_mutex_unlock(&imports_lock)
