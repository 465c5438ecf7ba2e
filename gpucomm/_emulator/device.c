/* Settings, and the devices that this process sees. */
#include "emulator.h"

#include <ctype.h>
#include <errno.h>
#include <stdio.h>

struct settings settings = {.devices = 2, .memory_mib = 16384};
int device_count;
int physical_device[MAX_DEVICES];

static gc_result read_setting(const char *name, uint64_t least, uint64_t most, uint64_t *value)
{
    const char *text = getenv(name);
    char *end;
    if (text == NULL || *text == '\0') return GC_SUCCESS;
    errno = 0;
    unsigned long long number = strtoull(text, &end, 10);
    if (!isdigit((unsigned char)*text) || *end || errno || number < least || number > most)
        return refuse(GC_INVALID_VALUE, "%s='%s' is not a whole number from %llu to %llu", name,
                      text, (unsigned long long)least, (unsigned long long)most);
    *value = number;
    return GC_SUCCESS;
}

/* The device's number comes first, so that a short prefix tells devices apart. */
static gc_uuid uuid_of(int physical)
{
    gc_uuid uuid;
    memcpy(uuid.bytes, "?gpucomm-emulate", sizeof(uuid.bytes));
    uuid.bytes[0] = (char)(0xe0 + physical);
    return uuid;
}

/* The device that an item of CUDA_VISIBLE_DEVICES names, by number or by UUID prefix; else -1. */
static int parse_visible(const char *item, size_t length)
{
    int found = -1;
    for (int physical = 0; physical < (int)settings.devices; physical++) {
        char number[16], name[48] = "GPU";
        gc_uuid uuid = uuid_of(physical);
        for (int i = 0; i < 16; i++) {
            bool dash = i == 0 || i == 4 || i == 6 || i == 8 || i == 10;
            sprintf(name + strlen(name), "%s%02x", dash ? "-" : "", (unsigned char)uuid.bytes[i]);
        }
        bool numbered = (size_t)sprintf(number, "%d", physical) == length &&
                        strncmp(item, number, length) == 0;
        if (numbered || (length > 4 && strncmp(item, name, length) == 0)) {
            if (found >= 0) return -1;
            found = physical;
        }
    }
    return found;
}

gc_result find_devices(void)
{
    TRY(read_setting("GPUCOMM_EMULATOR_DEVICES", 0, MAX_DEVICES, &settings.devices));
    TRY(read_setting("GPUCOMM_EMULATOR_MEMORY_MIB", 1, 131072, &settings.memory_mib));
    TRY(read_setting("GPUCOMM_EMULATOR_DELAY_US", 0, 10000000, &settings.delay_us));
    TRY(read_setting("GPUCOMM_EMULATOR_SEED", 0, UINT64_MAX, &settings.seed));

    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    int count = 0;
    if (visible == NULL)
        for (; count < (int)settings.devices; count++) physical_device[count] = count;
    /* As in CUDA, the list ends at the first item that names no device. */
    for (unsigned seen = 0; visible != NULL;) {
        visible += strspn(visible, " ");
        int physical = parse_visible(visible, strcspn(visible, ", "));
        if (physical < 0) break;
        if (seen & 1u << physical) return GC_INVALID_DEVICE;
        seen |= 1u << physical;
        physical_device[count++] = physical;
        visible = strchr(visible, ',');
        if (visible != NULL) visible++;
    }
    device_count = count;
    return count ? GC_SUCCESS : GC_NO_DEVICE;
}

gc_result check_device(gc_device device)
{
    return device >= 0 && device < device_count ? GC_SUCCESS : GC_INVALID_DEVICE;
}

gc_result cuDeviceGetCount(int *count)
{
    ENTER(cuDeviceGetCount, STARTED);
    if (count == NULL) return GC_INVALID_VALUE;
    *count = device_count;
    return GC_SUCCESS;
}

gc_result cuDeviceGet(gc_device *device, int ordinal)
{
    ENTER(cuDeviceGet, STARTED);
    if (device == NULL) return GC_INVALID_VALUE;
    TRY(check_device(ordinal));
    *device = ordinal;
    return GC_SUCCESS;
}

gc_result cuDeviceGetName(char *name, int length, gc_device device)
{
    ENTER(cuDeviceGetName, STARTED);
    if (name == NULL || length <= 0) return GC_INVALID_VALUE;
    TRY(check_device(device));
    snprintf(name, (size_t)length, "gpucomm emulated GPU %d", physical_device[device]);
    return GC_SUCCESS;
}

gc_result cuDeviceGetUuid_v2(gc_uuid *uuid, gc_device device)
{
    ENTER(cuDeviceGetUuid_v2, STARTED);
    if (uuid == NULL) return GC_INVALID_VALUE;
    TRY(check_device(device));
    *uuid = uuid_of(physical_device[device]);
    return GC_SUCCESS;
}

gc_result cuDeviceTotalMem_v2(size_t *size, gc_device device)
{
    ENTER(cuDeviceTotalMem_v2, STARTED);
    if (size == NULL) return GC_INVALID_VALUE;
    TRY(check_device(device));
    *size = settings.memory_mib << 20;
    return GC_SUCCESS;
}

gc_result cuDeviceGetAttribute(int *value, int attribute, gc_device device)
{
    ENTER(cuDeviceGetAttribute, STARTED);
    if (value == NULL) return GC_INVALID_VALUE;
    TRY(check_device(device));
    switch (attribute) {
    case GC_DEVICE_MULTIPROCESSORS:
        *value = 28;
        return GC_SUCCESS;
    case GC_DEVICE_CAPABILITY_MAJOR:
        *value = 8;
        return GC_SUCCESS;
    case GC_DEVICE_CAPABILITY_MINOR:
        *value = 0;
        return GC_SUCCESS;
    case GC_DEVICE_UNIFIED_ADDRESSING:
    case GC_DEVICE_IPC_EVENTS:
    case DEVICE_MANAGED_MEMORY:
    case DEVICE_VMM:
    case DEVICE_POOLS:
        *value = 1;
        return GC_SUCCESS;
    default:
        return refuse(GC_INVALID_VALUE, "attribute %d is not emulated", attribute);
    }
}

gc_result cuDeviceCanAccessPeer(int *can, gc_device device, gc_device peer)
{
    ENTER(cuDeviceCanAccessPeer, STARTED);
    if (can == NULL) return GC_INVALID_VALUE;
    TRY(check_device(device));
    TRY(check_device(peer));
    *can = device != peer;
    return GC_SUCCESS;
}
