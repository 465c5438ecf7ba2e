/* What the emulator's files share.
 *
 * One mutex guards all state. Every function declared here is called with it held; those that
 * "wait" release it meanwhile, so whatever the caller looked up before may be gone after. */
#ifndef GPUCOMM_EMULATOR_H
#define GPUCOMM_EMULATOR_H

#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "api.h"

#pragma GCC visibility push(hidden)

enum { MAX_DEVICES = 16, MAX_CONTEXTS = 128, SMALL_ALIGNMENT = 512, LARGE_PAGE = 2 << 20 };

#define COUNT_OF(array) (sizeof(array) / sizeof(*(array)))

#define TRY(call) \
    do { \
        gc_result tried = (call); \
        if (tried != GC_SUCCESS) return tried; \
    } while (0)

/* entry.c: the lock, and the checks that every call starts with */

#define NUMBER_ENTRY(field, symbol, capability, parameters) CALL_##symbol,
enum call { ALL_ENTRIES(NUMBER_ENTRY) CALL_COUNT };

enum needs {
    NOTHING = 0,
    STARTED = 1,           /* cuInit has run in this process */
    HEALTHY = STARTED | 2, /* and no sticky error has struck */
    CONTEXT = HEALTHY | 4, /* and the thread has a live context */
    NO_CAPTURE = 8,        /* the call is unsafe while a stream is being captured */
};

/* The first statement of an entry. Holds the lock until the entry returns. */
#define ENTER(symbol, needs) \
    gc_result entered __attribute__((cleanup(leave_entry))) = enter(CALL_##symbol, needs); \
    if (entered != GC_SUCCESS) return entered

extern pthread_mutex_t lock;
extern const char *const call_names[CALL_COUNT];
extern __thread bool in_host_function;

gc_result enter(enum call call, unsigned needs);
void leave_entry(gc_result *entered);
/* Says on standard error why a call or an operation fails, and returns `code`. */
gc_result refuse(gc_result code, const char *format, ...) __attribute__((format(printf, 2, 3)));
/* Zeroed memory, and growth of an array to hold `count` + 1 items. Both abort if there is none. */
void *allocate(size_t size);
void *make_room(void *array, size_t *capacity, size_t count, size_t item_size);
/* Never the same twice, and never zero. */
uint64_t new_id(void);

/* counters.c */

#define TOTALS(X) \
    X(calls) X(copies_h2d) X(copies_d2h) X(copies_d2d) X(copies_h2h) \
    X(bytes_h2d) X(bytes_d2h) X(bytes_d2d) X(bytes_h2h) X(pageable_copies) \
    X(allocations) X(frees) X(registrations) X(ipc_opens) X(ipc_closes) X(device_syncs)
#define GAUGES(X) \
    X(device_bytes) X(held_bytes) X(pinned_bytes) X(open_mappings) X(mapped_bytes) \
    X(events) X(streams) X(contexts) X(modules)
#define DECLARE_COUNTER(name) long long name;

extern struct totals {
    TOTALS(DECLARE_COUNTER)
    long long calls_of[CALL_COUNT], bytes_leaving[MAX_DEVICES];
} totals;
extern struct gauges { GAUGES(DECLARE_COUNTER) long long contexts_on[MAX_DEVICES]; } gauges;

/* Between two physical devices. Nothing is counted within one, or if either is -1. */
void count_traffic(int from, int to, long long bytes);

/* faults.c */

extern gc_result sticky_error;
/* Whether a sticky error has struck since the work was queued, even one that has been cleared. */
bool is_dropped(uint64_t operation_id);
extern bool corrupt_peer_copies, corrupt_peer_loads, corrupt_peer_stores;
extern bool deny_hidden_devices, opens_wait, reused_vmm_ids;

gc_result add_faults(const char *text);
gc_result injected_fault(enum call call);

/* device.c: settings and devices */

extern struct settings { uint64_t devices, memory_mib, delay_us, seed; } settings;
extern int device_count;
/* Each ordinal's place in the machine, which is the same in every process. */
extern int physical_device[MAX_DEVICES];

gc_result find_devices(void);
gc_result check_device(gc_device device);

/* handles.c: opaque handles that are never valid again once dropped */

enum handle_type {
    STREAM_HANDLE = 1, EVENT_HANDLE, PHYSICAL_HANDLE, LINK_HANDLE, MODULE_HANDLE, FUNCTION_HANDLE
};

void *new_handle(enum handle_type type, void *object, gc_context owner);
void *find_handle(enum handle_type type, const void *handle);
void drop_handle(const void *handle);
void for_each_handle(enum handle_type type, gc_context owner, void (*visit)(void *object));

/* context.c */

struct gc_context_st {
    uint64_t id; /* zero while inactive or destroyed */
    int index, device, retains;
    gc_stream legacy;
};

gc_context current_context(void);

/* queue.c: deferred work */

struct stream {
    gc_stream handle;
    gc_context context;
    enum { NON_BLOCKING_STREAM, BLOCKING_STREAM, LEGACY_STREAM } kind;
    bool created; /* by cuStreamCreate */
    int references;
    struct operation *first, *last; /* `first` stays queued while it runs */
    uint64_t random;
    bool has_worker;
    pthread_cond_t has_work;
    struct stream *next_with_worker;
    struct { int status, mode; pthread_t thread; struct stream *next; } capture;
};

/* The head of a block from allocate(), which the queue frees. `run` is called on the stream's
 * worker and may wait. It is called after a sticky error too, to release what it holds. */
struct operation {
    void (*run)(struct operation *self);
    struct operation *next;
    uint64_t id;
    bool immediate; /* takes no random delay */
};

/* The work that a stream had been given at some moment. Holds a reference to the stream. */
struct mark { struct stream *stream; uint64_t id; };

struct stream *new_stream(gc_context context, int kind);
void release_stream(struct stream *stream);
/* Makes the stream's later work follow what the legacy stream's rules put before it. */
void order_implicitly(struct stream *stream);
void enqueue(struct stream *stream, struct operation *operation);
void enqueue_wait(struct stream *stream, struct mark mark);
struct mark mark_stream(struct stream *stream);
struct mark copy_mark(struct mark mark);
bool is_reached(struct mark mark);
void release_mark(struct mark mark);
/* Waits for the mark and releases it. Returns the sticky error. */
gc_result await_mark(struct mark mark);
bool is_idle(const struct stream *stream);
/* Waits for the work queued so far in one context, or in all for NULL. */
gc_result drain(gc_context context);
/* A free or an IPC close drains every context, and holds up other threads' copies meanwhile. */
gc_result drain_for_release(void);
void await_releases(void);

/* stream.c */

gc_result find_stream(gc_stream handle, struct stream **stream);
/* The same, for a caller that is about to queue work. Work for a capturing stream is dropped. */
gc_result find_stream_for_work(gc_stream handle, struct stream **stream);
void destroy_streams(gc_context context);
/* NOT_READY, after giving the workers a turn on the CPU. */
gc_result not_ready(void);

/* capture.c */

gc_result check_unsafe_call(void);
/* Fails, and invalidates the capture, if work on this legacy stream would depend on one. */
gc_result check_implicit_capture(const struct stream *stream);
/* Fails, and invalidates them, if the context has captures. */
gc_result check_context_capture(gc_context context);
gc_result break_capture(struct stream *stream);
void end_capture(struct stream *stream);

/* event.c */

void destroy_events(gc_context context);

/* module.c */

/* An entry, as the loaded PTX declares it. */
struct function {
    gc_function handle;
    gc_context context;
    char name[128];
    size_t parameter_size;
    struct function *next;
};

void destroy_modules(gc_context context);

/* ranges.c: disjoint address ranges, in order */

struct range { gc_address start; size_t size; void *object; };
struct ranges { struct range *items; size_t count, capacity; };

/* The lowest range that overlaps; valid until the next change. */
struct range *find_range(const struct ranges *ranges, gc_address start, size_t size);
void insert_range(struct ranges *ranges, struct range range);
void remove_range(struct ranges *ranges, gc_address start);

/* arena.c: device addresses, and the file that holds their bytes */

#define ARENA_SIZE ((size_t)256 << 30)

/* An exported allocation or event, in the part of the file that peers read. */
struct slot {
    _Atomic uint64_t id; /* zero once the owner has freed it */
    _Atomic uint32_t recorded, completed;
};

/* What another process needs to reach a slot. */
struct export { uint64_t nonce, id; int32_t pid, fd; uint32_t slot, type; };
enum { EXPORTED_MEMORY = 0x4d454d47, EXPORTED_EVENT = 0x54564547 };

struct peer {
    uint64_t nonce;
    int pid, fd, references;
    char *file;
    struct ranges mappings[MAX_DEVICES]; /* regions, by importing device and exporter's offset */
    struct peer *next;
};

gc_result open_arena(void);
void forget_arena(void);
bool in_arena(gc_address address);
/* The lowest free addresses that fit, or zero. */
gc_address reserve_addresses(size_t size, size_t alignment);
void release_addresses(gc_address start);
uint64_t arena_offset(gc_address address);
/* For these two, a NULL peer is this process. */
char *storage_at(const struct peer *peer, uint64_t offset);
struct slot *slot_at(const struct peer *peer, uint32_t slot);
void discard_storage(gc_address start, size_t size);
/* Makes a shared mapping's pages those addresses' storage, or with NULL the file's again. */
void replace_storage(gc_address start, size_t size, char *pages);
/* NULL if the system refuses. A file's mapping is not inherited by a forked child. */
void *map_sparse(size_t size, int protection, int flags, int fd);

gc_result new_export(struct export *export, uint32_t type);
void recycle_slot(uint32_t slot);
gc_result attach_peer(const struct export *export, uint32_t type, struct peer **peer);
void retain_peer(struct peer *peer);
void detach_peer(struct peer *peer);
bool is_peer_alive(const struct peer *peer);
/* An importer's claim on a slot, which ends with its process at the latest. */
void claim_slot(const struct peer *peer, uint32_t slot, bool claimed);
bool is_slot_claimed(uint32_t slot);

/* memory.c */

enum kind { DEVICE, POOL, VMM, IMPORTED, MANAGED, PINNED, REGISTERED };

struct region {
    enum kind kind;
    gc_address start;
    size_t size;
    uint64_t id;
    int device;
    gc_context context;   /* NULL for POOL and VMM */
    char *bytes;          /* where the emulator itself reads and writes it */
    struct export export; /* DEVICE once exported, and IMPORTED */
    bool freeing;         /* POOL: cuMemFreeAsync has been called */
    struct { struct range reservation; struct physical *physical; char access[MAX_DEVICES]; } vmm;
    struct { struct peer *peer; uint64_t offset; int opens, physical_device; } import;
};

extern struct ranges regions;

struct region *find_region(gc_address address);
/* Where its bytes are; -1 for the host. */
int physical_device_of(const struct region *region);
/* Whether a device has the right to read it, or to write it too. Only pool and VMM memory have
 * rights by device. */
bool may_access(const struct region *region, int device, bool writes);
/* Whether it is another process's memory. */
bool is_imported(const struct region *region);
struct region *add_region(enum kind kind, gc_address start, size_t size, gc_context context);
gc_result charge_device(int device, size_t size);
void refund_device(int device, size_t size);
/* Waits. */
void fill_with_garbage(char *bytes, size_t size);
void destroy_regions(gc_context context);

/* ipc.c */

extern size_t held_on[MAX_DEVICES];

/* Ends an allocation's export. Its size stays charged to the device while a peer maps it. */
void withdraw_export(const struct region *region);
void release_unclaimed(void);
bool is_stale(const struct region *region);
/* Undoes a mapping that is no longer in `regions`, and frees it. */
void destroy_mapping(struct region *region);

/* physical.c: the memory behind VMM handles */

struct physical {
    uint64_t id;
    size_t size;
    int device, physical_device; /* an import's device may have no ordinal, and is then -1 */
    int handle_types, references;
    bool is_import;
    int fd;      /* -1 unless it can be exported */
    char *pages; /* NULL once it is only held for its importers */
    struct physical *next; /* among those with a descriptor */
};

void release_physical(struct physical *physical);
/* Frees what its last importer has let go of. */
void release_unimported(void);
void forget_physicals(void);

#pragma GCC visibility pop

#endif
