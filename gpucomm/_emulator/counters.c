/* Counters, as tests read them. */
#include "emulator.h"

#include <stdio.h>

struct totals totals;
struct gauges gauges;

#define DESCRIBE_TOTAL(name) {#name, &totals.name},
#define DESCRIBE_GAUGE(name) {#name, &gauges.name},

static const struct { const char *name; const long long *value; } named[] = {
    TOTALS(DESCRIBE_TOTAL) GAUGES(DESCRIBE_GAUGE)};

void count_traffic(int from, int to, long long bytes)
{
    if (from != to && from >= 0 && to >= 0) totals.bytes_leaving[from] += bytes;
}

static const char *read_counter(size_t index, long long *value)
{
    static char names[2 * MAX_DEVICES][24];
    if (index < COUNT_OF(named)) {
        if (named[index].value == &gauges.held_bytes) release_unclaimed();
        *value = *named[index].value;
        return named[index].name;
    }
    index -= COUNT_OF(named);
    if (index < CALL_COUNT) {
        *value = totals.calls_of[index];
        return call_names[index];
    }
    index -= CALL_COUNT;
    if (index >= 2 * MAX_DEVICES) return NULL;
    size_t device = index % MAX_DEVICES;
    bool is_gauge = index < MAX_DEVICES;
    if (names[index][0] == '\0')
        sprintf(names[index], "%s_%zu", is_gauge ? "contexts_on" : "bytes_leaving", device);
    *value = is_gauge ? gauges.contexts_on[device] : totals.bytes_leaving[device];
    return names[index];
}

const char *gpucomm_emulator_counter(int index, long long *value)
{
    pthread_mutex_lock(&lock);
    const char *name = read_counter((size_t)index, value);
    pthread_mutex_unlock(&lock);
    return name;
}

void gpucomm_emulator_reset_counters(void)
{
    pthread_mutex_lock(&lock);
    memset(&totals, 0, sizeof(totals));
    pthread_mutex_unlock(&lock);
}
