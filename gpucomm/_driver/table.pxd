cdef extern from "gpucomm/driver.h" nogil:
    ctypedef int gc_result
    ctypedef int gc_device
    ctypedef unsigned long long gc_address
    cdef struct gc_context_st
    cdef struct gc_stream_st
    cdef struct gc_event_st
    cdef struct gc_link_st
    cdef struct gc_module_st
    cdef struct gc_function_st
    ctypedef gc_context_st *gc_context
    ctypedef gc_stream_st *gc_stream
    ctypedef gc_event_st *gc_event
    ctypedef gc_link_st *gc_link
    ctypedef gc_module_st *gc_module
    ctypedef gc_function_st *gc_function
    ctypedef struct gc_uuid:
        char bytes[16]
    ctypedef struct gc_ipc_memory:
        char bytes[64]
    ctypedef struct gc_ipc_event:
        char bytes[64]
    ctypedef unsigned long long gc_vmm_handle
    ctypedef struct gc_location:
        int type, id
    ctypedef struct gc_access:
        gc_location location
        int flags
    ctypedef struct gc_vmm_properties:
        int type, handle_types
        gc_location location
    ctypedef struct gc_rows:
        int type
        void *host
        gc_address device
        size_t pitch
    ctypedef struct gc_copy_2d:
        gc_rows source, target
        size_t width, height

    gc_stream GC_STREAM_LEGACY
    gc_stream GC_STREAM_PER_THREAD

    enum:
        GC_SUCCESS
        GC_INVALID_VALUE
        GC_OUT_OF_MEMORY
        GC_NOT_INITIALIZED
        GC_DEINITIALIZED
        GC_STUB_LIBRARY
        GC_NO_DEVICE
        GC_INVALID_DEVICE
        GC_ALREADY_MAPPED
        GC_NOT_READY
        GC_CONTEXT_IS_DESTROYED
        GC_NOT_SUPPORTED
        GC_SYSTEM_DRIVER_MISMATCH
        GC_CAPTURE_IMPLICIT
        GC_POINTER_CONTEXT
        GC_POINTER_MEMORY_TYPE
        GC_POINTER_BUFFER_ID
        GC_POINTER_IS_MANAGED
        GC_POINTER_DEVICE_ORDINAL
        GC_POINTER_RANGE_START
        GC_POINTER_RANGE_SIZE
        GC_POINTER_HANDLE_TYPES
        GC_POINTER_MEMPOOL_HANDLE
        GC_POINTER_MAPPING_BASE
        GC_POINTER_BLOCK_ID
        GC_MEMORY_TYPE_HOST
        GC_MEMORY_TYPE_DEVICE
        GC_MEMORY_TYPE_UNIFIED
        GC_JIT_INPUT_PTX
        GC_JIT_ERROR_LOG
        GC_JIT_ERROR_LOG_SIZE
        GC_DEVICE_MULTIPROCESSORS
        GC_DEVICE_CAPABILITY_MAJOR
        GC_DEVICE_CAPABILITY_MINOR
        GC_STREAM_NON_BLOCKING
        GC_CAPTURE_MODE_RELAXED
        GC_EVENT_DISABLE_TIMING
        GC_EVENT_INTERPROCESS
        GC_HOST_REGISTER_PORTABLE
        GC_ALLOCATION_PINNED
        GC_LOCATION_DEVICE
        GC_ACCESS_READ_WRITE
        GC_HANDLE_DESCRIPTOR
        GC_HANDLE_FABRIC
        GC_IPC_LAZY_PEER_ACCESS

    ctypedef struct gc_driver:
        gc_result (*init)(unsigned) noexcept nogil
        gc_result (*driver_version)(int *) noexcept nogil
        gc_result (*error_name)(gc_result, const char **) noexcept nogil
        gc_result (*error_string)(gc_result, const char **) noexcept nogil
        gc_result (*device_count)(int *) noexcept nogil
        gc_result (*device_get)(gc_device *, int) noexcept nogil
        gc_result (*device_name)(char *, int, gc_device) noexcept nogil
        gc_result (*device_uuid)(gc_uuid *, gc_device) noexcept nogil
        gc_result (*device_total_memory)(size_t *, gc_device) noexcept nogil
        gc_result (*memory_info)(size_t *, size_t *) noexcept nogil
        gc_result (*device_attribute)(int *, int, gc_device) noexcept nogil
        gc_result (*can_access_peer)(int *, gc_device, gc_device) noexcept nogil
        gc_result (*primary_retain)(gc_context *, gc_device) noexcept nogil
        gc_result (*primary_state)(gc_device, unsigned *, int *) noexcept nogil
        gc_result (*context_current)(gc_context *) noexcept nogil
        gc_result (*context_push)(gc_context) noexcept nogil
        gc_result (*context_pop)(gc_context *) noexcept nogil
        gc_result (*context_device)(gc_device *) noexcept nogil
        gc_result (*context_synchronize)() noexcept nogil
        gc_result (*context_id)(gc_context, unsigned long long *) noexcept nogil
        gc_result (*stream_create)(gc_stream *, unsigned) noexcept nogil
        gc_result (*stream_destroy)(gc_stream) noexcept nogil
        gc_result (*stream_query)(gc_stream) noexcept nogil
        gc_result (*stream_synchronize)(gc_stream) noexcept nogil
        gc_result (*stream_wait_event)(gc_stream, gc_event, unsigned) noexcept nogil
        gc_result (*stream_context)(gc_stream, gc_context *) noexcept nogil
        gc_result (*stream_is_capturing)(gc_stream, int *) noexcept nogil
        gc_result (*exchange_capture_mode)(int *) noexcept nogil
        gc_result (*event_create)(gc_event *, unsigned) noexcept nogil
        gc_result (*event_destroy)(gc_event) noexcept nogil
        gc_result (*event_record)(gc_event, gc_stream) noexcept nogil
        gc_result (*event_query)(gc_event) noexcept nogil
        gc_result (*event_synchronize)(gc_event) noexcept nogil
        gc_result (*copy_to_device)(gc_address, const void *, size_t, gc_stream) noexcept nogil
        gc_result (*copy_to_host)(void *, gc_address, size_t, gc_stream) noexcept nogil
        gc_result (*copy_on_device)(gc_address, gc_address, size_t, gc_stream) noexcept nogil
        gc_result (*copy_from_peer)(
            gc_address, gc_context, gc_address, gc_context, size_t, gc_stream) noexcept nogil
        gc_result (*copy_2d)(const gc_copy_2d *, gc_stream) noexcept nogil
        gc_result (*fill_bytes)(gc_address, unsigned char, size_t, gc_stream) noexcept nogil
        gc_result (*device_alloc)(gc_address *, size_t) noexcept nogil
        gc_result (*device_free)(gc_address) noexcept nogil
        gc_result (*pinned_alloc)(void **, size_t, unsigned) noexcept nogil
        gc_result (*pinned_free)(void *) noexcept nogil
        gc_result (*host_register)(void *, size_t, unsigned) noexcept nogil
        gc_result (*host_unregister)(void *) noexcept nogil
        gc_result (*pointer_attributes)(unsigned, int *, void **, gc_address) noexcept nogil
        gc_result (*link_create)(unsigned, int *, void **, gc_link *) noexcept nogil
        gc_result (*link_add)(
            gc_link, int, void *, size_t, const char *, unsigned, int *, void **) noexcept nogil
        gc_result (*link_complete)(gc_link, void **, size_t *) noexcept nogil
        gc_result (*link_destroy)(gc_link) noexcept nogil
        gc_result (*module_load)(gc_module *, const void *) noexcept nogil
        gc_result (*module_unload)(gc_module) noexcept nogil
        gc_result (*module_function)(gc_function *, gc_module, const char *) noexcept nogil
        gc_result (*launch)(
            gc_function, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
            gc_stream, void **, void **) noexcept nogil
        gc_result (*ipc_export_memory)(gc_ipc_memory *, gc_address) noexcept nogil
        gc_result (*ipc_open_memory)(gc_address *, gc_ipc_memory, unsigned) noexcept nogil
        gc_result (*ipc_close_memory)(gc_address) noexcept nogil
        gc_result (*address_range)(gc_address *, size_t *, gc_address) noexcept nogil
        gc_result (*vmm_granularity)(size_t *, const gc_vmm_properties *, int) noexcept nogil
        gc_result (*vmm_create)(
            gc_vmm_handle *, size_t, const gc_vmm_properties *, unsigned long long) noexcept nogil
        gc_result (*vmm_retain)(gc_vmm_handle *, void *) noexcept nogil
        gc_result (*vmm_release)(gc_vmm_handle) noexcept nogil
        gc_result (*vmm_export)(void *, gc_vmm_handle, int, unsigned long long) noexcept nogil
        gc_result (*vmm_import)(gc_vmm_handle *, void *, int) noexcept nogil
        gc_result (*vmm_reserve)(
            gc_address *, size_t, size_t, gc_address, unsigned long long) noexcept nogil
        gc_result (*vmm_unreserve)(gc_address, size_t) noexcept nogil
        gc_result (*vmm_map)(
            gc_address, size_t, size_t, gc_vmm_handle, unsigned long long) noexcept nogil
        gc_result (*vmm_unmap)(gc_address, size_t) noexcept nogil
        gc_result (*vmm_set_access)(gc_address, size_t, const gc_access *, size_t) noexcept nogil
        gc_result (*ipc_export_event)(gc_ipc_event *, gc_event) noexcept nogil
        gc_result (*ipc_open_event)(gc_event *, gc_ipc_event) noexcept nogil

    ctypedef struct gc_driver_entry:
        const char *symbol
        const char *capability
        size_t offset

    const gc_driver_entry *gc_driver_entries()


# Code without the GIL fails in one way: it returns -1, or NULL for a pointer, and leaves the cause
# in the Fault that it was given, or else in its operation. Only what stands for one call of the
# driver or of MPI returns that call's own code.
cdef struct Fault:
    const char *call  # NULL if the code is MPI's
    gc_result code  # or, for a call of the system's, the negative of its errno

# Filled at import and constant afterwards. All entries are NULL unless `driver_loaded`.
cdef gc_driver cu
cdef bint driver_loaded

cdef const char *result_name(gc_result code) noexcept nogil
cdef object driver_error(Fault fault)
# Raises DriverError unless `code` is success.
cdef int check(gc_result code, const char *call) except -1 nogil
# Calls cuInit, or raises DriverUnavailableError. Only for work that asks for a device.
cdef int require_driver() except -1


cdef inline bint failed(gc_result code, const char *call, Fault *fault) noexcept nogil:
    """The status check of code that cannot raise: `if failed(cu.x(...), "cuX", fault): ...`."""
    if code == GC_SUCCESS:
        return False
    fault.call = call
    fault.code = code
    return True
