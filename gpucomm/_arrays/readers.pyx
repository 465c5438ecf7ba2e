"""Reads the arrays that tell of their memory in plain fields, with no DLPack tensor between."""

from cpython.buffer cimport PyBUF_FORMAT, PyBUF_STRIDES, PyBUF_WRITABLE, PyObject_GetBuffer
from cpython.number cimport PyNumber_Index
from cpython.object cimport PyObject

from gpucomm._arrays.elements cimport (
    element_of_character, element_of_dtype, element_of_format, element_of_typestr,
)

import numpy as np

from gpucomm._base.errors import BufferAccessError, BufferTypeError, GpucommError

cdef extern from *:
    """
    /* The leading fields of NumPy's dtype and array objects, the same in its ABIs 1 and 2. */
    typedef struct {
        PyObject_HEAD
        PyTypeObject *scalar_type;
        char kind, character, byte_order, reserved;
        int number;
    } numpy_dtype;

    typedef struct {
        PyObject_HEAD
        char *data;
        int ndim;
        Py_ssize_t *shape, *strides;
        PyObject *base;
        numpy_dtype *dtype;
        int flags;
    } numpy_array;
    """
    ctypedef struct numpy_dtype:
        char character
        char byte_order
        int number

    ctypedef struct numpy_array:
        char *data
        int ndim
        Py_ssize_t *shape
        Py_ssize_t *strides
        numpy_dtype *dtype
        int flags

cdef enum:
    NUMPY_WRITEABLE = 0x400
    NUMPY_BUILTIN_TYPES = 24


cdef bint numpy_layout_is_known() except -1:
    probe = np.empty((2, 3), np.int16)
    dtype = probe.dtype
    cdef numpy_array *fields = <numpy_array *><PyObject *>probe
    return (
        <size_t>fields.data == probe.ctypes.data
        and fields.ndim == 2
        and <void *>fields.dtype == <void *>dtype
        and fields.flags == probe.flags.num
        and fields.dtype.number == dtype.num
        and (fields.shape[1], fields.strides[0], fields.dtype.character) == (3, 6, ord("h"))
    )


cdef int read_numpy(Description array, object source) except -1:
    cdef numpy_array *fields = <numpy_array *><PyObject *>source
    cdef int axis
    if fields.dtype.number < NUMPY_BUILTIN_TYPES and fields.dtype.byte_order in b"=|":
        array.element = element_of_character(fields.dtype.character)
    if array.element is None:
        array.element = element_of_dtype(<object><PyObject *>fields.dtype)
    array.address = <size_t>fields.data
    array.readonly = not fields.flags & NUMPY_WRITEABLE
    array.set_rank(fields.ndim)
    for axis in range(fields.ndim):
        array.lengths[axis] = fields.shape[axis]
        array.steps[axis] = fields.strides[axis]
    return array.measure(True)


cdef int read_described(Description array, Described source) except -1:
    cdef Description original = source._description
    cdef int axis
    if original is None:
        raise BufferAccessError("the array is closed")
    array.owner = original.owner
    array.address = original.address
    array.element = original.element
    array.readonly = original.readonly
    array.claims_cuda = True
    array.claimed_device = original.claimed_device
    array.set_rank(original.ndim)
    for axis in range(original.ndim):
        array.lengths[axis] = original.lengths[axis]
        array.steps[axis] = original.steps[axis]
    return array.measure(True)


cdef int read_buffer(Description array, object source, bint writable) except -1:
    cdef Py_buffer *view = &array.view
    cdef int axis, flags = PyBUF_STRIDES | PyBUF_FORMAT
    try:
        PyObject_GetBuffer(source, view, flags | (PyBUF_WRITABLE if writable else 0))
    except Exception:
        if not writable:
            raise
        PyObject_GetBuffer(source, view, flags)
        array.readonly = True
    array.has_view = True
    array.readonly |= view.readonly
    array.address = <size_t>view.buf
    cdef const char *format = "B"
    if view.format != NULL:
        format = view.format
    array.element = element_of_format(format, view.itemsize)
    if view.shape == NULL and view.ndim:
        return array.set_geometry((view.len // max(view.itemsize, 1),), None)
    array.set_rank(view.ndim)
    for axis in range(view.ndim):
        array.lengths[axis] = view.shape[axis]
        if view.strides != NULL:
            array.steps[axis] = view.strides[axis]
    return array.measure(view.strides != NULL)


cdef gc_stream interface_stream(object interface) except? NULL:
    stream = interface.get("stream")
    return NULL if stream is None else <gc_stream><size_t>PyNumber_Index(stream)


cdef object interface_strides(object source, object interface):
    strides = interface.get("strides")
    if strides is not None:
        return strides
    # Numba's interface calls a broadcast array contiguous.
    own = getattr(source, "strides", None)
    return own if isinstance(own, tuple) and 0 in own else None


cdef int read_interface(Description array, object source, object interface) except -1:
    try:
        address, readonly = interface["data"]
        array.address = 0 if address is None else PyNumber_Index(address)
        array.readonly = readonly
        array.claims_cuda = True
        array.claimed_device = -1
        array.element = element_of_typestr(interface["typestr"], interface.get("descr"))
        array.set_geometry(interface["shape"], interface_strides(source, interface))
        array.stream = interface_stream(interface)
    except GpucommError:
        raise
    except (LookupError, OverflowError, SyntaxError, TypeError, ValueError) as error:
        raise BufferTypeError(
            f"the array's __cuda_array_interface__ is malformed ({error!r}): {interface!r}"
        ) from None
    if interface.get("mask") is not None:
        raise BufferAccessError("the array has a mask, which a message cannot carry")
    return 0


cdef int read_cupy(Description array, object source) except -1:
    # Its CUDA array interface is slower, hides bfloat16, and names the current device's stream.
    pointer = source.data
    array.address = pointer.ptr
    array.claims_cuda = True
    array.claimed_device = pointer.device_id
    array.element = element_of_dtype(source.dtype)
    return array.set_geometry(source.shape, source.strides)
