/* Copies and fills. Each is checked when it is queued, when it starts and when it ends. */
#include "emulator.h"

/* A pageable upload up to this size returns before it lands. */
enum { STAGING_LIMIT = 1 << 20 };

enum side { ON_HOST, ON_DEVICE, ANYWHERE };

/* Who reaches an end, and how. With no context, it is the stream's device. */
struct use { enum side side; bool writes; gc_context context; };

/* One end of a copy, as it was when the copy was queued. */
struct end {
    gc_address address;
    uint64_t region_id; /* zero for pageable memory */
    char *bytes;
    size_t span, pitch; /* from the first byte to the last; from one row to the next */
    struct peer *peer;
    bool on_device, remote;
    int physical_device, accessing_device;
    bool is_written;
};

struct copy {
    struct operation operation;
    struct end target, source; /* a fill has no source */
    size_t size, rows; /* the size is one row's */
    unsigned char value;
    char staged[];
};

/* Whether the range is all usable, and no newer than that id. Only VMM mappings join up. */
static bool covers(const struct region *region, const struct end *end, uint64_t newest_id)
{
    for (;;) {
        if (!may_access(region, end->accessing_device, end->is_written) || region->id > newest_id)
            return false;
        gc_address limit = region->start + region->size;
        if (end->span <= limit - end->address) return true;
        const struct region *next = find_region(limit);
        if (region->kind != VMM || next == NULL || next->kind != VMM) return false;
        region = next;
    }
}

static gc_result find_end(struct end *end, gc_address address, size_t size, struct use use,
                          const struct stream *stream)
{
    const struct region *region = find_region(address);
    enum side side = use.side;
    *end = (struct end){.address = address, .bytes = (char *)address, .span = size};
    end->accessing_device = (use.context ? use.context : stream->context)->device;
    end->is_written = use.writes;
    end->physical_device = region == NULL ? -1 : physical_device_of(region);
    if (region == NULL) {
        if (side != ON_DEVICE && address != 0 && !in_arena(address)) return GC_SUCCESS;
        return refuse(GC_INVALID_VALUE, "%#llx is not in any allocation", address);
    }
    bool pinned = region->kind == PINNED || region->kind == REGISTERED;
    if (side == ON_DEVICE ? pinned : side == ON_HOST && in_arena(address))
        return refuse(GC_INVALID_VALUE, "%#llx is %s memory, and the call needs the other kind",
                      address, pinned ? "host" : "device");
    if (!may_access(region, end->accessing_device, use.writes))
        return refuse(GC_INVALID_VALUE, "device %d may not %s the memory at %#llx",
                      end->accessing_device, use.writes ? "write" : "read", address);
    if (!covers(region, end, UINT64_MAX))
        return refuse(GC_INVALID_VALUE, "%zu bytes at offset %llu overrun the %zu usable at %#llx",
                      size, address - region->start, region->size, region->start);
    end->region_id = region->id;
    end->bytes = region->bytes + (address - region->start);
    end->peer = region->import.peer;
    end->on_device = !pinned && side != ON_HOST;
    end->remote =
        is_imported(region) || (in_arena(address) && region->device != stream->context->device);
    return GC_SUCCESS;
}

static bool is_intact(const struct end *end, uint64_t operation_id)
{
    if (end->region_id == 0) return true;
    const struct region *region = find_region(end->address);
    const char *why;
    if (region == NULL || region->id != end->region_id || !covers(region, end, operation_id))
        why = "was freed or closed under it";
    else if (is_stale(region))
        why = "its exporter has freed";
    else
        return true;
    sticky_error = refuse(ILLEGAL_ADDRESS, "queued work uses memory at %#llx that %s",
                          end->address, why);
    return false;
}

static bool may_run(const struct copy *copy)
{
    uint64_t id = copy->operation.id;
    return !is_dropped(id) && is_intact(&copy->target, id) && is_intact(&copy->source, id);
}

static void copy_row(char *target, const char *source, size_t size, bool corrupt)
{
    if (!corrupt)
        memmove(target, source, size);
    else
        for (size_t i = 0; i < size; i++) target[i] = ~source[i];
}

static void run_copy(struct operation *operation)
{
    struct copy *copy = (struct copy *)operation;
    if (may_run(copy)) {
        bool corrupt = corrupt_peer_copies && (copy->target.remote || copy->source.remote);
        pthread_mutex_unlock(&lock);
        if (copy->source.bytes == NULL)
            memset(copy->target.bytes, copy->value, copy->size);
        else
            for (size_t row = 0; row < copy->rows; row++)
                copy_row(copy->target.bytes + row * copy->target.pitch,
                         copy->source.bytes + row * copy->source.pitch, copy->size, corrupt);
        pthread_mutex_lock(&lock);
        may_run(copy);
    }
    if (copy->target.peer != NULL) detach_peer(copy->target.peer);
    if (copy->source.peer != NULL) detach_peer(copy->source.peer);
}

static void enqueue_copy(struct stream *stream, struct copy *copy)
{
    copy->operation.run = run_copy;
    if (copy->target.peer != NULL) retain_peer(copy->target.peer);
    if (copy->source.peer != NULL) retain_peer(copy->source.peer);
    enqueue(stream, &copy->operation);
}

static void count_copy(const struct end *target, const struct end *source, size_t size)
{
    long long *const copies[2][2] = {{&totals.copies_h2h, &totals.copies_h2d},
                                     {&totals.copies_d2h, &totals.copies_d2d}};
    long long *const bytes[2][2] = {{&totals.bytes_h2h, &totals.bytes_h2d},
                                    {&totals.bytes_d2h, &totals.bytes_d2d}};
    *copies[source->on_device][target->on_device] += 1;
    *bytes[source->on_device][target->on_device] += size;
    count_traffic(source->physical_device, target->physical_device, size);
    totals.pageable_copies += target->region_id == 0 || source->region_id == 0;
}

/* Blocks wherever CUDA may, and returns as early as CUDA may: with pageable memory the caller
 * waits for the stream's earlier work, yet a small upload has not landed on return; a
 * synchronous copy between device addresses does not wait at all. */
static gc_result copy_between(gc_address to, struct use to_use, gc_address from,
                              struct use from_use, size_t size, gc_stream handle, bool synchronous)
{
    await_releases();
    struct stream *stream;
    struct end target, source;
    TRY(find_stream_for_work(handle, &stream));
    if (size == 0) return GC_SUCCESS;
    TRY(find_end(&target, to, size, to_use, stream));
    TRY(find_end(&source, from, size, from_use, stream));
    if ((to < from ? from - to : to - from) < size)
        return refuse(GC_INVALID_VALUE, "the source and the target overlap");
    if (stream->capture.status) return GC_SUCCESS;
    count_copy(&target, &source, size);

    bool pageable = target.region_id == 0 || source.region_id == 0;
    bool staged = source.region_id == 0 && target.on_device && size <= STAGING_LIMIT;
    int device_ends = target.on_device + source.on_device;
    struct copy *copy = allocate(sizeof(*copy) + (staged ? size : 0));
    *copy = (struct copy){.target = target, .source = source, .size = size, .rows = 1};
    if (staged) {
        copy->source.bytes = memcpy(copy->staged, source.bytes, size);
        struct mark earlier = mark_stream(stream);
        enqueue_copy(stream, copy);
        return await_mark(earlier);
    }
    enqueue_copy(stream, copy);
    bool blocks = pageable || device_ends == 0 || (synchronous && device_ends == 1);
    return blocks ? await_mark(mark_stream(stream)) : GC_SUCCESS;
}

static gc_result start_copy(gc_address to, enum side to_side, gc_address from, enum side from_side,
                            size_t size, gc_stream handle, bool synchronous)
{
    return copy_between(to, (struct use){to_side, true, NULL}, from,
                        (struct use){from_side, false, NULL}, size, handle, synchronous);
}

static gc_result start_fill(gc_address to, unsigned char value, size_t size, gc_stream handle)
{
    struct stream *stream;
    struct end target;
    TRY(find_stream_for_work(handle, &stream));
    if (size == 0) return GC_SUCCESS;
    /* A device can fill pinned memory too. */
    struct use use = {find_region(to) ? ANYWHERE : ON_DEVICE, true, NULL};
    TRY(find_end(&target, to, size, use, stream));
    if (stream->capture.status) return GC_SUCCESS;
    struct copy *copy = allocate(sizeof(*copy));
    *copy = (struct copy){.target = target, .size = size, .value = value};
    enqueue_copy(stream, copy);
    return GC_SUCCESS;
}

static gc_result find_rows(struct end *end, const gc_rows *rows, const gc_copy_2d *shape,
                           const struct stream *stream)
{
    bool on_host = rows->type == GC_MEMORY_TYPE_HOST;
    bool on_device = rows->type == GC_MEMORY_TYPE_DEVICE;
    if (!(on_host || on_device || rows->type == GC_MEMORY_TYPE_UNIFIED) || rows->x || rows->y)
        return refuse(GC_NOT_SUPPORTED, "arrays and origins are not emulated");
    if (rows->pitch < shape->width || rows->pitch > INT32_MAX)
        return refuse(GC_INVALID_VALUE, "rows of %zu bytes cannot have a pitch of %zu",
                      shape->width, rows->pitch);
    enum side side = on_host ? ON_HOST : on_device ? ON_DEVICE : ANYWHERE;
    TRY(find_end(end, on_host ? (gc_address)rows->host : rows->device,
                 (shape->height - 1) * rows->pitch + shape->width,
                 (struct use){side, rows == &shape->target, NULL}, stream));
    end->pitch = rows->pitch;
    return GC_SUCCESS;
}

gc_result cuMemcpy2DAsync_v2(const gc_copy_2d *shape, gc_stream handle)
{
    ENTER(cuMemcpy2DAsync_v2, CONTEXT);
    struct stream *stream;
    struct end target, source;
    if (shape == NULL) return GC_INVALID_VALUE;
    TRY(find_stream_for_work(handle, &stream));
    if (shape->width == 0 || shape->height == 0) return GC_SUCCESS;
    TRY(find_rows(&target, &shape->target, shape, stream));
    TRY(find_rows(&source, &shape->source, shape, stream));
    if (stream->capture.status) return GC_SUCCESS;
    count_copy(&target, &source, shape->width * shape->height);
    struct copy *copy = allocate(sizeof(*copy));
    *copy = (struct copy){
        .target = target, .source = source, .size = shape->width, .rows = shape->height};
    enqueue_copy(stream, copy);
    bool blocks = !target.region_id || !source.region_id || !(target.on_device || source.on_device);
    return blocks ? await_mark(mark_stream(stream)) : GC_SUCCESS;
}

gc_result cuMemcpyAsync(gc_address target, gc_address source, size_t size, gc_stream stream)
{
    ENTER(cuMemcpyAsync, CONTEXT);
    return start_copy(target, ANYWHERE, source, ANYWHERE, size, stream, false);
}

gc_result cuMemcpyHtoDAsync_v2(gc_address target, const void *source, size_t size, gc_stream stream)
{
    ENTER(cuMemcpyHtoDAsync_v2, CONTEXT);
    return start_copy(target, ON_DEVICE, (gc_address)source, ON_HOST, size, stream, false);
}

gc_result cuMemcpyDtoHAsync_v2(void *target, gc_address source, size_t size, gc_stream stream)
{
    ENTER(cuMemcpyDtoHAsync_v2, CONTEXT);
    return start_copy((gc_address)target, ON_HOST, source, ON_DEVICE, size, stream, false);
}

gc_result cuMemcpyDtoDAsync_v2(gc_address target, gc_address source, size_t size, gc_stream stream)
{
    ENTER(cuMemcpyDtoDAsync_v2, CONTEXT);
    return start_copy(target, ON_DEVICE, source, ON_DEVICE, size, stream, false);
}

/* The one copy that needs no access by one device to the other's memory. */
gc_result cuMemcpyPeerAsync(gc_address target, gc_context target_context, gc_address source,
                            gc_context source_context, size_t size, gc_stream stream)
{
    ENTER(cuMemcpyPeerAsync, CONTEXT);
    if (!target_context || !source_context || !target_context->id || !source_context->id)
        return GC_INVALID_CONTEXT;
    return copy_between(target, (struct use){ON_DEVICE, true, target_context}, source,
                        (struct use){ON_DEVICE, false, source_context}, size, stream, false);
}

gc_result cuMemcpy(gc_address target, gc_address source, size_t size)
{
    ENTER(cuMemcpy, CONTEXT);
    return start_copy(target, ANYWHERE, source, ANYWHERE, size, GC_STREAM_LEGACY, true);
}

gc_result cuMemcpyHtoD_v2(gc_address target, const void *source, size_t size)
{
    ENTER(cuMemcpyHtoD_v2, CONTEXT);
    return start_copy(target, ON_DEVICE, (gc_address)source, ON_HOST, size, GC_STREAM_LEGACY, true);
}

gc_result cuMemcpyDtoH_v2(void *target, gc_address source, size_t size)
{
    ENTER(cuMemcpyDtoH_v2, CONTEXT);
    return start_copy((gc_address)target, ON_HOST, source, ON_DEVICE, size, GC_STREAM_LEGACY, true);
}

gc_result cuMemcpyDtoD_v2(gc_address target, gc_address source, size_t size)
{
    ENTER(cuMemcpyDtoD_v2, CONTEXT);
    return start_copy(target, ON_DEVICE, source, ON_DEVICE, size, GC_STREAM_LEGACY, true);
}

gc_result cuMemsetD8Async(gc_address target, unsigned char value, size_t size, gc_stream stream)
{
    ENTER(cuMemsetD8Async, CONTEXT);
    return start_fill(target, value, size, stream);
}

gc_result cuMemsetD8_v2(gc_address target, unsigned char value, size_t size)
{
    ENTER(cuMemsetD8_v2, CONTEXT);
    return start_fill(target, value, size, GC_STREAM_LEGACY);
}
