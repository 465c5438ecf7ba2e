/* Kernels: gpucomm's CUDA source compiled as host code, with every access checked. */
#include "emulator.h"

enum { MAX_BLOCK_THREADS = 1024, MAX_WINDOWS = 80, WIDEST_ACCESS = 16 };

/* A region that the running kernel has been allowed into. */
struct window {
    gc_address start;
    size_t size;
    uint64_t region_id;
    char *bytes;
    struct peer *peer;
    bool is_imported, is_writable;
    int physical_device; /* that has the memory; -1 for the host's */
    long long loaded, stored; /* bytes */
};

struct launch {
    struct operation operation;
    const struct kernel *kernel;
    gc_context context;
    uint64_t thread, thread_count;
    bool faulted;
    bool corrupts_loads, corrupts_stores; /* of a peer's memory */
    int window_count, latest;
    struct window windows[MAX_WINDOWS];
    _Alignas(WIDEST_ACCESS) char parameters[];
};

static void fail_launch(struct launch *launch, gc_result code, gc_address address, const char *why)
{
    if (!launch->faulted) sticky_error = refuse(code, "a kernel touches %#llx, %s", address, why);
    launch->faulted = true;
}

static void close_windows(struct launch *launch)
{
    while (launch->window_count > 0) {
        const struct window *window = &launch->windows[--launch->window_count];
        const struct region *region = find_region(window->start);
        if (region == NULL || region->id != window->region_id || is_stale(region))
            fail_launch(launch, ILLEGAL_ADDRESS, window->start, "which was freed under it");
        if (window->stored && !window->is_writable)
            fail_launch(launch, ILLEGAL_ADDRESS, window->start, "which its device may only read");
        int here = physical_device[launch->context->device];
        count_traffic(window->physical_device, here, window->loaded);
        count_traffic(here, window->physical_device, window->stored);
        if (window->peer != NULL) detach_peer(window->peer);
    }
}

static const char *why_forbidden(const struct launch *launch, const struct region *region,
                                 gc_address address, size_t size)
{
    if (region == NULL || size > region->start + region->size - address)
        return "which is outside every allocation";
    if (region->id > launch->operation.id) return "which was allocated after the launch";
    if (is_stale(region)) return "which its exporter has freed";
    switch (region->kind) {
    case PINNED:
    case MANAGED:
        return NULL;
    case REGISTERED:
        return "which is registered memory, whose address on the device may differ";
    case VMM:
    case POOL:
        if (may_access(region, launch->context->device, false)) return NULL;
        return "to which its device has no access";
    default:
        return region->context == launch->context ? NULL : "which is another context's";
    }
}

/* NULL if the access faults. */
static struct window *open_window(struct launch *launch, gc_address address, size_t size)
{
    struct window *window = NULL;
    pthread_mutex_lock(&lock);
    if (launch->window_count == MAX_WINDOWS) close_windows(launch);
    const struct region *region = find_region(address);
    const char *why = why_forbidden(launch, region, address, size);
    if (address % size != 0) {
        fail_launch(launch, MISALIGNED_ADDRESS, address, "which is not aligned to the access");
    } else if (why != NULL) {
        fail_launch(launch, ILLEGAL_ADDRESS, address, why);
    } else {
        window = &launch->windows[launch->window_count++];
        *window = (struct window){
            region->start, region->size, region->id, region->bytes, region->import.peer,
            is_imported(region), may_access(region, launch->context->device, true),
            physical_device_of(region), 0, 0};
        if (region->import.peer != NULL) retain_peer(region->import.peer);
    }
    pthread_mutex_unlock(&lock);
    return window;
}

/* Called without the lock, as all kernel code is. Kernels go round their operands, so the search
 * starts where the last one ended. */
static inline struct window *reach(struct launch *launch, gc_address address, size_t size)
{
    int index = launch->latest;
    for (int left = (address & (size - 1)) ? 0 : launch->window_count; left > 0; left--, index++) {
        if (index >= launch->window_count) index = 0;
        struct window *window = &launch->windows[index];
        gc_address offset = address - window->start;
        if (offset < window->size && size <= window->size - offset) {
            launch->latest = index;
            return window;
        }
    }
    return open_window(launch, address, size);
}

static __thread struct launch *running;

static void invert(char *bytes, size_t size)
{
    while (size-- > 0) bytes[size] = ~bytes[size];
}

static inline void *load(void *value, gc_address address, size_t size)
{
    struct launch *launch = running;
    struct window *window = reach(launch, address, size);
    if (window == NULL) return value;
    memcpy(value, window->bytes + (address - window->start), size);
    window->loaded += size;
    if (launch->corrupts_loads && window->is_imported) invert(value, size);
    return value;
}

static inline void store(gc_address address, void *value, size_t size)
{
    struct launch *launch = running;
    struct window *window = reach(launch, address, size);
    if (window == NULL) return;
    if (launch->corrupts_stores && window->is_imported) invert(value, size);
    memcpy(window->bytes + (address - window->start), value, size);
    window->stored += size;
}

#define KERNEL(name, type) static inline void name(const type *parameters)
#define PARAMETERS parameters
#define HELPER static inline
#define THREAD_INDEX running->thread
#define THREAD_COUNT running->thread_count
#define LOAD(type, address) \
    (*(type *)load(&(union { char zero; type typed; }){0}, address, sizeof(type)))
#define STORE(type, address, value) \
    do { \
        type to_store = value; \
        store(address, &to_store, sizeof(type)); \
    } while (0)
#define HIGH_PRODUCT(a, b) ((gc_u64)((unsigned __int128)(a) * (b) >> 64))
#define UNROLLED
#define ROLLED
typedef struct { unsigned long long halves[2]; } sixteen_bytes;

#include "../_kernels/kernels.cu"

#define DEFINE_THREAD(number, name, type) \
    static void thread_of_##name(const void *parameters) { name(parameters); }
GC_KERNELS(DEFINE_THREAD)

#define DESCRIBE_KERNEL(number, name, type) {#name, sizeof(type), thread_of_##name},
static const struct kernel {
    const char *name;
    size_t parameter_size;
    void (*run_thread)(const void *parameters);
} kernels[] = {GC_KERNELS(DESCRIBE_KERNEL)};

static void run_launch(struct operation *operation)
{
    struct launch *launch = running = (struct launch *)operation;
    if (is_dropped(operation->id)) return;
    launch->corrupts_loads = corrupt_peer_copies || corrupt_peer_loads;
    launch->corrupts_stores = corrupt_peer_copies || corrupt_peer_stores;
    pthread_mutex_unlock(&lock);
    /* Backwards, so that nothing comes to rely on their order. */
    for (launch->thread = launch->thread_count; launch->thread-- > 0 && !launch->faulted;)
        launch->kernel->run_thread(launch->parameters);
    pthread_mutex_lock(&lock);
    close_windows(launch);
}

static gc_result find_kernel(const struct function *function, const struct kernel **kernel)
{
    for (*kernel = kernels; *kernel < kernels + COUNT_OF(kernels); ++*kernel) {
        if (strcmp((*kernel)->name, function->name) != 0) continue;
        if ((*kernel)->parameter_size == function->parameter_size) return GC_SUCCESS;
        return refuse(GC_INVALID_VALUE, "%s takes %zu bytes in the source, and %zu in the PTX",
                      function->name, (*kernel)->parameter_size, function->parameter_size);
    }
    return refuse(GC_NOT_SUPPORTED, "%s is not one of gpucomm's kernels", function->name);
}

gc_result cuLaunchKernel(gc_function handle, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                         unsigned block_x, unsigned block_y, unsigned block_z,
                         unsigned shared_bytes, gc_stream stream_handle, void **parameters,
                         void **extra)
{
    ENTER(cuLaunchKernel, CONTEXT);
    struct stream *stream;
    const struct kernel *kernel;
    const struct function *function = find_handle(FUNCTION_HANDLE, handle);
    if (function == NULL) return GC_INVALID_HANDLE;
    TRY(find_kernel(function, &kernel));
    if (grid_x == 0 || grid_x > INT32_MAX || block_x == 0 || block_x > MAX_BLOCK_THREADS ||
        parameters == NULL)
        return GC_INVALID_VALUE;
    if (grid_y != 1 || grid_z != 1 || block_y != 1 || block_z != 1 || shared_bytes || extra)
        return refuse(GC_NOT_SUPPORTED, "only plain one-dimensional launches are emulated");
    gc_context context = function->context;
    TRY(find_stream_for_work(stream_handle, &stream));
    if (context != current_context() || context != stream->context)
        return refuse(GC_INVALID_HANDLE, "the kernel, stream and thread must share a context");
    if (stream->capture.status) return GC_SUCCESS;

    struct launch *launch = allocate(sizeof(*launch) + kernel->parameter_size);
    launch->operation.run = run_launch;
    launch->kernel = kernel;
    launch->context = context;
    launch->thread_count = (uint64_t)grid_x * block_x;
    memcpy(launch->parameters, parameters[0], kernel->parameter_size);
    enqueue(stream, &launch->operation);
    return GC_SUCCESS;
}
