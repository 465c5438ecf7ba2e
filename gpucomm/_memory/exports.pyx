"""Offers this process's memory to its peers, and keeps track of who may have it mapped."""

from libc.stdlib cimport calloc, free

from gpucomm._base.threads cimport pthread_mutex_lock, pthread_mutex_t, pthread_mutex_unlock
from gpucomm._driver.context cimport (
    context_of_memory, enter, is_alive, leave, relax_capture, restore_capture,
)
from gpucomm._driver.pointer cimport (
    MEMORY_DEVICE, MEMORY_MANAGED, MEMORY_POOL, MEMORY_VMM, query_memory,
)
from gpucomm._driver.table cimport (
    GC_HANDLE_DESCRIPTOR, GC_HANDLE_FABRIC, GC_NOT_SUPPORTED, GC_SUCCESS, cu, failed,
)
from gpucomm._driver.vmm cimport PieceId, are_piece_ids_unsound, check_piece_ids, identify_piece
from gpucomm._memory.ipc_handle cimport export_memory, is_span
from gpucomm._memory.vmm_socket cimport start_serving_pieces
from gpucomm._memory.vmm_spans cimport export_span, is_span_gone

cdef bint has_exported_vmm = False  # only a hint, so it needs no lock


cdef const char *why_not_exportable(const Memory *memory, gc_address address) noexcept nogil:
    cdef PieceId id
    cdef Fault fault
    if memory.kind == MEMORY_POOL:
        return "pool memory cannot be exported"
    if memory.kind == MEMORY_MANAGED:
        return "managed memory cannot be exported"
    if memory.kind != MEMORY_VMM:
        return NULL
    if cu.vmm_export == NULL:
        return "this driver cannot export VMM memory"
    if identify_piece(address, &id, &fault) == 0:
        if not id.handle_types & (GC_HANDLE_DESCRIPTOR | GC_HANDLE_FABRIC):
            return "this VMM memory was not created exportable"
    if are_piece_ids_unsound():
        return "this driver does not show when VMM memory is replaced"
    return NULL


cdef int export_range(
    const Memory *memory, gc_address address, size_t size, bint is_exact, IpcHandle *ipc_handle,
    Fault *fault,
) noexcept nogil:
    global has_exported_vmm
    if memory.kind == MEMORY_DEVICE:
        return export_memory(memory, ipc_handle, fault) or 1
    # Asked first only until one has worked: a program with no such memory is spared the check.
    if memory.kind != MEMORY_VMM or not has_exported_vmm and why_not_exportable(memory, address):
        return -failed(GC_NOT_SUPPORTED, "cuIpcGetMemHandle", fault)
    cdef Context *context = context_of_memory(memory, fault)
    cdef int result = -1 if context == NULL else check_piece_ids(context, fault)
    if result <= 0:
        return result
    if (
        export_span(context, address, size, is_exact, ipc_handle, fault) < 0
        or start_serving_pieces(fault) < 0
    ):
        return -1
    has_exported_vmm = True
    return 1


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
    cdef bint is_gone
    if is_span(record.buffer_id):
        is_gone = is_span_gone(record.buffer_id)  # its other pieces may go while one is in use
    else:
        is_gone = checks > 1 and is_freed(record)  # so steady traffic costs no driver call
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
