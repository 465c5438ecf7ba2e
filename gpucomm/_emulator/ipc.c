/* Memory shared between processes. */
#include "emulator.h"

struct memory_handle { struct export export; uint64_t offset, size, physical_device; };
_Static_assert(sizeof(struct memory_handle) <= sizeof(gc_ipc_memory), "a handle has 64 bytes");

/* Allocations that were freed while a peer had them mapped. */
static struct held { uint32_t slot; int device; size_t size; } *held;
static size_t held_count, held_capacity;
size_t held_on[MAX_DEVICES];

void withdraw_export(const struct region *region)
{
    /* An importer claims and then reads the id, so it either fails or is seen here. */
    uint32_t slot = region->export.slot;
    slot_at(NULL, slot)->id = 0;
    if (!is_slot_claimed(slot)) {
        recycle_slot(slot);
        return;
    }
    held = make_room(held, &held_capacity, held_count, sizeof(*held));
    held[held_count++] = (struct held){slot, region->device, region->size};
    held_on[region->device] += region->size;
    gauges.held_bytes += region->size;
}

void release_unclaimed(void)
{
    release_unimported();
    for (size_t i = held_count; i-- > 0;) {
        if (is_slot_claimed(held[i].slot)) continue;
        recycle_slot(held[i].slot);
        held_on[held[i].device] -= held[i].size;
        gauges.held_bytes -= held[i].size;
        held[i] = held[--held_count];
    }
}

bool is_stale(const struct region *region)
{
    return region->kind == IMPORTED &&
           slot_at(region->import.peer, region->export.slot)->id != region->export.id;
}

/* One lock stands for the slot's mappings on all devices. */
static void drop_claim(struct peer *peer, uint32_t slot, uint64_t offset)
{
    for (int device = 0; device < device_count; device++) {
        struct range *range = find_range(&peer->mappings[device], offset, 1);
        if (range && ((struct region *)range->object)->export.slot == slot) return;
    }
    claim_slot(peer, slot, false);
}

void destroy_mapping(struct region *region)
{
    struct peer *peer = region->import.peer;
    remove_range(&peer->mappings[region->device], region->import.offset);
    drop_claim(peer, region->export.slot, region->import.offset);
    detach_peer(peer);
    release_addresses(region->start);
    gauges.open_mappings--;
    gauges.mapped_bytes -= region->size;
    free(region);
}

/* As on hardware, an address inside an allocation gives the handle of the whole. */
gc_result cuIpcGetMemHandle(gc_ipc_memory *result, gc_address address)
{
    ENTER(cuIpcGetMemHandle, CONTEXT);
    struct region *region = find_region(address);
    if (result == NULL || region == NULL || region->kind != DEVICE) return GC_INVALID_VALUE;
    if (region->context != current_context())
        return refuse(GC_INVALID_CONTEXT, "the allocation's context is not current");
    if (region->export.id == 0) TRY(new_export(&region->export, EXPORTED_MEMORY));
    struct memory_handle handle = {region->export, arena_offset(region->start), region->size,
                                   (uint64_t)physical_device[region->device]};
    memset(result, 0, sizeof(*result));
    memcpy(result, &handle, sizeof(handle));
    return GC_SUCCESS;
}

/* CUDA_VISIBLE_DEVICES only leaves a device without an ordinal. A cgroup denies its device file. */
static gc_result check_reachable(uint64_t physical, unsigned flags)
{
    if ((uint64_t)physical_device[current_context()->device] == physical) return GC_SUCCESS;
    bool is_allowed = !deny_hidden_devices;
    for (int device = 0; device < device_count; device++)
        is_allowed |= (uint64_t)physical_device[device] == physical;
    return is_allowed && flags == GC_IPC_LAZY_PEER_ACCESS ? GC_SUCCESS : GC_INVALID_VALUE;
}

static gc_result open_mapping(struct peer *peer, const struct memory_handle *handle,
                              gc_address *base)
{
    gc_context context = current_context();
    const struct export *export = &handle->export;
    struct slot *slot = slot_at(peer, export->slot);
    if (slot->id != export->id) return GC_INVALID_HANDLE;

    struct ranges *mappings = &peer->mappings[context->device];
    struct range *overlap = find_range(mappings, handle->offset, handle->size);
    if (overlap != NULL) {
        struct region *region = overlap->object;
        if (region->export.id != export->id) return GC_ALREADY_MAPPED;
        if (region->context != context)
            return refuse(GC_INVALID_CONTEXT, "another context on this device has the handle open");
        region->import.opens++;
        *base = region->start;
        return GC_SUCCESS;
    }

    claim_slot(peer, export->slot, true);
    bool freed = slot->id != export->id;
    size_t alignment = handle->size < LARGE_PAGE ? SMALL_ALIGNMENT : LARGE_PAGE;
    gc_address start = freed ? 0 : reserve_addresses(handle->size, alignment);
    if (start == 0) {
        drop_claim(peer, export->slot, handle->offset);
        return freed ? GC_INVALID_HANDLE : GC_OUT_OF_MEMORY;
    }
    struct region *region = add_region(IMPORTED, start, handle->size, context);
    region->bytes = storage_at(peer, handle->offset);
    region->export = *export;
    region->import.peer = peer;
    region->import.offset = handle->offset;
    region->import.opens = 1;
    region->import.physical_device = (int)handle->physical_device;
    retain_peer(peer);
    insert_range(mappings, (struct range){handle->offset, handle->size, region});
    gauges.open_mappings++;
    gauges.mapped_bytes += handle->size;
    *base = start;
    return GC_SUCCESS;
}

gc_result cuIpcOpenMemHandle_v2(gc_address *base, gc_ipc_memory ipc_handle, unsigned flags)
{
    ENTER(cuIpcOpenMemHandle_v2, CONTEXT | NO_CAPTURE);
    struct memory_handle handle;
    struct peer *peer;
    memcpy(&handle, &ipc_handle, sizeof(handle));
    if (base == NULL || flags > GC_IPC_LAZY_PEER_ACCESS || handle.size == 0 ||
        handle.size > ARENA_SIZE || handle.offset > ARENA_SIZE - handle.size)
        return GC_INVALID_VALUE;
    if (opens_wait) TRY(drain(NULL));
    TRY(attach_peer(&handle.export, EXPORTED_MEMORY, &peer));
    gc_result result = check_reachable(handle.physical_device, flags);
    if (result == GC_SUCCESS) result = open_mapping(peer, &handle, base);
    detach_peer(peer);
    totals.ipc_opens += result == GC_SUCCESS;
    return result;
}

/* CUDA does not say whether a close waits for queued work, so this one does the worst of both:
 * work that still needs the mapping faults, and the caller waits for every stream. */
gc_result cuIpcCloseMemHandle(gc_address base)
{
    ENTER(cuIpcCloseMemHandle, CONTEXT | NO_CAPTURE);
    struct region *region = find_region(base);
    if (region == NULL || region->kind != IMPORTED || region->start != base)
        return refuse(GC_INVALID_VALUE, "no mapping starts at %#llx", base);
    if (region->context != current_context())
        return refuse(GC_INVALID_CONTEXT, "the context that opened the mapping is not current");
    totals.ipc_closes++;
    if (--region->import.opens > 0) return GC_SUCCESS;
    remove_range(&regions, base);
    destroy_mapping(region);
    return drain_for_release();
}
