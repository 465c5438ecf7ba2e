"""Checks the path from another GPU with a known pattern, before any message takes it.

Behind some PCIe switches and IOMMU settings, copies between GPUs succeed and deliver wrong bytes.
"""

from libc.stdint cimport int64_t
from libc.stdlib cimport free, malloc

from gpucomm._base.threads cimport atomic_add, atomic_load, atomic_store, pthread_atfork
from gpucomm._driver.context cimport LANE_DEVICE, enter, lane_stream, leave
from gpucomm._driver.pointer cimport Memory, query_memory
from gpucomm._driver.table cimport GC_OUT_OF_MEMORY, cu, failed, gc_address, gc_stream
from gpucomm._memory.context_buffers cimport (
    Reserves, acquire_reserve, forget_reserves, release_reserve, trim_reserves,
)
from gpucomm._memory.ipc_cache cimport acquire_mapping, release_mapping
from gpucomm._memory.ipc_handle cimport export_memory, process_identity
from gpucomm._memory.mappings cimport Mapping

from gpucomm._base import resources

cdef enum:
    # Twice this is the block that an export exposes in any case.
    PATTERN_SIZE = 1 << 20
    PATTERN_WORDS = PATTERN_SIZE // 8


cdef struct Path:
    uint64_t process
    uint64_t gpu
    Context *context
    Verdict verdict
    Path *next


cdef Reserves samples
cdef Path *paths = NULL
cdef int64_t checks = 0


cdef inline uint64_t word_of_pattern(uint64_t process, uint64_t gpu, size_t index) noexcept nogil:
    """Each sample has its own, since a faulty path may read the same address on another GPU."""
    return ((process ^ gpu) + index) * 0x9E3779B97F4A7C15ULL | 1


cdef int finish(gc_stream stream, bint is_broken, Fault *fault) noexcept nogil:
    """Waits even after a fault, since earlier work may be using memory that is about to go."""
    cdef Fault later
    if failed(cu.stream_synchronize(stream), "cuStreamSynchronize", &later if is_broken else fault):
        cu.stream_synchronize(stream)
        return -1
    return -1 if is_broken else 0


cdef int write_pattern(Sample *sample, Fault *fault) noexcept nogil:
    cdef int index
    cdef gc_stream stream = lane_stream(sample.context, LANE_DEVICE, fault)
    if stream == NULL:
        return -1
    cdef uint64_t *words = <uint64_t *>malloc(PATTERN_SIZE)
    if words == NULL:
        return -failed(GC_OUT_OF_MEMORY, "malloc", fault)
    for index in range(PATTERN_WORDS):
        words[index] = word_of_pattern(process_identity(), sample.context.gpu, index)
    cdef bint is_broken = failed(
        cu.copy_to_device(sample.address, words, PATTERN_SIZE, stream), "cuMemcpyHtoDAsync", fault
    )
    cdef int result = finish(stream, is_broken, fault)
    free(words)
    return result


cdef Sample *acquire_sample(Context *context, Fault *fault) noexcept nogil:
    return acquire_reserve(&samples, context, fault)


cdef void release_sample(Sample *sample) noexcept nogil:
    release_reserve(&samples, sample)


cdef int describe_sample(
    const Sample *sample, bint is_for_peer, Exported *described, Fault *fault,
) noexcept nogil:
    cdef Memory memory
    if not is_for_peer:
        described.process, described.base = process_identity(), sample.address
        return 0
    if query_memory(sample.address, &memory, fault) < 0:
        return -1
    return export_memory(&memory, described, fault)


cdef Verdict verdict_on(uint64_t process, uint64_t gpu, Context *context) noexcept nogil:
    cdef Path *path = paths
    if gpu == context.gpu:
        return SOUND
    while path != NULL:
        if path.process == process and path.gpu == gpu and path.context == context:
            return path.verdict
        path = path.next
    return UNCHECKED


cdef int fetch(Context *context, gc_address source, uint64_t *words, Fault *fault) noexcept nogil:
    cdef Sample *own = acquire_sample(context, fault)
    if own == NULL:
        return -1
    cdef gc_address room = own.address + PATTERN_SIZE
    cdef int result = -1
    cdef int entered = enter(context, fault)
    cdef gc_stream stream = NULL if entered < 0 else lane_stream(context, LANE_DEVICE, fault)
    if stream != NULL:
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
    leave(entered)
    release_sample(own)
    return result


cdef Verdict compare(
    const Exported *sample, gc_address source, uint64_t gpu, Context *context, Fault *fault,
) noexcept nogil:
    cdef int index
    cdef Verdict verdict = UNCHECKED
    cdef uint64_t *words = <uint64_t *>malloc(PATTERN_SIZE)
    if words == NULL:
        failed(GC_OUT_OF_MEMORY, "malloc", fault)
    elif fetch(context, source, words, fault) == 0:
        verdict = SOUND
        for index in range(PATTERN_WORDS):
            if words[index] != word_of_pattern(sample.process, gpu, index):
                verdict = CORRUPT
    free(words)
    return verdict


cdef Verdict check_copies(
    const Exported *sample, uint64_t gpu, Context *context, Fault *fault,
) noexcept nogil:
    global paths
    cdef Mapping *mapping = NULL
    if sample.process != process_identity():
        mapping = acquire_mapping(sample, context, False, fault)
        if mapping == NULL:
            return UNCHECKED
    cdef Verdict verdict = compare(
        sample, sample.base if mapping == NULL else mapping.base, gpu, context, fault
    )
    if mapping != NULL:
        release_mapping(mapping)
    cdef Path *path = NULL if verdict == UNCHECKED else <Path *>malloc(sizeof(Path))
    if path != NULL:
        path[0] = Path(sample.process, gpu, context, verdict, paths)
        paths = path
        atomic_add(&checks, 1)
    return verdict


def _trim() -> None:
    with nogil:
        trim_reserves(&samples)


def _report() -> dict[str, int]:
    return {"bytes": atomic_load(&samples.held_bytes), "checks": atomic_load(&checks)}


def _reset() -> None:
    atomic_store(&checks, 0)


cdef void after_fork_in_child() noexcept nogil:
    global paths
    forget_reserves(&samples)
    paths = NULL


samples.record_size, samples.size, samples.prepare = sizeof(Sample), 2 * PATTERN_SIZE, write_pattern
pthread_atfork(NULL, NULL, after_fork_in_child)
resources.register("peer_checks", report=_report, reset=_reset, trim=_trim)
