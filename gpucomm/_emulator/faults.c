/* Fault injection. A fault is SYMBOL=CODE, SYMBOL=CODE@NTH or a name. */
#include "emulator.h"

#include <stdio.h>

gc_result sticky_error;
static uint64_t last_revival;
bool corrupt_peer_copies, corrupt_peer_loads, corrupt_peer_stores;
bool deny_hidden_devices, opens_wait, reused_vmm_ids;

static const struct { const char *name; bool *is_on; } named[] = {
    {"corrupt-peer-copies", &corrupt_peer_copies},
    {"corrupt-peer-loads", &corrupt_peer_loads},
    {"corrupt-peer-stores", &corrupt_peer_stores},
    {"deny-hidden-devices", &deny_hidden_devices},
    {"opens-wait", &opens_wait},
    {"reused-vmm-ids", &reused_vmm_ids},
};

static struct fault {
    enum call call;
    gc_result code;
    unsigned nth; /* zero: every call */
    uint64_t seen;
} *faults;
static size_t fault_count, fault_capacity;

/* A symbol may be named without its _v2. Returns CALL_COUNT for an unknown one. */
static enum call find_call(const char *name)
{
    size_t length = strlen(name);
    enum call call = 0;
    for (; call < CALL_COUNT; call++) {
        if (strncmp(call_names[call], name, length) != 0) continue;
        const char *suffix = call_names[call] + length;
        if (*suffix == '\0' || strcmp(suffix, "_v2") == 0) break;
    }
    return call;
}

static gc_result add_fault(const char *text)
{
    char name[64], code[8], nth[12] = "";
    int end = 0;
    for (size_t i = 0; i < COUNT_OF(named); i++) {
        if (strcmp(text, named[i].name) != 0) continue;
        *named[i].is_on = true;
        return GC_SUCCESS;
    }
    sscanf(text, "%63[^=]=%7[0-9]%n@%9[0-9]%n", name, code, &end, nth, &end);
    if (end == 0 || text[end] != '\0' || atoi(code) == 0 || (nth[0] && atoi(nth) == 0))
        return refuse(GC_INVALID_VALUE,
                      "the fault '%s' is not SYMBOL=CODE, SYMBOL=CODE@NTH, corrupt-peer-copies, "
                      "corrupt-peer-loads, corrupt-peer-stores, deny-hidden-devices, opens-wait or "
                      "reused-vmm-ids",
                      text);
    enum call call = find_call(name);
    if (call == CALL_COUNT) return refuse(GC_INVALID_VALUE, "no entry is named %s", name);
    faults = make_room(faults, &fault_capacity, fault_count, sizeof(*faults));
    faults[fault_count++] = (struct fault){call, atoi(code), (unsigned)atoi(nth), 0};
    return GC_SUCCESS;
}

gc_result add_faults(const char *text)
{
    char *copy = strcpy(allocate(strlen(text) + 1), text), *rest;
    gc_result result = GC_SUCCESS;
    for (char *item = strtok_r(copy, ", ", &rest); item && result == GC_SUCCESS;
         item = strtok_r(NULL, ", ", &rest))
        result = add_fault(item);
    free(copy);
    return result;
}

gc_result injected_fault(enum call call)
{
    gc_result code = GC_SUCCESS;
    for (size_t i = 0; i < fault_count; i++) {
        struct fault *fault = &faults[i];
        if (fault->call == call && (++fault->seen == fault->nth || fault->nth == 0))
            code = fault->code;
    }
    if (code == ILLEGAL_ADDRESS || code == LAUNCH_TIMEOUT ||
        (code >= HARDWARE_STACK_ERROR && code <= LAUNCH_FAILED))
        sticky_error = code;
    return code;
}

gc_result gpucomm_emulator_inject(const char *text)
{
    pthread_mutex_lock(&lock);
    gc_result result = add_faults(text);
    pthread_mutex_unlock(&lock);
    return result;
}

bool is_dropped(uint64_t operation_id)
{
    return sticky_error || operation_id < last_revival;
}

void gpucomm_emulator_clear_faults(void)
{
    pthread_mutex_lock(&lock);
    fault_count = 0;
    if (sticky_error) last_revival = new_id();
    sticky_error = GC_SUCCESS;
    for (size_t i = 0; i < COUNT_OF(named); i++) *named[i].is_on = false;
    pthread_mutex_unlock(&lock);
}
