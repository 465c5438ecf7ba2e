/* What the emulator exports: gpucomm's driver entries, the further ones that programs and tests
 * use to make memory and streams, and the emulator's own controls. */
#ifndef GPUCOMM_EMULATOR_API_H
#define GPUCOMM_EMULATOR_API_H

#include "gpucomm/driver.h"

/* In the form of GC_DRIVER_CONSTANTS. Names have no prefix, so that driver.h can grow. */
#define EMULATOR_CONSTANTS(X) \
    X(NOT_PERMITTED, CUDA_ERROR_NOT_PERMITTED, 800) \
    X(INVALID_PTX, CUDA_ERROR_INVALID_PTX, 218) \
    X(UNSUPPORTED_PTX_VERSION, CUDA_ERROR_UNSUPPORTED_PTX_VERSION, 222) \
    X(JIT_DISABLED, CUDA_ERROR_JIT_COMPILATION_DISABLED, 223) \
    X(OPERATING_SYSTEM, CUDA_ERROR_OPERATING_SYSTEM, 304) \
    X(ILLEGAL_STATE, CUDA_ERROR_ILLEGAL_STATE, 401) \
    X(NOT_FOUND, CUDA_ERROR_NOT_FOUND, 500) \
    X(ILLEGAL_ADDRESS, CUDA_ERROR_ILLEGAL_ADDRESS, 700) \
    X(LAUNCH_TIMEOUT, CUDA_ERROR_LAUNCH_TIMEOUT, 702) \
    X(ALREADY_REGISTERED, CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED, 712) \
    X(NOT_REGISTERED, CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED, 713) \
    X(HARDWARE_STACK_ERROR, CUDA_ERROR_HARDWARE_STACK_ERROR, 714) \
    X(MISALIGNED_ADDRESS, CUDA_ERROR_MISALIGNED_ADDRESS, 716) \
    X(LAUNCH_FAILED, CUDA_ERROR_LAUNCH_FAILED, 719) \
    X(CAPTURE_UNSUPPORTED, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, 900) \
    X(CAPTURE_INVALIDATED, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, 901) \
    X(CAPTURE_ISOLATION, CUDA_ERROR_STREAM_CAPTURE_ISOLATION, 905) \
    X(CAPTURED_EVENT, CUDA_ERROR_CAPTURED_EVENT, 907) \
    X(CAPTURE_WRONG_THREAD, CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD, 908) \
    X(CAPTURE_MODE_GLOBAL, CU_STREAM_CAPTURE_MODE_GLOBAL, 0) \
    X(CAPTURE_NONE, CU_STREAM_CAPTURE_STATUS_NONE, 0) \
    X(CAPTURE_ACTIVE, CU_STREAM_CAPTURE_STATUS_ACTIVE, 1) \
    X(CAPTURE_BROKEN, CU_STREAM_CAPTURE_STATUS_INVALIDATED, 2) \
    X(POINTER_DEVICE_ADDRESS, CU_POINTER_ATTRIBUTE_DEVICE_POINTER, 3) \
    X(POINTER_HOST_ADDRESS, CU_POINTER_ATTRIBUTE_HOST_POINTER, 4) \
    X(POINTER_IPC_CAPABLE, CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE, 10) \
    X(ATTACH_HOST, CU_MEM_ATTACH_HOST, 2) \
    X(ACCESS_READ, CU_MEM_ACCESS_FLAGS_PROT_READ, 1) \
    X(DEVICE_MANAGED_MEMORY, CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY, 83) \
    X(DEVICE_VMM, CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, 102) \
    X(DEVICE_POOLS, CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED, 115)

enum { EMULATOR_CONSTANTS(GC_DECLARE_CONSTANT) };

typedef struct graph *graph_handle;
typedef void (*host_function)(void *argument);

/* In the form of GC_DRIVER_ENTRIES, without fields or capabilities. */
#define EMULATOR_ENTRIES(X) \
    X(, cuDevicePrimaryCtxRelease_v2, , (gc_device device)) \
    X(, cuDevicePrimaryCtxReset_v2, , (gc_device device)) \
    X(, cuCtxCreate_v2, , (gc_context *context, unsigned flags, gc_device device)) \
    X(, cuCtxDestroy_v2, , (gc_context context)) \
    X(, cuCtxSetCurrent, , (gc_context context)) \
    X(, cuLaunchHostFunc, , (gc_stream stream, host_function function, void *argument)) \
    X(, cuStreamBeginCapture_v2, , (gc_stream stream, int mode)) \
    X(, cuStreamEndCapture, , (gc_stream stream, graph_handle *graph)) \
    X(, cuGraphDestroy, , (graph_handle graph)) \
    X(, cuMemAllocManaged, , (gc_address *address, size_t size, unsigned flags)) \
    X(, cuMemAllocAsync, , (gc_address *address, size_t size, gc_stream stream)) \
    X(, cuMemFreeAsync, , (gc_address address, gc_stream stream)) \
    X(, cuPointerGetAttribute, , (void *value, int attribute, gc_address address)) \
    X(, cuMemcpy, , (gc_address target, gc_address source, size_t size)) \
    X(, cuMemcpyAsync, , (gc_address target, gc_address source, size_t size, gc_stream stream)) \
    X(, cuMemcpyHtoD_v2, , (gc_address target, const void *source, size_t size)) \
    X(, cuMemcpyDtoH_v2, , (void *target, gc_address source, size_t size)) \
    X(, cuMemcpyDtoD_v2, , (gc_address target, gc_address source, size_t size)) \
    X(, cuMemsetD8_v2, , (gc_address target, unsigned char value, size_t size))

#define ALL_ENTRIES(X) GC_DRIVER_ENTRIES(X) EMULATOR_ENTRIES(X)

/* With these in scope, the compiler checks each definition against its list. */
#define DECLARE_ENTRY(field, symbol, capability, parameters) gc_result symbol parameters;
ALL_ENTRIES(DECLARE_ENTRY)

/* The name of counter `index` and its value; NULL past the last. */
const char *gpucomm_emulator_counter(int index, long long *value);
/* Zeroes the running totals. Gauges keep their values. */
void gpucomm_emulator_reset_counters(void);
/* Adds faults, written as in GPUCOMM_EMULATOR_FAULTS. */
gc_result gpucomm_emulator_inject(const char *faults);
/* Removes every fault, and a sticky error too. */
void gpucomm_emulator_clear_faults(void);

/* A host function that stands in for a slow kernel: returns once `released` is set, or sets
 * `timed_out` after `limit_ns`. */
typedef struct { uint32_t released, timed_out; uint64_t limit_ns; } gpucomm_emulator_latch;
void gpucomm_emulator_await_latch(void *latch);

#endif
