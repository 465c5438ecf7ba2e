/* The lock, the life of the process, and the checks that every call starts with. */
#include "emulator.h"

#include <stdarg.h>
#include <stdio.h>
#include <unistd.h>

enum { EMULATED_VERSION = 12000 };

#define NAME_ENTRY(field, symbol, capability, parameters) #symbol,
const char *const call_names[CALL_COUNT] = {ALL_ENTRIES(NAME_ENTRY)};

pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
__thread bool in_host_function;

static enum { FRESH, RUNNING, FORKED, EXITING } phase;
static gc_result bad_fault_setting;
static __thread const char *current_call;

gc_result enter(enum call call, unsigned needs)
{
    pthread_mutex_lock(&lock);
    current_call = call_names[call];
    totals.calls++;
    totals.calls_of[call]++;
    TRY(injected_fault(call));
    if (needs == NOTHING) return GC_SUCCESS;
    if (phase != RUNNING) return phase == EXITING ? GC_DEINITIALIZED : GC_NOT_INITIALIZED;
    if (in_host_function) return refuse(NOT_PERMITTED, "a host function may not call CUDA");
    if ((needs & CONTEXT) == CONTEXT) {
        if (current_context() == NULL) return GC_INVALID_CONTEXT;
        if (current_context()->id == 0) return GC_CONTEXT_IS_DESTROYED;
    }
    if ((needs & HEALTHY) == HEALTHY) TRY(sticky_error);
    return needs & NO_CAPTURE ? check_unsafe_call() : GC_SUCCESS;
}

void leave_entry(gc_result *entered)
{
    (void)entered;
    current_call = NULL;
    pthread_mutex_unlock(&lock);
}

gc_result refuse(gc_result code, const char *format, ...)
{
    char text[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof(text), format, arguments);
    va_end(arguments);
    fprintf(stderr, "gpucomm emulator[%d]: %s%s%s\n", (int)getpid(),
            current_call ? current_call : "", current_call ? ": " : "", text);
    return code;
}

static void *or_abort(void *memory)
{
    if (memory == NULL) {
        refuse(GC_OUT_OF_MEMORY, "out of host memory");
        abort();
    }
    return memory;
}

void *allocate(size_t size)
{
    return or_abort(calloc(1, size));
}

void *make_room(void *array, size_t *capacity, size_t count, size_t item_size)
{
    if (count < *capacity) return array;
    *capacity = 2 * count + 16;
    return or_abort(realloc(array, *capacity * item_size));
}

uint64_t new_id(void)
{
    static uint64_t last;
    return ++last;
}

static void before_fork(void)
{
    pthread_mutex_lock(&lock);
}

static void after_fork_in_parent(void)
{
    pthread_mutex_unlock(&lock);
}

static void after_fork_in_child(void)
{
    if (phase == RUNNING) {
        phase = FORKED;
        forget_arena();
        forget_physicals();
    }
    pthread_mutex_unlock(&lock);
}

static void at_exit(void)
{
    pthread_mutex_lock(&lock);
    if (phase == RUNNING) phase = EXITING;
    pthread_mutex_unlock(&lock);
}

__attribute__((constructor)) static void on_load(void)
{
    const char *faults = getenv("GPUCOMM_EMULATOR_FAULTS");
    if (faults != NULL) bad_fault_setting = add_faults(faults);
    pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);
}

gc_result cuInit(unsigned flags)
{
    ENTER(cuInit, NOTHING);
    if (flags != 0) return GC_INVALID_VALUE;
    if (phase == FORKED) return GC_NOT_INITIALIZED;
    if (phase == EXITING) return GC_DEINITIALIZED;
    if (phase == RUNNING) return GC_SUCCESS;
    if (bad_fault_setting) return refuse(bad_fault_setting, "GPUCOMM_EMULATOR_FAULTS is wrong");
    TRY(find_devices());
    TRY(open_arena());
    atexit(at_exit);
    phase = RUNNING;
    return GC_SUCCESS;
}

gc_result cuDriverGetVersion(int *version)
{
    ENTER(cuDriverGetVersion, NOTHING);
    if (version == NULL) return GC_INVALID_VALUE;
    *version = EMULATED_VERSION;
    return GC_SUCCESS;
}
