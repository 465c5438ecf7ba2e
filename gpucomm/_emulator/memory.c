/* Device, pool, managed and pinned memory. */
#include "emulator.h"

#include <sys/mman.h>
#include <unistd.h>

enum { GARBAGE = 0xcd, GARBAGE_SPAN = 32 << 20 };
enum { HOST_ALLOC_FLAGS = 7, HOST_REGISTER_FLAGS = 15 };

struct ranges regions;
static size_t used_on[MAX_DEVICES];

struct region *find_region(gc_address address)
{
    struct range *range = find_range(&regions, address, 1);
    return range ? range->object : NULL;
}

struct region *add_region(enum kind kind, gc_address start, size_t size, gc_context context)
{
    struct region *region = allocate(sizeof(*region));
    region->kind = kind;
    region->start = start;
    region->size = size;
    region->id = new_id();
    region->context = context;
    if (context != NULL) region->device = context->device;
    region->bytes = in_arena(start) ? storage_at(NULL, arena_offset(start)) : (char *)start;
    insert_range(&regions, (struct range){start, size, region});
    return region;
}

static size_t available_on(int device)
{
    return (settings.memory_mib << 20) - used_on[device] - held_on[device];
}

gc_result charge_device(int device, size_t size)
{
    if (size > available_on(device)) release_unclaimed();
    if (size > available_on(device)) return GC_OUT_OF_MEMORY;
    used_on[device] += size;
    gauges.device_bytes += size;
    return GC_SUCCESS;
}

void refund_device(int device, size_t size)
{
    used_on[device] -= size;
    gauges.device_bytes -= size;
}

/* Only at both ends of a huge allocation, so that one that is barely used costs little RAM. */
void fill_with_garbage(char *bytes, size_t size)
{
    size_t head = size < GARBAGE_SPAN ? size : GARBAGE_SPAN;
    size_t tail = size - head < GARBAGE_SPAN ? size - head : GARBAGE_SPAN;
    pthread_mutex_unlock(&lock);
    memset(bytes, GARBAGE, head);
    memset(bytes + size - tail, GARBAGE, tail);
    pthread_mutex_lock(&lock);
}

static void destroy_region(struct region *region)
{
    remove_range(&regions, region->start);
    if (region->kind == IMPORTED) {
        destroy_mapping(region);
        return;
    }
    if (region->export.id != 0) withdraw_export(region);
    if (region->kind == PINNED || region->kind == REGISTERED)
        gauges.pinned_bytes -= region->size;
    else
        refund_device(region->device, region->size);
    if (region->kind == PINNED || region->kind == MANAGED) {
        munmap(region->bytes, region->size);
    } else if (region->kind != REGISTERED) {
        discard_storage(region->start, region->size);
        release_addresses(region->start);
    }
    totals.frees += region->kind != REGISTERED;
    free(region);
}

void destroy_regions(gc_context context)
{
    for (size_t i = regions.count; i-- > 0;) {
        struct region *region = regions.items[i].object;
        if (region->context == context) destroy_region(region);
    }
}

/* The region of that kind which starts exactly there. */
static struct region *find_allocation(enum kind kind, gc_address start)
{
    struct region *region = find_region(start);
    return region && region->kind == kind && region->start == start ? region : NULL;
}

static gc_address map_host_pages(size_t size)
{
    void *pages = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (pages == MAP_FAILED) return 0;
    if (find_range(&regions, (gc_address)pages, size) != NULL) {
        refuse(GC_INVALID_VALUE, "memory near %p was unmapped while it was registered", pages);
        abort();
    }
    return (gc_address)pages;
}

static gc_result new_allocation(enum kind kind, size_t size, gc_context context, gc_address *result)
{
    if (kind != PINNED) TRY(charge_device(context->device, size));
    size_t alignment = size < LARGE_PAGE ? SMALL_ALIGNMENT : LARGE_PAGE;
    bool on_host = kind == PINNED || kind == MANAGED;
    gc_address start = on_host ? map_host_pages(size) : reserve_addresses(size, alignment);
    if (start == 0) {
        if (kind != PINNED) refund_device(context->device, size);
        return GC_OUT_OF_MEMORY;
    }
    struct region *region = add_region(kind, start, size, context);
    if (kind == POOL) region->context = NULL;
    if (kind == PINNED) gauges.pinned_bytes += size;
    totals.allocations++;
    fill_with_garbage(region->bytes, size);
    *result = start;
    return GC_SUCCESS;
}

gc_result cuMemAlloc_v2(gc_address *address, size_t size)
{
    ENTER(cuMemAlloc_v2, CONTEXT | NO_CAPTURE);
    if (address == NULL || size == 0) return GC_INVALID_VALUE;
    TRY(drain(NULL));
    return new_allocation(DEVICE, size, current_context(), address);
}

gc_result cuMemAllocManaged(gc_address *address, size_t size, unsigned flags)
{
    ENTER(cuMemAllocManaged, CONTEXT | NO_CAPTURE);
    if (address == NULL || size == 0) return GC_INVALID_VALUE;
    if (flags != GC_ATTACH_GLOBAL && flags != ATTACH_HOST) return GC_INVALID_VALUE;
    TRY(drain(NULL));
    return new_allocation(MANAGED, size, current_context(), address);
}

gc_result cuMemFree_v2(gc_address address)
{
    ENTER(cuMemFree_v2, CONTEXT | NO_CAPTURE);
    if (address == 0) return GC_SUCCESS;
    struct region *region = find_allocation(POOL, address);
    if (region == NULL) {
        TRY(drain_for_release());
        region = find_allocation(in_arena(address) ? DEVICE : MANAGED, address);
    }
    if (region == NULL || region->freeing)
        return refuse(GC_INVALID_VALUE, "no allocation starts at %#llx", address);
    destroy_region(region);
    return GC_SUCCESS;
}

gc_result cuMemAllocAsync(gc_address *address, size_t size, gc_stream handle)
{
    ENTER(cuMemAllocAsync, CONTEXT);
    struct stream *stream;
    if (address == NULL) return GC_INVALID_VALUE;
    TRY(find_stream_for_work(handle, &stream));
    if (stream->capture.status) return refuse(GC_NOT_SUPPORTED, "graph memory is not emulated");
    *address = 0;
    return size ? new_allocation(POOL, size, stream->context, address) : GC_SUCCESS;
}

struct deferred_free { struct operation operation; struct region *region; };

static void run_free(struct operation *operation)
{
    destroy_region(((struct deferred_free *)operation)->region);
}

gc_result cuMemFreeAsync(gc_address address, gc_stream handle)
{
    ENTER(cuMemFreeAsync, CONTEXT);
    struct stream *stream;
    TRY(find_stream_for_work(handle, &stream));
    if (stream->capture.status) return refuse(GC_NOT_SUPPORTED, "graph memory is not emulated");
    if (address == 0) return GC_SUCCESS;
    struct region *region = find_allocation(POOL, address);
    if (region == NULL || region->freeing)
        return refuse(GC_INVALID_VALUE, "no pool allocation starts at %#llx", address);
    region->freeing = true;
    struct deferred_free *deferred = allocate(sizeof(*deferred));
    *deferred = (struct deferred_free){{.run = run_free}, region};
    enqueue(stream, &deferred->operation);
    return GC_SUCCESS;
}

gc_result cuMemGetInfo_v2(size_t *available, size_t *total)
{
    ENTER(cuMemGetInfo_v2, CONTEXT);
    release_unclaimed();
    if (available != NULL) *available = available_on(current_context()->device);
    if (total != NULL) *total = settings.memory_mib << 20;
    return GC_SUCCESS;
}

gc_result cuMemHostAlloc(void **address, size_t size, unsigned flags)
{
    ENTER(cuMemHostAlloc, CONTEXT | NO_CAPTURE);
    gc_address start = 0;
    if (address == NULL || flags > HOST_ALLOC_FLAGS) return GC_INVALID_VALUE;
    TRY(drain(NULL));
    if (size != 0) TRY(new_allocation(PINNED, size, current_context(), &start));
    *address = (void *)start;
    return GC_SUCCESS;
}

gc_result cuMemFreeHost(void *address)
{
    ENTER(cuMemFreeHost, CONTEXT | NO_CAPTURE);
    if (address == NULL) return GC_SUCCESS;
    TRY(drain(NULL));
    struct region *region = find_allocation(PINNED, (gc_address)address);
    if (region == NULL)
        return refuse(GC_INVALID_VALUE, "no pinned allocation starts at %p", address);
    destroy_region(region);
    return GC_SUCCESS;
}

static bool is_mapped(gc_address start, size_t size)
{
    size_t lead = start % (size_t)sysconf(_SC_PAGESIZE);
    return start + size > start && msync((void *)(start - lead), size + lead, MS_ASYNC) == 0;
}

gc_result cuMemHostRegister_v2(void *address, size_t size, unsigned flags)
{
    ENTER(cuMemHostRegister_v2, CONTEXT | NO_CAPTURE);
    gc_address start = (gc_address)address;
    if (flags > HOST_REGISTER_FLAGS || in_arena(start) || !is_mapped(start, size))
        return GC_INVALID_VALUE;
    TRY(drain(NULL));
    struct range *overlap = find_range(&regions, start, size);
    if (overlap != NULL)
        return ((struct region *)overlap->object)->kind == REGISTERED ? ALREADY_REGISTERED
                                                                      : GC_INVALID_VALUE;
    add_region(REGISTERED, start, size, current_context());
    gauges.pinned_bytes += size;
    totals.registrations++;
    return GC_SUCCESS;
}

gc_result cuMemHostUnregister(void *address)
{
    ENTER(cuMemHostUnregister, CONTEXT | NO_CAPTURE);
    TRY(drain(NULL));
    struct region *region = find_allocation(REGISTERED, (gc_address)address);
    if (region == NULL) return NOT_REGISTERED;
    destroy_region(region);
    return GC_SUCCESS;
}

int physical_device_of(const struct region *region)
{
    if (region->kind == PINNED || region->kind == REGISTERED) return -1;
    if (region->kind == IMPORTED) return region->import.physical_device;
    if (region->kind == VMM) return region->vmm.physical->physical_device;
    return physical_device[region->device];
}

bool may_access(const struct region *region, int device, bool writes)
{
    if (region->kind == VMM)
        return region->vmm.access[device] >= (writes ? GC_ACCESS_READ_WRITE : ACCESS_READ);
    return region->kind != POOL || region->device == device;
}

bool is_imported(const struct region *region)
{
    return region->kind == IMPORTED || (region->kind == VMM && region->vmm.physical->is_import);
}
