"""Checks the path from another GPU with a known pattern, before any message takes it.

Behind some PCIe switches and IOMMU settings, copies between GPUs succeed and deliver wrong bytes.
"""

from libc.stdint cimport int64_t
from libc.stdlib cimport free, malloc

from gpucomm._base.counters cimport PEER_CHECK_FAILED
from gpucomm._base.threads cimport (
    assert_held, atomic_add, atomic_load, atomic_store, pthread_atfork, pthread_mutex_lock,
    pthread_mutex_t, pthread_mutex_unlock,
)
from gpucomm._driver.context cimport (
    CHECK_PATTERN, CHECKED_PATHS, DEVICE_STREAM, Context, enter, internal_stream, leave,
)
from gpucomm._driver.pointer cimport Memory, query_memory
from gpucomm._driver.table cimport GC_OUT_OF_MEMORY, Fault, cu, failed, gc_address, gc_stream
from gpucomm._driver.worker cimport assert_may_block, is_idle, poll_job, start_job
from gpucomm._memory.api cimport (
    ContextBuffers, Mapping, acquire_context_buffer, acquire_mapping, add_importer, export_memory,
    forget_context_buffers, process_identity, release_context_buffer, release_mapping,
    trim_context_buffers,
)
from gpucomm._progress.api cimport (
    CONTROL_CHECK_PATTERN, CONTROL_CHECK_REQUEST, FINISHED, WAITING, progress_lock, send_control,
)
from gpucomm._routes.route cimport peer_process
from gpucomm._routes.table cimport refuse, refuse_after

from gpucomm._base import resources

cdef enum:
    # Twice this is the block that an export exposes in any case.
    PATTERN_SIZE = 1 << 20
    PATTERN_WORDS = PATTERN_SIZE // 8


cdef enum Verdict:
    UNCHECKED
    CHECKING
    SOUND
    CORRUPT


# From one GPU of one process, into the context that lists it. Under the progress lock.
cdef struct Path:
    uint64_t process
    uint64_t gpu
    Verdict verdict
    Path *next


# Each has a known pattern, followed by room for a copy of another's.
cdef ContextBuffers patterns
cdef pthread_mutex_t room_lock  # only workers take it
cdef int64_t checks = 0


cdef inline uint64_t word_of_pattern(uint64_t process, uint64_t gpu, size_t index) noexcept nogil:
    """Each GPU has its own, since a faulty path may read the same address on another GPU."""
    return ((process ^ gpu) + index) * 0x9E3779B97F4A7C15ULL | 1


cdef int finish(gc_stream stream, bint is_broken, Fault *fault) noexcept nogil:
    """Waits even after a fault, since earlier work may be using memory that is about to go."""
    cdef Fault later
    assert_may_block("cuStreamSynchronize")
    if failed(cu.stream_synchronize(stream), "cuStreamSynchronize", &later if is_broken else fault):
        cu.stream_synchronize(stream)
        return -1
    return -1 if is_broken else 0


cdef int write_pattern(ContextBuffer *own, Fault *fault) noexcept nogil:
    cdef int index
    cdef gc_stream stream = internal_stream(own.context, DEVICE_STREAM, fault)
    if stream == NULL:
        return -1
    cdef uint64_t *words = <uint64_t *>malloc(PATTERN_SIZE)
    if words == NULL:
        return -failed(GC_OUT_OF_MEMORY, "malloc", fault)
    for index in range(PATTERN_WORDS):
        words[index] = word_of_pattern(process_identity(), own.context.gpu, index)
    cdef bint is_broken = failed(
        cu.copy_to_device(own.address, words, PATTERN_SIZE, stream), "cuMemcpyHtoDAsync", fault
    )
    cdef int result = finish(stream, is_broken, fault)
    free(words)
    return result


cdef int show_pattern(Transfer *transfer, ShownPattern *shown, Refusal *refusal) noexcept nogil:
    assert_held(&progress_lock)
    cdef Memory memory
    cdef Fault fault
    cdef int result = 1
    if shown.buffer == NULL:
        result = acquire_context_buffer(
            &patterns, transfer.operation.context, &shown.buffer, &fault
        )
    if result <= 0:
        return WAITING if result == 0 else refuse_after(transfer, refusal, &fault)
    if peer_process(transfer) == process_identity():  # which needs no CUDA IPC
        shown.ipc_handle.process, shown.ipc_handle.base = process_identity(), shown.buffer.address
    elif (
        query_memory(shown.buffer.address, &memory, &fault) < 0
        or export_memory(&memory, &shown.ipc_handle, &fault) < 0
    ):
        return refuse_after(transfer, refusal, &fault)
    send_control(
        transfer.operation, &transfer.peer, CONTROL_CHECK_PATTERN, 0, 0, &shown.ipc_handle,
        sizeof(IpcHandle),
    )
    return FINISHED


cdef void release_pattern(Transfer *transfer, ShownPattern *shown) noexcept nogil:
    if shown.ipc_handle.buffer_id:
        add_importer(peer_process(transfer), &shown.ipc_handle, shown.buffer.context)
    if shown.buffer != NULL:
        release_context_buffer(shown.buffer)


cdef int fetch(ContextBuffer *own, gc_address source, uint64_t *words, Fault *fault) noexcept nogil:
    """Copies a pattern as a message would be copied."""
    cdef Context *context = own.context
    cdef gc_address room = own.address + PATTERN_SIZE
    cdef int result = -1
    cdef int entered = enter(context, fault)
    cdef gc_stream stream = NULL if entered < 0 else internal_stream(context, DEVICE_STREAM, fault)
    if stream != NULL:
        pthread_mutex_lock(&room_lock)
        result = finish(
            stream,
            failed(cu.fill_bytes(room, 0, PATTERN_SIZE, stream), "cuMemsetD8Async", fault)
            or failed(
                cu.copy_on_device(room, source, PATTERN_SIZE, stream), "cuMemcpyDtoDAsync", fault
            )
            or failed(
                cu.copy_to_host(words, room, PATTERN_SIZE, stream), "cuMemcpyDtoHAsync", fault
            ),
            fault,
        )
        pthread_mutex_unlock(&room_lock)
    leave(entered)
    return result


cdef int compare(PeerCheck *check, gc_address source, Fault *fault) noexcept nogil:
    cdef int index
    cdef uint64_t *words = <uint64_t *>malloc(PATTERN_SIZE)
    if words == NULL:
        return -failed(GC_OUT_OF_MEMORY, "malloc", fault)
    cdef int result = fetch(check.own, source, words, fault)
    check.is_sound = True
    for index in range(PATTERN_WORDS if result == 0 else 0):
        check.is_sound &= words[index] == word_of_pattern(check.pattern.process, check.gpu, index)
    free(words)
    return result


cdef int run_check(Job *job, Fault *fault) noexcept nogil:
    cdef PeerCheck *check = <PeerCheck *>job
    cdef Mapping *mapping
    cdef int result = -1
    if check.pattern.process == process_identity():
        result = compare(check, check.pattern.base, fault)
    elif (mapping := acquire_mapping(&check.pattern, check.own.context, False, fault)) != NULL:
        result = compare(check, mapping.base, fault)
        release_mapping(mapping)
    release_context_buffer(check.own)
    return result


cdef Path *path_of(const Transfer *transfer) noexcept nogil:
    """NULL if memory ran out."""
    cdef Path **paths = <Path **>&transfer.operation.context.slots[<int>CHECKED_PATHS]
    cdef Path *path = paths[0]
    while path != NULL and (path.process != peer_process(transfer) or path.gpu != transfer.key.gpu):
        path = path.next
    if path == NULL and (path := <Path *>malloc(sizeof(Path))) != NULL:
        path[0] = Path(peer_process(transfer), transfer.key.gpu, UNCHECKED, paths[0])
        paths[0] = path
    return path


cdef int check_peer(Transfer *transfer, PeerCheck *check, Refusal *refusal) noexcept nogil:
    assert_held(&progress_lock)
    cdef Fault fault = Fault("malloc", GC_OUT_OF_MEMORY)
    cdef int result
    if transfer.key.gpu == transfer.operation.context.gpu:
        return FINISHED
    cdef Path *path = path_of(transfer)
    if path == NULL:
        return refuse_after(transfer, refusal, &fault)
    if not is_idle(&check.job):
        if (result := poll_job(&check.job, &fault)) == 0:
            return WAITING
        if result < 0:
            path.verdict = UNCHECKED
            return refuse_after(transfer, refusal, &fault)
        path.verdict = SOUND if check.is_sound else CORRUPT
        atomic_add(&checks, 1)
    if awaits_pattern(check) or path.verdict == CHECKING:
        return WAITING
    if path.verdict == SOUND:
        return FINISHED
    if path.verdict == CORRUPT:
        refuse(
            refusal, PEER_CHECK_FAILED,
            "a test pattern copied from rank %d's GPU to rank %d's arrived damaged",
            transfer.peer.rank, transfer.operation.comm.rank,
        )
        refusal.is_lasting = True
        return -1
    if check.has_pattern:
        result = acquire_context_buffer(&patterns, transfer.operation.context, &check.own, &fault)
        if result <= 0:
            return WAITING if result == 0 else refuse_after(transfer, refusal, &fault)
        path.verdict, check.gpu = CHECKING, path.gpu
        start_job(&check.job, run_check)
    else:
        check.was_requested = True
        send_control(transfer.operation, &transfer.peer, CONTROL_CHECK_REQUEST)
    return WAITING


def _trim() -> None:
    with nogil:
        trim_context_buffers(&patterns)


def _report() -> dict[str, int]:
    return {"bytes": atomic_load(&patterns.held_bytes), "checks": atomic_load(&checks)}


def _reset() -> None:
    atomic_store(&checks, 0)


cdef void after_fork_in_child() noexcept nogil:
    forget_context_buffers(&patterns)


patterns.slot, patterns.record_size = CHECK_PATTERN, sizeof(ContextBuffer)
patterns.size, patterns.prepare = 2 * PATTERN_SIZE, write_pattern
pthread_atfork(NULL, NULL, after_fork_in_child)
resources.register("peer_checks", report=_report, reset=_reset, trim=_trim)
