/* A profiler as NVTX 3 sees one. It writes each call as a line of $RECORD_TO.PID. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

struct attributes {
    uint16_t version, size;
    uint32_t category, color_type, color, payload_type, reserved;
    uint64_t payload;
    int32_t message_type;
    const char *message;
};

struct callbacks {
    size_t size;
    int (*get_table)(int module, void ****table, unsigned *length);
};

static FILE *record;
static uint64_t last_id;

static void *create_domain(const char *name)
{
    return strdup(name);
}

static uint64_t start_range(const char *domain, const struct attributes *attributes)
{
    uint64_t id = __atomic_add_fetch(&last_id, 1, __ATOMIC_SEQ_CST);
    if (attributes->size != sizeof(*attributes) || attributes->message_type != 1) abort();
    fprintf(record, "start|%s|%lu|%s\n", domain, (unsigned long)id, attributes->message);
    return id;
}

static void end_range(const char *domain, uint64_t id)
{
    fprintf(record, "end|%s|%lu|\n", domain, (unsigned long)id);
}

int InitializeInjectionNvtx2(const void *(*get_export)(uint32_t))
{
    enum { CALLBACKS = 1, DOMAINS = 5, RANGE_START = 2, RANGE_END = 3, CREATE = 12 };
    const struct callbacks *callbacks = get_export(CALLBACKS);
    void ***table;
    unsigned length;
    char path[4096];
    if (callbacks->size < sizeof(*callbacks) || getenv("RECORD_TO") == NULL) return 0;
    if (!callbacks->get_table(DOMAINS, &table, &length) || length <= CREATE) return 0;
    snprintf(path, sizeof(path), "%s.%d", getenv("RECORD_TO"), (int)getpid());
    if ((record = fopen(path, "w")) == NULL) return 0;
    setlinebuf(record);
    *table[CREATE] = (void *)create_domain;
    *table[RANGE_START] = (void *)start_range;
    *table[RANGE_END] = (void *)end_range;
    return 1;
}
