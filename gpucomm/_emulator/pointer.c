/* What an address is. */
#include "emulator.h"

static char default_pools[MAX_DEVICES];

static gc_result put_32(void *value, uint32_t number)
{
    memcpy(value, &number, sizeof(number));
    return GC_SUCCESS;
}

static gc_result put_64(void *value, uint64_t number)
{
    memcpy(value, &number, sizeof(number));
    return GC_SUCCESS;
}

/* A NULL region is ordinary host memory. */
static gc_result read_attribute(const struct region *region, int attribute, gc_address address,
                                void *value)
{
    enum { NO_ORDINAL = -2 };
    static const struct region nothing = {.kind = REGISTERED, .device = NO_ORDINAL};
    bool known = region != NULL;
    if (!known) region = &nothing;
    bool on_host = region->kind == PINNED || region->kind == REGISTERED;
    if (value == NULL) return GC_INVALID_VALUE;
    switch (attribute) {
    case GC_POINTER_CONTEXT:
        return put_64(value, (uintptr_t)region->context);
    case GC_POINTER_MEMORY_TYPE:
        return put_32(value, !known ? 0 : on_host ? GC_MEMORY_TYPE_HOST : GC_MEMORY_TYPE_DEVICE);
    case POINTER_DEVICE_ADDRESS:
        return put_64(value, known ? address : 0);
    case POINTER_HOST_ADDRESS:
        return put_64(value, in_arena(address) ? 0 : address);
    case GC_POINTER_BUFFER_ID:
    case GC_POINTER_BLOCK_ID:
        if (region->kind != VMM) return put_64(value, region->id);
        if (reused_vmm_ids) return put_64(value, region->start);
        return put_64(value, attribute == GC_POINTER_BLOCK_ID ? region->vmm.physical->id
                                                              : region->id);
    case GC_POINTER_HANDLE_TYPES:
        return put_64(value, region->kind == VMM ? region->vmm.physical->handle_types : 0);
    case GC_POINTER_MAPPING_BASE:
        return put_64(value, region->start);
    case GC_POINTER_IS_MANAGED:
        return put_32(value, region->kind == MANAGED);
    case GC_POINTER_DEVICE_ORDINAL:
        return put_32(value, (uint32_t)region->device);
    case POINTER_IPC_CAPABLE:
        return put_32(value, region->kind == DEVICE);
    case GC_POINTER_RANGE_START:
        return put_64(value, region->kind == VMM ? region->vmm.reservation.start : region->start);
    case GC_POINTER_RANGE_SIZE:
        return put_64(value, region->kind == VMM ? region->vmm.reservation.size : region->size);
    case GC_POINTER_MEMPOOL_HANDLE:
        return put_64(value, region->kind == POOL ? (uintptr_t)&default_pools[region->device] : 0);
    default:
        return refuse(GC_INVALID_VALUE, "attribute %d is not emulated", attribute);
    }
}

gc_result cuPointerGetAttributes(unsigned count, int *attributes, void **values, gc_address address)
{
    ENTER(cuPointerGetAttributes, STARTED);
    if (count == 0 || attributes == NULL || values == NULL) return GC_INVALID_VALUE;
    const struct region *region = find_region(address);
    for (unsigned i = 0; i < count; i++)
        TRY(read_attribute(region, attributes[i], address, values[i]));
    return GC_SUCCESS;
}

gc_result cuPointerGetAttribute(void *value, int attribute, gc_address address)
{
    ENTER(cuPointerGetAttribute, STARTED);
    const struct region *region = find_region(address);
    return region ? read_attribute(region, attribute, address, value) : GC_INVALID_VALUE;
}

gc_result cuMemGetAddressRange_v2(gc_address *base, size_t *size, gc_address address)
{
    ENTER(cuMemGetAddressRange_v2, CONTEXT);
    const struct region *region = find_region(address);
    if (region == NULL || region->kind == MANAGED) return NOT_FOUND;
    if (base != NULL) *base = region->start;
    if (size != NULL) *size = region->size;
    return GC_SUCCESS;
}
