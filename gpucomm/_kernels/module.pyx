"""Links the shipped PTX, loads it once in each context, and launches its kernels."""

from libc.stdio cimport snprintf
from libc.stdlib cimport calloc, free, getenv
from libc.string cimport memset, strcmp, strlen

from gpucomm._base.log cimport LOG_DEBUG, log
from gpucomm._base.threads cimport (
    atomic_load, atomic_store, monotonic_seconds, pthread_atfork, pthread_mutex_lock,
    pthread_mutex_t, pthread_mutex_unlock,
)
from gpucomm._driver.context cimport KERNELS, enter, leave, relax_capture, restore_capture
from gpucomm._driver.table cimport (
    GC_DEVICE_MULTIPROCESSORS, GC_JIT_ERROR_LOG, GC_JIT_ERROR_LOG_SIZE, GC_JIT_INPUT_PTX,
    GC_OUT_OF_MEMORY, cu, failed, gc_function, gc_link, gc_module, result_name,
)
from gpucomm._driver.worker cimport assert_may_block, is_inside_pass

from pathlib import Path

cdef enum:
    LOG_SIZE = 2048
    REASON_SIZE = LOG_SIZE + 256
    RETRY_SECONDS = 1
    BLOCK_THREADS = 256
    # Whole waves, since no kernel has more than 64 registers. ci/ptx checks that.
    BLOCKS_PER_MULTIPROCESSOR = 8

# The outcome of one attempt to load. Constant once in its context's slot, and never freed: the
# module goes with its context.
cdef struct Attempt:
    Context *context
    gc_function functions[<int>GC_KERNEL_COUNT]
    char reason[<int>REASON_SIZE]  # empty after success
    bint may_retry
    int multiprocessors

# Mutable, so that tests can spoil it in place.
cdef bytearray ptx_owner = bytearray(Path(__file__).with_name("kernels.ptx").read_bytes())
cdef char *ptx = ptx_owner
PTX = memoryview(ptx_owner)

# Held while loading, so that each context loads once. Readers of the slot do not take it.
cdef pthread_mutex_t load_lock
cdef double next_retry = 0


cdef Attempt *find(Context *context) noexcept nogil:
    return <Attempt *>atomic_load(<int64_t *>&context.slots[<int>KERNELS])


cdef int link_and_load(gc_module *module, char *link_log, Fault *fault) noexcept nogil:
    cdef gc_link link = NULL
    cdef void *image = NULL
    cdef size_t image_size = 0
    # The driver keeps using both arrays until the link is destroyed.
    cdef int options[2]
    cdef void *values[2]
    options[0], values[0] = GC_JIT_ERROR_LOG, <void *>link_log
    options[1], values[1] = GC_JIT_ERROR_LOG_SIZE, <void *><size_t>(LOG_SIZE - 1)
    if failed(cu.link_create(2, options, values, &link), "cuLinkCreate", fault):
        return -1
    cdef bint broken = (
        failed(
            cu.link_add(link, GC_JIT_INPUT_PTX, ptx, strlen(ptx) + 1, "kernels.ptx", 0, NULL, NULL),
            "cuLinkAddData", fault,
        )
        or failed(cu.link_complete(link, &image, &image_size), "cuLinkComplete", fault)
        or failed(cu.module_load(module, image), "cuModuleLoadData", fault)
    )
    cu.link_destroy(link)
    return -1 if broken else 0


cdef int load_functions(Attempt *attempt, char *link_log, Fault *fault) noexcept nogil:
    cdef gc_module module = NULL
    cdef const char *name
    cdef int kernel
    if failed(
        cu.device_attribute(
            &attempt.multiprocessors, GC_DEVICE_MULTIPROCESSORS, attempt.context.device
        ), "cuDeviceGetAttribute", fault,
    ) or link_and_load(&module, link_log, fault) < 0:
        return -1
    # All now: under lazy loading, a kernel left for later would wait for the device then.
    for kernel in range(<int>GC_KERNEL_COUNT):
        name = gc_kernel_name(<gc_kernel>kernel)
        if failed(
            cu.module_function(&attempt.functions[kernel], module, name), "cuModuleGetFunction",
            fault,
        ):
            cu.module_unload(module)
            return -1
    return 0


cdef void load(Attempt *attempt) noexcept nogil:
    cdef Fault fault
    cdef char link_log[<int>LOG_SIZE]
    cdef const char *jit_disabled = getenv("CUDA_DISABLE_PTX_JIT")
    if cu.launch == NULL:
        snprintf(attempt.reason, REASON_SIZE, "no kernels: the driver cannot link or launch them")
        return
    # CUDA does not say whether this setting reaches an explicit link, so it is obeyed here.
    if jit_disabled != NULL and strcmp(jit_disabled, "1") == 0:
        snprintf(attempt.reason, REASON_SIZE, "no kernels: CUDA_DISABLE_PTX_JIT is 1")
        return
    link_log[0] = link_log[<int>LOG_SIZE - 1] = 0
    cdef int mode = relax_capture()
    cdef int entered = enter(attempt.context, &fault)
    if entered >= 0 and load_functions(attempt, link_log, &fault) == 0:
        log(LOG_DEBUG, "kernels: loaded on device %d", attempt.context.device)
    else:
        attempt.may_retry = fault.code == GC_OUT_OF_MEMORY
        snprintf(
            attempt.reason, REASON_SIZE, "no kernels: %s failed with %s (%d)%s%s", fault.call,
            result_name(fault.code), fault.code, <char *>": " if link_log[0] else <char *>"",
            link_log,
        )
    leave(entered)
    restore_capture(mode)


cdef Attempt *attempt_if_due(Context *context) noexcept nogil:
    global next_retry
    cdef Attempt *earlier = find(context)
    if earlier != NULL and not (earlier.may_retry and monotonic_seconds() >= next_retry):
        return earlier
    cdef Attempt *attempt = <Attempt *>calloc(1, sizeof(Attempt))
    if attempt == NULL:
        return earlier
    attempt.context = context
    load(attempt)
    if attempt.may_retry:
        next_retry = monotonic_seconds() + <int>RETRY_SECONDS
        if earlier != NULL:
            free(attempt)
            return earlier
    atomic_store(<int64_t *>&context.slots[<int>KERNELS], <int64_t>attempt)
    return attempt


cdef const char *why_no_kernels(Context *context) noexcept nogil:
    cdef Attempt *attempt = find(context)
    if attempt == NULL or attempt.may_retry and not is_inside_pass():
        assert_may_block("cuModuleLoadData")
        pthread_mutex_lock(&load_lock)
        attempt = attempt_if_due(context)
        pthread_mutex_unlock(&load_lock)
    if attempt == NULL:
        return "no kernels: out of host memory"
    return &attempt.reason[0] if attempt.reason[0] else NULL


cdef int64_t most_threads(Context *context) noexcept nogil:
    return find(context).multiprocessors * <int>BLOCKS_PER_MULTIPROCESSOR * <int>BLOCK_THREADS


cdef int launch(
    Context *context, gc_stream stream, gc_kernel kernel, void *parameters, int64_t items,
    Fault *fault,
) noexcept nogil:
    cdef gc_function function = find(context).functions[<int>kernel]
    cdef unsigned blocks = (min(items, most_threads(context)) - 1) // <int>BLOCK_THREADS + 1
    return -1 if failed(
        cu.launch(function, blocks, 1, 1, BLOCK_THREADS, 1, 1, 0, stream, &parameters, NULL),
        "cuLaunchKernel", fault,
    ) else 0


cdef void after_fork_in_child() noexcept nogil:
    memset(&load_lock, 0, sizeof(load_lock))


pthread_atfork(NULL, NULL, after_fork_in_child)
