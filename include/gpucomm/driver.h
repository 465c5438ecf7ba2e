/* The CUDA driver as gpucomm sees it: one list of entries, and the table made from it.
 * Any library that exports the required symbols is a backend. No CUDA header is needed. */
#ifndef GPUCOMM_DRIVER_H
#define GPUCOMM_DRIVER_H

#include <stddef.h>
#include <stdint.h>

typedef int gc_result;
typedef int gc_device;
typedef unsigned long long gc_address;
typedef struct gc_context_st *gc_context;
typedef struct gc_stream_st *gc_stream;
typedef struct gc_event_st *gc_event;
typedef struct gc_link_st *gc_link;
typedef struct gc_module_st *gc_module;
typedef struct gc_function_st *gc_function;
typedef struct { char bytes[16]; } gc_uuid;
typedef struct { char bytes[64]; } gc_ipc_memory;
typedef struct { char bytes[64]; } gc_ipc_event;
typedef unsigned long long gc_vmm_handle;
typedef struct { int type, id; } gc_location;
typedef struct { gc_location location; int flags; } gc_access;
typedef struct {
    int type, handle_types;
    gc_location location;
    void *unused;
    unsigned char flags[8];
} gc_vmm_properties;

/* `type` says which of `host`, `device` and `array` is read. */
typedef struct {
    size_t x, y;
    int type;
    void *host;
    gc_address device;
    void *array;
    size_t pitch;
} gc_rows;
typedef struct { gc_rows source, target; size_t width, height; } gc_copy_2d;

/* X(our name, cuda.h's name, value) */
#define GC_DRIVER_CONSTANTS(X) \
    X(GC_SUCCESS, CUDA_SUCCESS, 0) \
    X(GC_INVALID_VALUE, CUDA_ERROR_INVALID_VALUE, 1) \
    X(GC_OUT_OF_MEMORY, CUDA_ERROR_OUT_OF_MEMORY, 2) \
    X(GC_NOT_INITIALIZED, CUDA_ERROR_NOT_INITIALIZED, 3) \
    X(GC_DEINITIALIZED, CUDA_ERROR_DEINITIALIZED, 4) \
    X(GC_STUB_LIBRARY, CUDA_ERROR_STUB_LIBRARY, 34) \
    X(GC_NO_DEVICE, CUDA_ERROR_NO_DEVICE, 100) \
    X(GC_INVALID_DEVICE, CUDA_ERROR_INVALID_DEVICE, 101) \
    X(GC_INVALID_CONTEXT, CUDA_ERROR_INVALID_CONTEXT, 201) \
    X(GC_ALREADY_MAPPED, CUDA_ERROR_ALREADY_MAPPED, 208) \
    X(GC_INVALID_HANDLE, CUDA_ERROR_INVALID_HANDLE, 400) \
    X(GC_NOT_READY, CUDA_ERROR_NOT_READY, 600) \
    X(GC_CONTEXT_IS_DESTROYED, CUDA_ERROR_CONTEXT_IS_DESTROYED, 709) \
    X(GC_NOT_SUPPORTED, CUDA_ERROR_NOT_SUPPORTED, 801) \
    X(GC_SYSTEM_DRIVER_MISMATCH, CUDA_ERROR_SYSTEM_DRIVER_MISMATCH, 803) \
    X(GC_CAPTURE_IMPLICIT, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, 906) \
    X(GC_POINTER_CONTEXT, CU_POINTER_ATTRIBUTE_CONTEXT, 1) \
    X(GC_POINTER_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, 2) \
    X(GC_POINTER_BUFFER_ID, CU_POINTER_ATTRIBUTE_BUFFER_ID, 7) \
    X(GC_POINTER_IS_MANAGED, CU_POINTER_ATTRIBUTE_IS_MANAGED, 8) \
    X(GC_POINTER_DEVICE_ORDINAL, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, 9) \
    X(GC_POINTER_RANGE_START, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, 11) \
    X(GC_POINTER_RANGE_SIZE, CU_POINTER_ATTRIBUTE_RANGE_SIZE, 12) \
    X(GC_POINTER_HANDLE_TYPES, CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES, 14) \
    X(GC_POINTER_MEMPOOL_HANDLE, CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE, 17) \
    X(GC_POINTER_MAPPING_BASE, CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR, 19) \
    X(GC_POINTER_BLOCK_ID, CU_POINTER_ATTRIBUTE_MEMORY_BLOCK_ID, 20) \
    X(GC_MEMORY_TYPE_HOST, CU_MEMORYTYPE_HOST, 1) \
    X(GC_MEMORY_TYPE_DEVICE, CU_MEMORYTYPE_DEVICE, 2) \
    X(GC_MEMORY_TYPE_UNIFIED, CU_MEMORYTYPE_UNIFIED, 4) \
    X(GC_JIT_INPUT_PTX, CU_JIT_INPUT_PTX, 1) \
    X(GC_JIT_ERROR_LOG, CU_JIT_ERROR_LOG_BUFFER, 5) \
    X(GC_JIT_ERROR_LOG_SIZE, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES, 6) \
    X(GC_DEVICE_MULTIPROCESSORS, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 16) \
    X(GC_DEVICE_UNIFIED_ADDRESSING, CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING, 41) \
    X(GC_DEVICE_CAPABILITY_MAJOR, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 75) \
    X(GC_DEVICE_CAPABILITY_MINOR, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, 76) \
    X(GC_DEVICE_IPC_EVENTS, CU_DEVICE_ATTRIBUTE_IPC_EVENT_SUPPORTED, 125) \
    X(GC_STREAM_NON_BLOCKING, CU_STREAM_NON_BLOCKING, 1) \
    X(GC_CAPTURE_MODE_RELAXED, CU_STREAM_CAPTURE_MODE_RELAXED, 2) \
    X(GC_EVENT_DISABLE_TIMING, CU_EVENT_DISABLE_TIMING, 2) \
    X(GC_EVENT_INTERPROCESS, CU_EVENT_INTERPROCESS, 4) \
    X(GC_HOST_REGISTER_PORTABLE, CU_MEMHOSTREGISTER_PORTABLE, 1) \
    X(GC_ATTACH_GLOBAL, CU_MEM_ATTACH_GLOBAL, 1) \
    X(GC_ALLOCATION_PINNED, CU_MEM_ALLOCATION_TYPE_PINNED, 1) \
    X(GC_LOCATION_DEVICE, CU_MEM_LOCATION_TYPE_DEVICE, 1) \
    X(GC_ACCESS_READ_WRITE, CU_MEM_ACCESS_FLAGS_PROT_READWRITE, 3) \
    X(GC_HANDLE_DESCRIPTOR, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 1) \
    X(GC_HANDLE_FABRIC, CU_MEM_HANDLE_TYPE_FABRIC, 8) \
    X(GC_IPC_LAZY_PEER_ACCESS, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS, 1)

#define GC_DECLARE_CONSTANT(name, cuda_name, value) name = value,
enum { GC_DRIVER_CONSTANTS(GC_DECLARE_CONSTANT) };

/* Both resolve through the calling thread's context. */
#define GC_STREAM_LEGACY ((gc_stream)1)
#define GC_STREAM_PER_THREAD ((gc_stream)2)

/* X(field, exact symbol, capability, parameters). Every entry returns gc_result.
 * An entry whose capability is GC_REQUIRED must exist; the others may be NULL.
 *
 * The suffixes matter. Without _v2 the memory calls are the 32-bit ABI and the others an
 * older revision; with it, cuCtxGetDevice, cuCtxSynchronize and cuStreamGetCtx take more
 * arguments. cuGetProcAddress is avoided because it picks signatures by version. */
#define GC_REQUIRED ""
#define GC_DRIVER_ENTRIES(X) \
    X(init, cuInit, GC_REQUIRED, (unsigned flags)) \
    X(driver_version, cuDriverGetVersion, GC_REQUIRED, (int *version)) \
    X(error_name, cuGetErrorName, GC_REQUIRED, (gc_result code, const char **name)) \
    X(error_string, cuGetErrorString, GC_REQUIRED, (gc_result code, const char **text)) \
    X(device_count, cuDeviceGetCount, GC_REQUIRED, (int *count)) \
    X(device_get, cuDeviceGet, GC_REQUIRED, (gc_device *device, int ordinal)) \
    X(device_name, cuDeviceGetName, GC_REQUIRED, (char *name, int length, gc_device device)) \
    X(device_uuid, cuDeviceGetUuid_v2, GC_REQUIRED, (gc_uuid *uuid, gc_device device)) \
    X(device_total_memory, cuDeviceTotalMem_v2, GC_REQUIRED, (size_t *size, gc_device device)) \
    X(device_attribute, cuDeviceGetAttribute, GC_REQUIRED, \
      (int *value, int attribute, gc_device device)) \
    X(can_access_peer, cuDeviceCanAccessPeer, GC_REQUIRED, \
      (int *can, gc_device device, gc_device peer)) \
    X(primary_retain, cuDevicePrimaryCtxRetain, GC_REQUIRED, \
      (gc_context *context, gc_device device)) \
    X(primary_state, cuDevicePrimaryCtxGetState, GC_REQUIRED, \
      (gc_device device, unsigned *flags, int *active)) \
    X(context_current, cuCtxGetCurrent, GC_REQUIRED, (gc_context *context)) \
    X(context_push, cuCtxPushCurrent_v2, GC_REQUIRED, (gc_context context)) \
    X(context_pop, cuCtxPopCurrent_v2, GC_REQUIRED, (gc_context *context)) \
    X(context_device, cuCtxGetDevice, GC_REQUIRED, (gc_device *device)) \
    X(context_synchronize, cuCtxSynchronize, GC_REQUIRED, (void)) \
    X(context_id, cuCtxGetId, "context_ids", (gc_context context, unsigned long long *id)) \
    X(stream_create, cuStreamCreate, GC_REQUIRED, (gc_stream *stream, unsigned flags)) \
    X(stream_destroy, cuStreamDestroy_v2, GC_REQUIRED, (gc_stream stream)) \
    X(stream_query, cuStreamQuery, GC_REQUIRED, (gc_stream stream)) \
    X(stream_synchronize, cuStreamSynchronize, GC_REQUIRED, (gc_stream stream)) \
    X(stream_wait_event, cuStreamWaitEvent, GC_REQUIRED, \
      (gc_stream stream, gc_event event, unsigned flags)) \
    X(stream_context, cuStreamGetCtx, GC_REQUIRED, (gc_stream stream, gc_context *context)) \
    X(stream_is_capturing, cuStreamIsCapturing, GC_REQUIRED, (gc_stream stream, int *status)) \
    X(exchange_capture_mode, cuThreadExchangeStreamCaptureMode, GC_REQUIRED, (int *mode)) \
    X(event_create, cuEventCreate, GC_REQUIRED, (gc_event *event, unsigned flags)) \
    X(event_destroy, cuEventDestroy_v2, GC_REQUIRED, (gc_event event)) \
    X(event_record, cuEventRecord, GC_REQUIRED, (gc_event event, gc_stream stream)) \
    X(event_query, cuEventQuery, GC_REQUIRED, (gc_event event)) \
    X(event_synchronize, cuEventSynchronize, GC_REQUIRED, (gc_event event)) \
    X(copy_to_device, cuMemcpyHtoDAsync_v2, GC_REQUIRED, \
      (gc_address target, const void *source, size_t size, gc_stream stream)) \
    X(copy_to_host, cuMemcpyDtoHAsync_v2, GC_REQUIRED, \
      (void *target, gc_address source, size_t size, gc_stream stream)) \
    X(copy_on_device, cuMemcpyDtoDAsync_v2, GC_REQUIRED, \
      (gc_address target, gc_address source, size_t size, gc_stream stream)) \
    X(copy_from_peer, cuMemcpyPeerAsync, GC_REQUIRED, \
      (gc_address target, gc_context target_context, gc_address source, \
       gc_context source_context, size_t size, gc_stream stream)) \
    X(copy_2d, cuMemcpy2DAsync_v2, "copies_2d", (const gc_copy_2d *copy, gc_stream stream)) \
    X(fill_bytes, cuMemsetD8Async, GC_REQUIRED, \
      (gc_address target, unsigned char value, size_t size, gc_stream stream)) \
    X(device_alloc, cuMemAlloc_v2, GC_REQUIRED, (gc_address *address, size_t size)) \
    X(device_free, cuMemFree_v2, GC_REQUIRED, (gc_address address)) \
    X(memory_info, cuMemGetInfo_v2, GC_REQUIRED, (size_t *available, size_t *total)) \
    X(pinned_alloc, cuMemHostAlloc, GC_REQUIRED, (void **address, size_t size, unsigned flags)) \
    X(pinned_free, cuMemFreeHost, GC_REQUIRED, (void *address)) \
    X(host_register, cuMemHostRegister_v2, GC_REQUIRED, \
      (void *address, size_t size, unsigned flags)) \
    X(host_unregister, cuMemHostUnregister, GC_REQUIRED, (void *address)) \
    X(pointer_attributes, cuPointerGetAttributes, GC_REQUIRED, \
      (unsigned count, int *attributes, void **values, gc_address address)) \
    X(link_create, cuLinkCreate_v2, "kernels", \
      (unsigned count, int *options, void **values, gc_link *link)) \
    X(link_add, cuLinkAddData_v2, "kernels", \
      (gc_link link, int type, void *data, size_t size, const char *name, unsigned count, \
       int *options, void **values)) \
    X(link_complete, cuLinkComplete, "kernels", (gc_link link, void **image, size_t *size)) \
    X(link_destroy, cuLinkDestroy, "kernels", (gc_link link)) \
    X(module_load, cuModuleLoadData, "kernels", (gc_module *module, const void *image)) \
    X(module_unload, cuModuleUnload, "kernels", (gc_module module)) \
    X(module_function, cuModuleGetFunction, "kernels", \
      (gc_function *function, gc_module module, const char *name)) \
    X(launch, cuLaunchKernel, "kernels", \
      (gc_function function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x, \
       unsigned block_y, unsigned block_z, unsigned shared_bytes, gc_stream stream, \
       void **parameters, void **extra)) \
    X(ipc_export_memory, cuIpcGetMemHandle, "ipc_memory", \
      (gc_ipc_memory *handle, gc_address base)) \
    X(ipc_open_memory, cuIpcOpenMemHandle_v2, "ipc_memory", \
      (gc_address *base, gc_ipc_memory handle, unsigned flags)) \
    X(ipc_close_memory, cuIpcCloseMemHandle, "ipc_memory", (gc_address base)) \
    X(address_range, cuMemGetAddressRange_v2, "vmm", \
      (gc_address *base, size_t *size, gc_address address)) \
    X(vmm_granularity, cuMemGetAllocationGranularity, "vmm", \
      (size_t *granularity, const gc_vmm_properties *properties, int option)) \
    X(vmm_create, cuMemCreate, "vmm", \
      (gc_vmm_handle *handle, size_t size, const gc_vmm_properties *properties, \
       unsigned long long flags)) \
    X(vmm_retain, cuMemRetainAllocationHandle, "vmm", (gc_vmm_handle *handle, void *address)) \
    X(vmm_release, cuMemRelease, "vmm", (gc_vmm_handle handle)) \
    X(vmm_export, cuMemExportToShareableHandle, "vmm", \
      (void *shareable, gc_vmm_handle handle, int type, unsigned long long flags)) \
    X(vmm_import, cuMemImportFromShareableHandle, "vmm", \
      (gc_vmm_handle *handle, void *shareable, int type)) \
    X(vmm_reserve, cuMemAddressReserve, "vmm", \
      (gc_address *address, size_t size, size_t alignment, gc_address hint, \
       unsigned long long flags)) \
    X(vmm_unreserve, cuMemAddressFree, "vmm", (gc_address address, size_t size)) \
    X(vmm_map, cuMemMap, "vmm", \
      (gc_address address, size_t size, size_t offset, gc_vmm_handle handle, \
       unsigned long long flags)) \
    X(vmm_unmap, cuMemUnmap, "vmm", (gc_address address, size_t size)) \
    X(vmm_set_access, cuMemSetAccess, "vmm", \
      (gc_address address, size_t size, const gc_access *access, size_t count)) \
    X(ipc_export_event, cuIpcGetEventHandle, "ipc_events", \
      (gc_ipc_event *handle, gc_event event)) \
    X(ipc_open_event, cuIpcOpenEventHandle, "ipc_events", (gc_event *event, gc_ipc_event handle))

#define GC_DECLARE_FIELD(field, symbol, capability, parameters) gc_result (*field) parameters;
typedef struct { GC_DRIVER_ENTRIES(GC_DECLARE_FIELD) } gc_driver;

/* What the loader needs to know of each entry. */
typedef struct { const char *symbol; const char *capability; size_t offset; } gc_driver_entry;

#define GC_DESCRIBE_ENTRY(field, symbol, capability, parameters) \
    {#symbol, capability, offsetof(gc_driver, field)},

/* Ends with an entry whose symbol is NULL. */
static inline const gc_driver_entry *gc_driver_entries(void)
{
    static const gc_driver_entry entries[] = {GC_DRIVER_ENTRIES(GC_DESCRIBE_ENTRY) {NULL, NULL, 0}};
    return entries;
}

#endif
