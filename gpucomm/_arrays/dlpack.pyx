"""DLPack tensors and capsules, in both directions."""

from cpython.object cimport PyObject
from cpython.pycapsule cimport (
    PyCapsule_GetPointer, PyCapsule_IsValid, PyCapsule_New, PyCapsule_SetName,
)
from cpython.ref cimport Py_INCREF, Py_XDECREF
from libc.stdlib cimport calloc, free

from gpucomm._arrays.description cimport Element, element_of_dlpack
from gpucomm._driver.context cimport leave, order_streams, relax_capture, restore_capture
from gpucomm._driver.devices cimport make_current
from gpucomm._driver.table cimport (
    GC_STREAM_NON_BLOCKING, GC_SUCCESS, Fault, check, cu, driver_error, gc_result,
)

from collections import deque

from gpucomm._base.errors import BufferAccessError, BufferValueError

cdef extern from "Python.h":
    int Py_IsInitialized() nogil

cdef dict OTHER_DEVICES = {
    4: "OpenCL", 7: "Vulkan", 8: "Metal", 10: "ROCm", 14: "oneAPI", 15: "WebGPU",
}


cdef int is_cuda_device(int device_type) except -1:
    if device_type in (DL_CPU, DL_CUDA_HOST, DL_ROCM_HOST):
        return False
    if device_type in (DL_CUDA, DL_CUDA_MANAGED):
        return True
    raise BufferAccessError(
        f"the array is on {OTHER_DEVICES.get(device_type, 'an unknown device')} "
        f"(DLPack device type {device_type}); gpucomm takes host and CUDA memory only"
    )


cdef const dl_exchange *find_exchange(type cls) except? NULL:
    capsule = getattr(cls, "__dlpack_c_exchange_api__", None)
    if not PyCapsule_IsValid(capsule, "dlpack_exchange_api"):
        return NULL
    cdef const dl_exchange *table = <const dl_exchange *>PyCapsule_GetPointer(
        capsule, "dlpack_exchange_api")
    while table != NULL and table.major != DL_MAJOR:
        table = table.older
    if table == NULL or table.export_owned == NULL or table.current_stream == NULL:
        return NULL
    return table


cdef int read_tensor(Description array, const dl_tensor *tensor, uint64_t flags) except -1:
    cdef int axis
    cdef int bits = tensor.type.bits * tensor.type.lanes
    array.claims_cuda = is_cuda_device(tensor.device_type)
    array.claimed_device = tensor.device_id
    if bits == 0 or (bits % 8 and not flags & DL_SUBBYTE_PADDED):
        raise BufferAccessError(f"the array's elements take {bits} bits, not whole bytes")
    if tensor.ndim > 0 and tensor.shape == NULL:
        raise BufferValueError("the DLPack tensor has no shape")
    array.element = element_of_dlpack(tensor.type.code, tensor.type.bits, tensor.type.lanes)
    array.address = <size_t>tensor.data + tensor.byte_offset
    array.readonly = flags & DL_READ_ONLY != 0
    array.is_copy = flags & DL_IS_COPIED != 0
    array.set_rank(tensor.ndim)
    for axis in range(tensor.ndim):
        array.lengths[axis] = tensor.shape[axis]
        if tensor.strides != NULL:
            array.steps[axis] = tensor.strides[axis] * array.element.itemsize
    return array.measure(tensor.strides != NULL)


cdef int take_versioned(Description array, dl_versioned *managed) except -1:
    array.managed = managed
    array.deleter = managed.deleter
    if managed.major != DL_MAJOR:
        raise BufferAccessError(
            f"the array uses DLPack {managed.major}.{managed.minor}; gpucomm reads version 1"
        )
    return read_tensor(array, &managed.tensor, managed.flags)


cdef int take_capsule(Description array, object capsule) except -1:
    # Only the name tells the kind: JAX answers a request for a versioned capsule with the other.
    cdef void *managed
    if PyCapsule_IsValid(capsule, "dltensor_versioned"):
        managed = PyCapsule_GetPointer(capsule, "dltensor_versioned")
        PyCapsule_SetName(capsule, "used_dltensor_versioned")
        return take_versioned(array, <dl_versioned *>managed)
    if not PyCapsule_IsValid(capsule, "dltensor"):
        raise BufferAccessError(f"__dlpack__ returned {capsule!r}, not an unused DLPack capsule")
    managed = PyCapsule_GetPointer(capsule, "dltensor")
    PyCapsule_SetName(capsule, "used_dltensor")
    array.managed = managed
    array.deleter = (<dl_unversioned *>managed).deleter
    return read_tensor(array, &(<dl_unversioned *>managed).tensor, 0)


# Consumers call the deleters on any thread, with or without the GIL, even after Python has ended.
cdef void drop_export(void *managed, void *array) noexcept nogil:
    free(managed)
    if Py_IsInitialized():
        with gil:
            Py_XDECREF(<PyObject *>array)


cdef void delete_versioned(void *managed) noexcept nogil:
    drop_export(managed, (<dl_versioned *>managed).manager)


cdef void delete_unversioned(void *managed) noexcept nogil:
    drop_export(managed, (<dl_unversioned *>managed).manager)


cdef void destroy_capsule(object capsule) noexcept:
    """A consumer that takes the tensor renames the capsule."""
    if PyCapsule_IsValid(capsule, "dltensor_versioned"):
        delete_versioned(PyCapsule_GetPointer(capsule, "dltensor_versioned"))
    elif PyCapsule_IsValid(capsule, "dltensor"):
        delete_unversioned(PyCapsule_GetPointer(capsule, "dltensor"))


cdef int check_exportable(Description array) except -1:
    cdef int axis
    if array.element.dlpack_bits == 0:
        raise BufferAccessError(f"DLPack has no type for {array.element.name}")
    for axis in range(array.ndim):
        if array.lengths[axis] > 1 and array.steps[axis] % array.element.itemsize:
            raise BufferAccessError("DLPack needs strides that are whole elements")
    return 0


cdef void write_tensor(dl_tensor *tensor, Description array, int64_t *numbers) noexcept:
    cdef Element element = array.element
    cdef int axis
    tensor.data = <void *>array.address if array.nbytes else NULL
    tensor.device_type = DL_CUDA
    tensor.device_id = array.claimed_device
    tensor.ndim = array.ndim
    tensor.type = dl_type(element.dlpack_code, element.dlpack_bits, element.dlpack_lanes)
    tensor.shape = numbers
    tensor.strides = numbers + array.ndim
    for axis in range(array.ndim):
        tensor.shape[axis] = array.lengths[axis]
        tensor.strides[axis] = array.steps[axis] // element.itemsize


def export_capsule(Description array not None, bint versioned) -> object:
    """A capsule of a device array, which keeps `array` alive until its deleter runs.

    Only a versioned one can say read-only. The other is given all the same, since JAX asks for no
    version, and JAX's arrays are the ones that are read-only.
    """
    check_exportable(array)
    # One block: the larger of the two headers, then the shape and the strides.
    cdef dl_versioned *block = <dl_versioned *>calloc(
        1, sizeof(dl_versioned) + 2 * array.ndim * sizeof(int64_t))
    cdef dl_unversioned *plain = <dl_unversioned *>block
    cdef const char *name = "dltensor"
    if block == NULL:
        raise MemoryError
    if versioned:
        name = "dltensor_versioned"
        block.major = DL_MAJOR
        block.minor = DL_MINOR
        block.manager = <void *>array
        block.deleter = delete_versioned
        block.flags = DL_READ_ONLY if array.readonly else 0
        write_tensor(&block.tensor, array, <int64_t *>(block + 1))
    else:
        plain.manager = <void *>array
        plain.deleter = delete_unversioned
        write_tensor(&plain.tensor, array, <int64_t *>(block + 1))
    try:
        capsule = PyCapsule_New(block, name, destroy_capsule)
    except MemoryError:
        free(block)
        raise
    Py_INCREF(array)
    return capsule


# The streams that DLPack producers make wait for their work.
#
# A producer that names no stream of its own orders only a stream that we hand it. Each array gets
# an idle one, so that a message waits for its own array and not for the one before.

cdef enum:
    MAX_STREAMS = 1024
    MAX_QUERIES = 8  # for one array, however many others are waiting

# By context: stream handles, least recently seen busy first.
cdef dict pools = {}


cdef gc_stream consumer_stream(Context *context) except NULL:
    pool = pools.setdefault(<size_t>context, deque())
    cdef gc_stream stream = NULL
    cdef gc_result code
    cdef int mode = relax_capture()
    try:
        for _ in range(min(len(pool), MAX_QUERIES)):
            if cu.stream_query(<gc_stream><size_t>pool[0]) == GC_SUCCESS:
                stream = <gc_stream><size_t>pool.popleft()
                break
            pool.rotate(-1)
        if stream == NULL and len(pool) >= MAX_STREAMS:
            stream = <gc_stream><size_t>pool.popleft()
        if stream == NULL:
            with nogil:
                code = cu.stream_create(&stream, GC_STREAM_NON_BLOCKING)
            check(code, "cuStreamCreate")
    finally:
        restore_capture(mode)
    pool.append(<size_t>stream)
    return stream


cdef gc_stream carry_over(gc_stream stream, Context *source, Context *target) except NULL:
    cdef Fault fault
    cdef gc_stream waiting
    cdef int entered = make_current(target)
    try:
        waiting = consumer_stream(target)
    finally:
        leave(entered)
    if order_streams(target, waiting, source, stream, &fault) < 0:
        raise driver_error(fault)
    return waiting
