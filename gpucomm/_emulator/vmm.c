/* Virtual memory management: reservations, the handles that are mapped in them, and access. */
#include "emulator.h"

static struct ranges reservations;

static bool is_whole_pages(gc_address start, size_t size)
{
    return size != 0 && (start | size) % LARGE_PAGE == 0;
}

/* Whether the range is exactly a run of mappings. */
static bool is_whole_mappings(gc_address start, size_t size)
{
    for (size_t done = 0; done < size;) {
        struct region *region = find_region(start + done);
        if (region == NULL || region->kind != VMM || region->start != start + done) return false;
        done += region->size;
        if (done == size) return true;
    }
    return false;
}

gc_result cuMemAddressReserve(gc_address *address, size_t size, size_t alignment, gc_address hint,
                              unsigned long long flags)
{
    ENTER(cuMemAddressReserve, HEALTHY);
    if (address == NULL || flags != 0 || !is_whole_pages(hint, size) || alignment & (alignment - 1))
        return GC_INVALID_VALUE;
    gc_address start = reserve_addresses(size, alignment > LARGE_PAGE ? alignment : LARGE_PAGE);
    if (start == 0) return GC_OUT_OF_MEMORY;
    insert_range(&reservations, (struct range){start, size, NULL});
    *address = start;
    return GC_SUCCESS;
}

gc_result cuMemAddressFree(gc_address address, size_t size)
{
    ENTER(cuMemAddressFree, HEALTHY);
    struct range *reservation = find_range(&reservations, address, 1);
    if (reservation == NULL || reservation->start != address || reservation->size != size ||
        find_range(&regions, address, size) != NULL)
        return GC_INVALID_VALUE;
    remove_range(&reservations, address);
    release_addresses(address);
    return GC_SUCCESS;
}

gc_result cuMemMap(gc_address address, size_t size, size_t offset, gc_vmm_handle handle,
                   unsigned long long flags)
{
    ENTER(cuMemMap, HEALTHY);
    struct physical *physical = find_handle(PHYSICAL_HANDLE, (void *)handle);
    struct range *reservation = find_range(&reservations, address, 1);
    if (physical == NULL || reservation == NULL || flags != 0 || !is_whole_pages(address, size) ||
        size > reservation->start + reservation->size - address ||
        find_range(&regions, address, size) != NULL)
        return GC_INVALID_VALUE;
    if (offset != 0 || size != physical->size)
        return refuse(GC_NOT_SUPPORTED, "a handle can be mapped only whole");
    struct region *region = add_region(VMM, address, size, NULL);
    region->device = physical->device;
    region->vmm.reservation = *reservation;
    region->vmm.physical = physical;
    physical->references++;
    replace_storage(address, size, physical->pages);
    gauges.open_mappings += physical->is_import;
    gauges.mapped_bytes += physical->is_import ? size : 0;
    return GC_SUCCESS;
}

/* A new mapping gives no device access, and this changes only that of the devices it names. */
gc_result cuMemSetAccess(gc_address address, size_t size, const gc_access *access, size_t count)
{
    ENTER(cuMemSetAccess, HEALTHY);
    if (opens_wait) TRY(drain(NULL));
    if (access == NULL || count == 0 || !is_whole_mappings(address, size)) return GC_INVALID_VALUE;
    for (size_t i = 0; i < count; i++) {
        int flags = access[i].flags;
        if (access[i].location.type != GC_LOCATION_DEVICE ||
            (flags != 0 && flags != ACCESS_READ && flags != GC_ACCESS_READ_WRITE))
            return GC_INVALID_VALUE;
        TRY(check_device(access[i].location.id));
    }
    for (gc_address next = address; next < address + size; next += find_region(next)->size)
        for (size_t i = 0; i < count; i++)
            find_region(next)->vmm.access[access[i].location.id] = (char)access[i].flags;
    return GC_SUCCESS;
}

/* It waits for nothing, so queued work that needs the mapping faults. */
gc_result cuMemUnmap(gc_address address, size_t size)
{
    ENTER(cuMemUnmap, HEALTHY);
    if (opens_wait) TRY(drain(NULL));
    if (!is_whole_mappings(address, size)) return GC_INVALID_VALUE;
    replace_storage(address, size, NULL);
    for (gc_address next = address; next < address + size;) {
        struct region *region = find_region(next);
        next += region->size;
        gauges.open_mappings -= is_imported(region);
        gauges.mapped_bytes -= is_imported(region) ? region->size : 0;
        remove_range(&regions, region->start);
        release_physical(region->vmm.physical);
        free(region);
    }
    discard_storage(address, size);
    return GC_SUCCESS;
}
