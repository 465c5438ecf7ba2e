/* The memory behind VMM handles, and sharing it.
 *
 * Each allocation is a nameless file: its bytes, and then a trailer. The kernel keeps that for as
 * long as anyone has it open or mapped, as the driver does. Every export is the file opened anew,
 * with a shared lock that lasts until its last descriptor and mapping are gone, in whichever
 * process. By that lock the owner knows what is still held. */
#include "emulator.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

enum { MAGIC = 0x4d4d5647, FABRIC_HANDLE_SIZE = 64 };

struct trailer { int magic, physical_device, handle_types; };
struct fabric_handle { int pid, fd; ino_t inode; };

static struct physical *exportable;

static gc_result check_properties(const gc_vmm_properties *properties)
{
    if (properties == NULL || properties->type != GC_ALLOCATION_PINNED ||
        properties->location.type != GC_LOCATION_DEVICE ||
        properties->handle_types & ~(GC_HANDLE_DESCRIPTOR | GC_HANDLE_FABRIC))
        return GC_INVALID_VALUE;
    return check_device(properties->location.id);
}

gc_result cuMemGetAllocationGranularity(size_t *granularity, const gc_vmm_properties *properties,
                                        int option)
{
    ENTER(cuMemGetAllocationGranularity, STARTED);
    (void)option; /* the least and the recommended are the same */
    if (granularity == NULL) return GC_INVALID_VALUE;
    TRY(check_properties(properties));
    *granularity = LARGE_PAGE;
    return GC_SUCCESS;
}

/* NULL if the file cannot be mapped. */
static struct physical *new_physical(int fd, size_t size, struct trailer trailer)
{
    char *pages = map_sparse(size, PROT_READ | PROT_WRITE, MAP_SHARED, fd);
    if (pages == NULL) return NULL;
    struct physical *physical = allocate(sizeof(*physical));
    *physical = (struct physical){
        .id = new_id(), .size = size, .device = -1, .physical_device = trailer.physical_device,
        .handle_types = trailer.handle_types, .references = 1, .fd = -1, .pages = pages};
    for (int device = 0; device < device_count; device++)
        if (physical_device[device] == trailer.physical_device) physical->device = device;
    return physical;
}

gc_result cuMemCreate(gc_vmm_handle *handle, size_t size, const gc_vmm_properties *properties,
                      unsigned long long flags)
{
    ENTER(cuMemCreate, HEALTHY);
    struct physical *physical = NULL;
    if (handle == NULL || flags != 0 || size == 0 || size % LARGE_PAGE) return GC_INVALID_VALUE;
    TRY(check_properties(properties));
    int device = properties->location.id;
    struct trailer trailer = {MAGIC, physical_device[device], properties->handle_types};
    release_unimported();
    TRY(charge_device(device, size));
    int fd = memfd_create("gpucomm-emulator-vmm", MFD_CLOEXEC);
    if (fd >= 0 && pwrite(fd, &trailer, sizeof(trailer), (off_t)size) == sizeof(trailer))
        physical = new_physical(fd, size, trailer);
    if (physical != NULL && trailer.handle_types != 0) {
        physical->fd = fd;
        physical->next = exportable;
        exportable = physical;
    } else if (fd >= 0) {
        close(fd);
    }
    if (physical == NULL) {
        refund_device(device, size);
        return refuse(GC_OUT_OF_MEMORY, "the system has no file for it");
    }
    totals.allocations++;
    fill_with_garbage(physical->pages, size);
    *handle = (gc_vmm_handle)new_handle(PHYSICAL_HANDLE, physical, NULL);
    return GC_SUCCESS;
}

void release_unimported(void)
{
    for (struct physical **link = &exportable, *physical; (physical = *link) != NULL;) {
        if (physical->pages != NULL || flock(physical->fd, LOCK_EX | LOCK_NB) != 0) {
            link = &physical->next;
            continue;
        }
        *link = physical->next;
        held_on[physical->device] -= physical->size;
        gauges.held_bytes -= physical->size;
        close(physical->fd);
        free(physical);
    }
}

void release_physical(struct physical *physical)
{
    if (--physical->references > 0) return;
    munmap(physical->pages, physical->size);
    physical->pages = NULL;
    if (!physical->is_import) {
        refund_device(physical->device, physical->size);
        totals.frees++;
    }
    if (physical->fd < 0) {
        free(physical);
        return;
    }
    held_on[physical->device] += physical->size;
    gauges.held_bytes += physical->size;
    release_unimported();
}

/* In a forked child, which must not keep its parent's memory alive. */
void forget_physicals(void)
{
    for (; exportable != NULL; exportable = exportable->next) close(exportable->fd);
}

gc_result cuMemRetainAllocationHandle(gc_vmm_handle *handle, void *address)
{
    ENTER(cuMemRetainAllocationHandle, HEALTHY);
    const struct region *region = find_region((gc_address)address);
    if (handle == NULL || region == NULL || region->kind != VMM) return GC_INVALID_VALUE;
    region->vmm.physical->references++;
    *handle = (gc_vmm_handle)new_handle(PHYSICAL_HANDLE, region->vmm.physical, NULL);
    return GC_SUCCESS;
}

gc_result cuMemRelease(gc_vmm_handle handle)
{
    ENTER(cuMemRelease, HEALTHY);
    struct physical *physical = find_handle(PHYSICAL_HANDLE, (void *)handle);
    if (physical == NULL) return GC_INVALID_VALUE;
    drop_handle((void *)handle);
    release_physical(physical);
    return GC_SUCCESS;
}

/* -1 if it cannot be opened, or is no longer that file. */
static int open_locked(struct fabric_handle file)
{
    char path[64];
    struct stat status;
    snprintf(path, sizeof(path), "/proc/%d/fd/%d", file.pid, file.fd);
    if (stat(path, &status) != 0 || status.st_ino != file.inode) return -1;
    int fd = open(path, O_RDWR | O_CLOEXEC);
    if (fd >= 0) flock(fd, LOCK_SH | LOCK_NB);
    return fd;
}

/* The documentation does not promise that an import can be exported again, so it cannot. */
gc_result cuMemExportToShareableHandle(void *shareable, gc_vmm_handle handle, int type,
                                       unsigned long long flags)
{
    ENTER(cuMemExportToShareableHandle, HEALTHY);
    struct stat status;
    const struct physical *physical = find_handle(PHYSICAL_HANDLE, (void *)handle);
    if (shareable == NULL || physical == NULL || flags != 0 ||
        (type != GC_HANDLE_DESCRIPTOR && type != GC_HANDLE_FABRIC) ||
        !(type & physical->handle_types) || fstat(physical->fd, &status) != 0)
        return GC_INVALID_VALUE;
    struct fabric_handle file = {getpid(), physical->fd, status.st_ino};
    if (type == GC_HANDLE_FABRIC) {
        memcpy(memset(shareable, 0, FABRIC_HANDLE_SIZE), &file, sizeof(file));
        return GC_SUCCESS;
    }
    *(int *)shareable = open_locked(file);
    return *(int *)shareable < 0 ? OPERATING_SYSTEM : GC_SUCCESS;
}

static gc_result import_file(gc_vmm_handle *handle, int fd)
{
    struct stat status;
    struct trailer trailer;
    if (fstat(fd, &status) != 0 || status.st_size % LARGE_PAGE != sizeof(trailer))
        return GC_INVALID_VALUE;
    off_t size = status.st_size - (off_t)sizeof(trailer);
    if (pread(fd, &trailer, sizeof(trailer), size) != sizeof(trailer) || trailer.magic != MAGIC)
        return GC_INVALID_VALUE;
    struct physical *physical = new_physical(fd, (size_t)size, trailer);
    if (physical == NULL) return GC_OUT_OF_MEMORY;
    physical->is_import = true;
    if (physical->device < 0 && deny_hidden_devices) {
        release_physical(physical);
        return GC_INVALID_DEVICE;
    }
    *handle = (gc_vmm_handle)new_handle(PHYSICAL_HANDLE, physical, NULL);
    return GC_SUCCESS;
}

/* A descriptor stays the caller's to close. */
gc_result cuMemImportFromShareableHandle(gc_vmm_handle *handle, void *shareable, int type)
{
    ENTER(cuMemImportFromShareableHandle, HEALTHY);
    struct fabric_handle file;
    if (handle == NULL) return GC_INVALID_VALUE;
    if (opens_wait) TRY(drain(NULL));
    if (type == GC_HANDLE_DESCRIPTOR) return import_file(handle, (int)(intptr_t)shareable);
    if (type != GC_HANDLE_FABRIC || shareable == NULL) return GC_INVALID_VALUE;
    memcpy(&file, shareable, sizeof(file));
    int fd = open_locked(file);
    if (fd < 0) return GC_INVALID_HANDLE;
    gc_result result = import_file(handle, fd);
    close(fd);
    return result;
}
