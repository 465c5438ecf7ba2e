from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t

from gpucomm._arrays.description cimport Description
from gpucomm._driver.context cimport Context
from gpucomm._driver.table cimport gc_stream


cdef extern from "gpucomm/dlpack.h" nogil:
    enum:
        DL_MAJOR
        DL_MINOR
        DL_CPU
        DL_CUDA
        DL_CUDA_HOST
        DL_ROCM_HOST
        DL_CUDA_MANAGED
        DL_READ_ONLY
        DL_IS_COPIED
        DL_SUBBYTE_PADDED

    ctypedef void (*dl_deleter)(void *) noexcept

    ctypedef struct dl_type:
        uint8_t code
        uint8_t bits
        uint16_t lanes

    ctypedef struct dl_tensor:
        void *data
        int32_t device_type
        int32_t device_id
        int32_t ndim
        dl_type type
        int64_t *shape
        int64_t *strides
        uint64_t byte_offset

    ctypedef struct dl_unversioned:
        dl_tensor tensor
        void *manager
        dl_deleter deleter

    ctypedef struct dl_versioned:
        uint32_t major
        uint32_t minor
        void *manager
        dl_deleter deleter
        uint64_t flags
        dl_tensor tensor

    ctypedef struct dl_exchange:
        uint32_t major
        const dl_exchange *older
        int (*export_owned)(void *, dl_versioned **) noexcept
        int (*current_stream)(int32_t, int32_t, void **) noexcept


# Whether DLPack's device type is CUDA's. Raises for one that is neither that nor the host.
cdef int is_cuda_device(int device_type) except -1
# NULL where the class has no C exchange API of a version that we read.
cdef const dl_exchange *find_exchange(type cls) except? NULL

# Both hand the tensor to `array` before they can fail, so its deleter always runs once.
cdef int take_versioned(Description array, dl_versioned *managed) except -1
cdef int take_capsule(Description array, object capsule) except -1


# These need the GIL.

# A stream of ours for a DLPack producer to make wait. The context must be current.
cdef gc_stream consumer_stream(Context *context) except NULL
# A consumer stream in `target` that waits for `stream`, which is in `source`.
cdef gc_stream carry_over(gc_stream stream, Context *source, Context *target) except NULL
