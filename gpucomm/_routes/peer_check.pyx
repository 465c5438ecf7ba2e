"""Checks the path from another GPU with a known pattern, before any data takes it.

Behind some PCIe switches and IOMMU settings, copies between GPUs succeed and deliver wrong bytes.
A kernel's loads and stores take other hardware than a copy does, so they have a check of their own.
"""

from libc.stdint cimport int64_t
from libc.stdlib cimport free, malloc
from libc.string cimport memset

from gpucomm._base.counters cimport PEER_CHECK_FAILED
from gpucomm._base.threads cimport (
    assert_held, atomic_add, atomic_load, atomic_store, pthread_atfork, pthread_mutex_lock,
    pthread_mutex_t, pthread_mutex_unlock,
)
from gpucomm._driver.context cimport (
    CHECK_PATTERN, CHECKED_PATHS, DEVICE_STREAM, enter, internal_stream, leave,
)
from gpucomm._driver.pointer cimport Memory, query_memory
from gpucomm._driver.table cimport GC_OUT_OF_MEMORY, cu, failed, gc_address, gc_stream
from gpucomm._driver.worker cimport assert_may_block, is_idle, poll_job, start_job
from gpucomm._kernels.reduce cimport Copy, queue_copies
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
    # A pattern, room for a copy of another's, and cells for peers to write: together, the block
    # that an export exposes in any case.
    PATTERN_SIZE = 768 << 10
    PATTERN_WORDS = PATTERN_SIZE // 8
    CELL_SIZE = 4096
    CELLS = 128
    # Another peer may pick the same cell at the same time, but hardly so often.
    CELLS_TRIED = 4


cdef struct Pattern:
    ContextBuffer buffer
    IpcHandle ipc_handle  # under the progress lock; zero until it is exported


# From one GPU of one process, into the context that lists it. Under the progress lock.
cdef struct Path:
    uint64_t process
    uint64_t gpu
    bint is_of_kernels
    Verdict verdict
    Path *next


cdef ContextBuffers patterns
cdef pthread_mutex_t room_lock  # only workers take it
cdef int64_t checks = 0
cdef bint checks_own_gpu = False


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
    memset(&(<Pattern *>own).ipc_handle, 0, sizeof(IpcHandle))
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


cdef inline int hold_pattern(Context *context, ShownPattern *shown, Fault *fault) noexcept nogil:
    if shown.buffer != NULL:
        return 1
    return acquire_context_buffer(&patterns, context, &shown.buffer, fault)


cdef void allocate_pattern(Context *context) noexcept nogil:
    cdef ContextBuffer *buffer = NULL
    cdef Fault fault
    if acquire_context_buffer(&patterns, context, &buffer, &fault) == 1:
        release_context_buffer(buffer)


cdef int export_pattern(Context *context, ShownPattern *shown, Fault *fault) noexcept nogil:
    assert_held(&progress_lock)
    cdef Memory memory
    cdef int result = hold_pattern(context, shown, fault)
    if result <= 0:
        return result
    cdef IpcHandle *known = &(<Pattern *>shown.buffer).ipc_handle
    if known.buffer_id == 0 and (
        query_memory(shown.buffer.address, &memory, fault) < 0
        or export_memory(&memory, known, fault) < 0
    ):
        return -1
    shown.ipc_handle = known[0]
    return 1


cdef int show_pattern(Transfer *transfer, ShownPattern *shown, Refusal *refusal) noexcept nogil:
    cdef Fault fault
    cdef int result
    if peer_process(transfer) != process_identity():
        result = export_pattern(transfer.operation.context, shown, &fault)
    elif (result := hold_pattern(transfer.operation.context, shown, &fault)) > 0:
        shown.ipc_handle.process, shown.ipc_handle.base = process_identity(), shown.buffer.address
    if result <= 0:
        return WAITING if result == 0 else refuse_after(transfer, refusal, &fault)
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


cdef bint cannot_copy(
    const PeerCheck *check, Copy copy, gc_stream stream, Fault *fault,
) noexcept nogil:
    """In the way that is being checked."""
    if check.is_of_kernels:
        return queue_copies(check.own.context, stream, &copy, 1, fault) < 0
    return failed(
        cu.copy_on_device(copy.target, copy.source, copy.size, stream), "cuMemcpyDtoDAsync", fault
    )


cdef int fetch(
    PeerCheck *check, gc_address source, int64_t size, bint writes_first, uint64_t *words,
    Fault *fault,
) noexcept nogil:
    """What it writes there first is the start of this end's own pattern."""
    cdef Context *context = check.own.context
    cdef gc_address own = check.own.address, room = own + PATTERN_SIZE
    cdef int result = -1
    cdef int entered = enter(context, fault)
    cdef gc_stream stream = NULL if entered < 0 else internal_stream(context, DEVICE_STREAM, fault)
    if stream != NULL:
        pthread_mutex_lock(&room_lock)
        result = finish(
            stream,
            failed(cu.fill_bytes(room, 0, size, stream), "cuMemsetD8Async", fault)
            or writes_first and cannot_copy(check, Copy(source, own, size), stream, fault)
            or cannot_copy(check, Copy(room, source, size), stream, fault)
            or failed(cu.copy_to_host(words, room, size, stream), "cuMemcpyDtoHAsync", fault),
            fault,
        )
        pthread_mutex_unlock(&room_lock)
    leave(entered)
    return result


cdef bint is_pattern(
    const uint64_t *words, int64_t size, uint64_t process, uint64_t gpu,
) noexcept nogil:
    cdef int index
    for index in range(size // 8):
        if words[index] != word_of_pattern(process, gpu, index):
            return False
    return True


cdef int compare_writes(
    PeerCheck *check, gc_address cells, uint64_t *words, Fault *fault,
) noexcept nogil:
    """Reads are known to be sound by now."""
    cdef uint64_t process = process_identity(), gpu = check.own.context.gpu, cell
    cdef int attempt
    for attempt in range(CELLS_TRIED):
        cell = (process >> 8 * attempt + 8) % CELLS
        if fetch(check, cells + cell * CELL_SIZE, CELL_SIZE, True, words, fault) < 0:
            return -1
        check.is_sound = is_pattern(words, CELL_SIZE, process, gpu)
        if check.is_sound:
            break
    return 0


cdef int compare(PeerCheck *check, gc_address source, Fault *fault) noexcept nogil:
    cdef uint64_t *words = <uint64_t *>malloc(PATTERN_SIZE)
    if words == NULL:
        return -failed(GC_OUT_OF_MEMORY, "malloc", fault)
    cdef int result = fetch(check, source, PATTERN_SIZE, False, words, fault)
    check.is_sound = result == 0 and is_pattern(
        words, PATTERN_SIZE, check.pattern.process, check.gpu
    )
    if check.is_sound and check.is_of_kernels:
        result = compare_writes(check, source + 2 * PATTERN_SIZE, words, fault)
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


cdef Path *path_of(
    Context *context, uint64_t process, uint64_t gpu, bint is_of_kernels,
) noexcept nogil:
    """NULL if memory ran out."""
    cdef Path **paths = <Path **>&context.slots[<int>CHECKED_PATHS]
    cdef Path *path = paths[0]
    while path != NULL and (
        path.process != process or path.gpu != gpu or path.is_of_kernels != is_of_kernels
    ):
        path = path.next
    if path == NULL and (path := <Path *>malloc(sizeof(Path))) != NULL:
        path[0] = Path(process, gpu, is_of_kernels, UNCHECKED, paths[0])
        paths[0] = path
    return path


cdef Verdict advance_check(
    Context *context, PeerCheck *check, uint64_t process, uint64_t gpu, Fault *fault,
) noexcept nogil:
    """UNCHECKED means a fault, or, if `fault.call` is NULL, that the peer's pattern is needed."""
    assert_held(&progress_lock)
    cdef int result
    fault[0] = Fault(NULL, 0)
    if gpu == context.gpu and not (checks_own_gpu and process != process_identity()):
        return SOUND
    cdef Path *path = path_of(context, process, gpu, check.is_of_kernels)
    if path == NULL:
        failed(GC_OUT_OF_MEMORY, "malloc", fault)
        return UNCHECKED
    if not is_idle(&check.job):
        if (result := poll_job(&check.job, fault)) != 0:
            path.verdict = UNCHECKED if result < 0 else SOUND if check.is_sound else CORRUPT
            atomic_add(&checks, result > 0)
        return path.verdict
    if awaits_pattern(check):
        return CHECKING
    if path.verdict != UNCHECKED or not check.has_pattern:
        return path.verdict
    if (result := acquire_context_buffer(&patterns, context, &check.own, fault)) > 0:
        path.verdict, check.gpu = CHECKING, gpu
        start_job(&check.job, run_check)
    return UNCHECKED if result < 0 else CHECKING


cdef int check_peer(Transfer *transfer, PeerCheck *check, Refusal *refusal) noexcept nogil:
    cdef Fault fault
    cdef Verdict verdict = advance_check(
        transfer.operation.context, check, peer_process(transfer), transfer.key.gpu, &fault
    )
    if verdict == CORRUPT:
        refuse(
            refusal, PEER_CHECK_FAILED,
            "a test pattern copied from rank %d's GPU to rank %d's arrived damaged",
            transfer.peer.rank, transfer.operation.comm.rank,
        )
        refusal.is_lasting = True
        return -1
    if verdict == UNCHECKED and fault.call != NULL:
        return refuse_after(transfer, refusal, &fault)
    if verdict == UNCHECKED:
        check.was_requested = True
        send_control(transfer.operation, &transfer.peer, CONTROL_CHECK_REQUEST)
    return FINISHED if verdict == SOUND else WAITING


cdef Verdict check_kernels(
    Context *context, PeerCheck *check, uint64_t gpu, const IpcHandle *pattern, Fault *fault,
) noexcept nogil:
    if not check.has_pattern:
        check.pattern, check.has_pattern, check.is_of_kernels = pattern[0], True, True
    return advance_check(context, check, pattern.process, gpu, fault)


def check_own_gpu_too() -> None:
    """So that a machine with one GPU can test the check."""
    global checks_own_gpu
    checks_own_gpu = True


def _trim() -> None:
    with nogil:
        trim_context_buffers(&patterns)


def _report() -> dict[str, int]:
    return {"bytes": atomic_load(&patterns.held_bytes), "checks": atomic_load(&checks)}


def _reset() -> None:
    atomic_store(&checks, 0)


cdef void after_fork_in_child() noexcept nogil:
    forget_context_buffers(&patterns)


patterns.slot, patterns.record_size = CHECK_PATTERN, sizeof(Pattern)
patterns.size, patterns.prepare = 2 * PATTERN_SIZE + CELLS * CELL_SIZE, write_pattern
pthread_atfork(NULL, NULL, after_fork_in_child)
resources.register("peer_checks", report=_report, reset=_reset, trim=_trim)
