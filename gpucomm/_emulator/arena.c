/* Device addresses, and the file that holds their bytes.
 *
 * Device addresses lie in one range that nothing can read or write. Their bytes lie at the same
 * offsets in a sparse, nameless file, after the slots. A peer opens that file through /proc and
 * maps it whole, so descriptors and mappings go by process, not by allocation, and the kernel
 * frees everything when the last user ends.
 *
 * Record locks on the file, which end with their process, carry two signals: the owner locks
 * byte 0 while it lives, and an importer locks byte n while it maps slot n's allocation. */
#include "emulator.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define SLOT_COUNT ((uint32_t)1 << 20)
#define SLOTS_SIZE (SLOT_COUNT * sizeof(struct slot))
#define FILE_SIZE (SLOTS_SIZE + ARENA_SIZE)

/* Slot 0 holds the nonce, which tells this process from an earlier one with the same pid. */
enum { OWNER_SLOT = 0 };

static struct peer self = {.fd = -1}, *peers;
static gc_address arena;
static struct ranges reserved;
static uint32_t *spare_slots, slots_used = 1;
static size_t spare_count, spare_capacity;

void *map_sparse(size_t size, int protection, int flags, int fd)
{
    void *memory = mmap(NULL, size, protection, flags | MAP_NORESERVE, fd, 0);
    if (memory == MAP_FAILED) return NULL;
    madvise(memory, size, MADV_DONTDUMP); /* a core dump would fill every hole */
    if (fd >= 0) madvise(memory, size, MADV_DONTFORK);
    return memory;
}

static char *map_file(int fd)
{
    return map_sparse(FILE_SIZE, PROT_READ | PROT_WRITE, MAP_SHARED, fd);
}

static int set_lock(int fd, uint32_t byte, short type)
{
    struct flock range = {.l_type = type, .l_whence = SEEK_SET, .l_start = byte, .l_len = 1};
    return fcntl(fd, F_SETLK, &range);
}

static bool is_locked_by_another(int fd, uint32_t byte)
{
    struct flock range = {.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = byte, .l_len = 1};
    return fcntl(fd, F_GETLK, &range) == 0 && range.l_type != F_UNLCK;
}

gc_result open_arena(void)
{
    struct timespec now;
    char *addresses = NULL;
    int fd = memfd_create("gpucomm-emulator", MFD_CLOEXEC);
    if (fd < 0 || ftruncate(fd, FILE_SIZE) != 0 || set_lock(fd, OWNER_SLOT, F_RDLCK) != 0 ||
        !(addresses = map_sparse(ARENA_SIZE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1)) ||
        !(self.file = map_file(fd))) {
        refuse(OPERATING_SYSTEM, "cannot reserve address space for the devices: %m");
        if (addresses != NULL) munmap(addresses, ARENA_SIZE);
        if (fd >= 0) close(fd);
        return OPERATING_SYSTEM;
    }
    clock_gettime(CLOCK_REALTIME, &now);
    arena = (gc_address)addresses;
    self.fd = fd;
    self.pid = getpid();
    self.nonce = ((uint64_t)now.tv_sec << 30 | (uint64_t)now.tv_nsec) ^ (uint64_t)self.pid << 40;
    slot_at(NULL, OWNER_SLOT)->id = self.nonce;
    return GC_SUCCESS;
}

/* In a forked child, which must not keep its parent's memory alive. */
void forget_arena(void)
{
    close(self.fd);
    self.fd = -1;
    for (; peers != NULL; peers = peers->next) close(peers->fd);
}

bool in_arena(gc_address address)
{
    return address - arena < ARENA_SIZE;
}

gc_address reserve_addresses(size_t size, size_t alignment)
{
    gc_address mask = alignment - 1, start = (arena + mask) & ~mask;
    if (size > ARENA_SIZE || alignment > ARENA_SIZE) return 0;
    for (const struct range *range = reserved.items, *end = range + reserved.count;
         range != end && start + size > range->start; range++)
        start = (range->start + range->size + mask) & ~mask;
    if (start + size > arena + ARENA_SIZE) return 0;
    insert_range(&reserved, (struct range){start, size, NULL});
    return start;
}

void release_addresses(gc_address start)
{
    remove_range(&reserved, start);
}

uint64_t arena_offset(gc_address address)
{
    return address - arena;
}

char *storage_at(const struct peer *peer, uint64_t offset)
{
    return (peer ? peer : &self)->file + SLOTS_SIZE + offset;
}

struct slot *slot_at(const struct peer *peer, uint32_t slot)
{
    return (struct slot *)(peer ? peer : &self)->file + slot;
}

void discard_storage(gc_address start, size_t size)
{
    fallocate(self.fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
              (off_t)(SLOTS_SIZE + arena_offset(start)), (off_t)size);
}

void replace_storage(gc_address start, size_t size, char *pages)
{
    /* Neither call leaves a gap, in which a copy that is still running would crash.
     * Older UCX replaces libc's mremap with one that drops the new address. */
    char *place = storage_at(NULL, arena_offset(start));
    long flags = MREMAP_MAYMOVE | MREMAP_FIXED;
    void *result = pages ? (void *)syscall(SYS_mremap, pages, 0L, size, flags, place)
                         : mmap(place, size, PROT_READ | PROT_WRITE,
                                MAP_SHARED | MAP_FIXED | MAP_NORESERVE, self.fd, place - self.file);
    if (result == MAP_FAILED) {
        refuse(OPERATING_SYSTEM, "cannot remap storage: %m");
        abort();
    }
    madvise(place, size, MADV_DONTDUMP);
    madvise(place, size, MADV_DONTFORK);
}

gc_result new_export(struct export *export, uint32_t type)
{
    if (spare_count == 0 && slots_used == SLOT_COUNT) release_unclaimed();
    if (spare_count == 0 && slots_used == SLOT_COUNT)
        return refuse(GC_OUT_OF_MEMORY, "too many allocations and events are exported");
    uint32_t slot = spare_count ? spare_slots[--spare_count] : slots_used++;
    *export = (struct export){self.nonce, new_id(), self.pid, self.fd, slot, type};
    slot_at(NULL, slot)->id = export->id;
    return GC_SUCCESS;
}

void recycle_slot(uint32_t slot)
{
    spare_slots = make_room(spare_slots, &spare_capacity, spare_count, sizeof(slot));
    spare_slots[spare_count++] = slot;
}

/* Opens the exporter's file, and no other that has its number by now: closing a second
 * descriptor of a file would drop this process's locks on it. */
static gc_result open_peer_file(const struct export *export, int *fd)
{
    char path[64];
    struct stat status;
    uint64_t nonce = 0;
    bool known = export->pid == self.pid;
    for (struct peer *peer = peers; peer; peer = peer->next)
        known |= peer->pid == export->pid && is_peer_alive(peer);
    if (known) return GC_INVALID_HANDLE;

    snprintf(path, sizeof(path), "/proc/%d/fd/%d", export->pid, export->fd);
    int missing = stat(path, &status);
    if (missing ? errno == ENOENT : (size_t)status.st_size != FILE_SIZE) return GC_INVALID_HANDLE;
    if ((*fd = open(path, O_RDWR | O_CLOEXEC)) < 0)
        return refuse(OPERATING_SYSTEM, "cannot open %s: %m", path);
    if (pread(*fd, &nonce, sizeof(nonce), 0) > 0 && nonce == export->nonce) return GC_SUCCESS;
    close(*fd);
    return GC_INVALID_HANDLE;
}

gc_result attach_peer(const struct export *export, uint32_t type, struct peer **attached)
{
    if (export->type != type || export->slot == OWNER_SLOT || export->slot >= SLOT_COUNT)
        return GC_INVALID_VALUE;
    if (export->nonce == self.nonce) return GC_INVALID_CONTEXT;
    struct peer *peer = peers;
    while (peer != NULL && peer->nonce != export->nonce) peer = peer->next;
    if (peer == NULL) {
        int fd = -1;
        TRY(open_peer_file(export, &fd));
        char *file = map_file(fd);
        if (file == NULL) {
            refuse(GC_OUT_OF_MEMORY, "cannot map a peer's memory: %m");
            close(fd);
            return GC_OUT_OF_MEMORY;
        }
        peer = allocate(sizeof(*peer));
        *peer = (struct peer){
            .nonce = export->nonce, .pid = export->pid, .fd = fd, .file = file, .next = peers};
        peers = peer;
    }
    peer->references++;
    if (!is_peer_alive(peer)) {
        detach_peer(peer);
        return GC_INVALID_HANDLE;
    }
    *attached = peer;
    return GC_SUCCESS;
}

void retain_peer(struct peer *peer)
{
    peer->references++;
}

void detach_peer(struct peer *peer)
{
    if (--peer->references > 0) return;
    struct peer **link = &peers;
    while (*link != peer) link = &(*link)->next;
    *link = peer->next;
    munmap(peer->file, FILE_SIZE);
    close(peer->fd);
    for (int device = 0; device < MAX_DEVICES; device++) free(peer->mappings[device].items);
    free(peer);
}

bool is_peer_alive(const struct peer *peer)
{
    return is_locked_by_another(peer->fd, OWNER_SLOT);
}

void claim_slot(const struct peer *peer, uint32_t slot, bool claimed)
{
    set_lock(peer->fd, slot, claimed ? F_RDLCK : F_UNLCK);
}

bool is_slot_claimed(uint32_t slot)
{
    return is_locked_by_another(self.fd, slot);
}
