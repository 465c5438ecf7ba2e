"""Reads any array into a `Description`, by the best protocol that its type has."""

cimport cython
from cpython.buffer cimport (
    PyBUF_FORMAT, PyBUF_STRIDES, PyBUF_WRITABLE, PyObject_CheckBuffer, PyObject_GetBuffer,
)
from cpython.number cimport PyNumber_Index
from cpython.object cimport PyObject

from gpucomm._arrays.bundles cimport Bundle, join_members
from gpucomm._arrays.description cimport (
    Described, element_of_character, element_of_dtype, element_of_format, element_of_typestr,
    new_description,
)
from gpucomm._arrays.dlpack cimport (
    DL_CUDA, DL_MAJOR, DL_MINOR, carry_over, consumer_stream, dl_exchange, dl_versioned,
    find_exchange, is_cuda_device, take_capsule, take_versioned,
)
from gpucomm._driver.context cimport Context, context_of_memory, leave
from gpucomm._driver.devices cimport context_in_use, context_of, make_current, wait_for_stream
from gpucomm._driver.pointer cimport MEMORY_PINNED, MEMORY_VMM, is_on_device
from gpucomm._driver.table cimport GC_STREAM_LEGACY, Fault, driver_error, gc_stream

import numpy as np

from gpucomm._arrays import frameworks
from gpucomm._base.errors import BufferAccessError, BufferTypeError, BufferValueError, GpucommError

cdef extern from *:
    """
    static void raise_pending(void) {
        if (!PyErr_Occurred()) PyErr_SetString(PyExc_BufferError, "the DLPack export failed");
    }
    """
    void raise_pending() except *

cdef enum:
    MAX_READERS = 512

cdef enum Protocol:
    BY_NUMPY
    BY_DESCRIPTION
    BY_CUPY
    BY_JAX
    BY_EXCHANGE
    BY_TORCH_CAPSULE
    BY_MEMBERS
    BY_ASKING  # whatever the instance turns out to have


@cython.final
@cython.internal
cdef class Reader:
    """What holds for every array of one type."""

    cdef Protocol protocol
    cdef bint is_torch
    cdef bint is_hybrid  # both a NumPy array and a GPU array, as Numba's mapped and managed ones
    cdef const dl_exchange *exchange
    cdef object current_stream  # the framework's, as a function from a device to a handle


cdef dict readers = {}
cdef object ndarray = np.ndarray
cdef tuple DLPACK_VERSION = (DL_MAJOR, DL_MINOR)
# Reading the fields saves NumPy from building a format string for every message.
cdef bint reads_numpy_fields = numpy_layout_is_known()


cdef Reader new_reader(type cls):
    cdef Reader reader = Reader.__new__(Reader)
    reader.is_torch = frameworks.is_torch(cls)
    reader.is_hybrid = issubclass(cls, ndarray) and hasattr(cls, "__cuda_array_interface__")
    reader.exchange = find_exchange(cls)
    reader.current_stream = frameworks.stream_finder(cls)
    if issubclass(cls, ndarray) and reads_numpy_fields:
        reader.protocol = BY_NUMPY
    elif issubclass(cls, Described):
        reader.protocol = BY_DESCRIPTION
    elif cls is Bundle:
        reader.protocol = BY_MEMBERS
    elif frameworks.is_jax(cls):
        reader.protocol = BY_JAX
    elif reader.current_stream is not None and not reader.is_torch:
        reader.protocol = BY_CUPY
    elif reader.exchange != NULL:
        reader.protocol = BY_EXCHANGE
    elif reader.is_torch:
        reader.protocol = BY_TORCH_CAPSULE
    else:
        reader.protocol = BY_ASKING
    if len(readers) >= MAX_READERS:
        readers.clear()
    readers[cls] = reader
    return reader


cdef int read_exchange(Description array, object source, const dl_exchange *exchange) except -1:
    cdef dl_versioned *managed = NULL
    if exchange.export_owned(<void *>source, &managed) != 0 or managed == NULL:
        raise_pending()
    return take_versioned(array, managed)


cdef int DLPACK_COMPLEX = 5
cdef size_t LARGEST_STORAGE_OFFSET = <size_t>1 << 40


cdef int read_torch(Description array, object source, Reader reader, int purpose) except -1:
    # No DLPack route checks all of these.
    if not purpose & ONLY_LOOKING and source.is_neg():
        raise frameworks.lazy_tensor_error(source)
    if purpose & FOR_WRITING and source.requires_grad and frameworks.is_grad_enabled(source):
        raise BufferAccessError(
            "the tensor requires grad, and autograd would not see it change: pass tensor.detach(), "
            "or receive under torch.no_grad()"
        )
    try:
        if reader.protocol == BY_EXCHANGE:
            read_exchange(array, source, reader.exchange)
        else:
            take_capsule(array, frameworks.torch_capsule(source))
        # A tensor can be given other storage, as `tensor.data = ...` does, while this is in use.
        array.owner = source.untyped_storage()
    except GpucommError:
        raise
    except Exception as error:
        raise frameworks.tensor_error(source, error) from error
    # Questions to a tensor are slow. Only a low address can be a null pointer plus an offset, and
    # only a complex tensor differs from its conjugate.
    if array.nbytes and array.address < LARGEST_STORAGE_OFFSET:
        frameworks.require_memory(source)
    if array.element.dlpack_code == DLPACK_COMPLEX and not purpose & ONLY_LOOKING:
        if source.is_conj():
            raise frameworks.lazy_tensor_error(source)
    return 0


cdef object request_capsule(object source, object stream):
    try:
        return source.__dlpack__(stream=stream, max_version=DLPACK_VERSION, copy=False)
    except TypeError:  # a producer from before DLPack 1.0
        return source.__dlpack__() if stream is None else source.__dlpack__(stream=stream)


cdef int read_dlpack(
    Description array, object source, object device, int purpose, object no_ordering
) except -1:
    """Also locates the array, since the stream must be in the context of its memory."""
    cdef Fault fault
    cdef Context *context = NULL
    cdef Context *home
    cdef int entered = 0
    stream = None
    if is_cuda_device(device[0]):
        if purpose & WITH_STREAM:
            context = context_in_use(device[1])
        else:
            stream = no_ordering
    if context != NULL:
        # Without a current context, a producer's runtime calls would create one on device 0.
        entered = make_current(context)
    try:
        if context != NULL:
            array.stream = consumer_stream(context)
            stream = <size_t>array.stream
        take_capsule(array, request_capsule(source, stream))
    finally:
        leave(entered)
    array.locate()
    if context != NULL and is_on_device(&array.memory):
        home = context_of_memory(&array.memory, &fault)
        if home == NULL:
            raise driver_error(fault)
        if home != context:
            array.stream = carry_over(array.stream, context, home)
    return 0


cdef int read_jax(Description array, object source, int purpose) except -1:
    # JAX would take -1 for a stream handle, and with None it blocks until the array is ready.
    if purpose & ONLY_LOOKING:
        purpose |= WITH_STREAM
    try:
        read_dlpack(array, source, source.__dlpack_device__(), purpose, None)
    except GpucommError:
        raise
    except Exception as error:
        raise frameworks.jax_error(error) from error
    array.readonly = True  # which its unversioned capsule cannot say
    return 0


cdef int read_by_asking(Description array, object source, int purpose) except -1:
    """Returns whether the object has any protocol. If so, the array is located."""
    if isinstance(source, type):  # an array class has the protocols' names too
        return False
    buffer_error = device = None
    cdef bint has_buffer = PyObject_CheckBuffer(source)
    if hasattr(source, "__dlpack__") and hasattr(source, "__dlpack_device__"):
        device = source.__dlpack_device__()
    # A GPU array's buffer slot usually raises, and where it works it tells of no stream.
    if has_buffer and (device is None or not is_cuda_device(device[0])):
        try:
            read_buffer(array, source, purpose & FOR_WRITING)
        except Exception as error:
            if array.has_view:
                raise
            buffer_error = error
        else:
            array.locate()
            return True
    if device is not None:
        read_dlpack(array, source, device, purpose, -1)
        return True
    interface = getattr(source, "__cuda_array_interface__", None)
    if interface is not None:
        read_interface(array, source, interface)
        array.locate()
        return True
    if buffer_error is not None:
        raise buffer_error
    return False


cdef gc_stream named_stream(Description array, object source, Reader reader) except? NULL:
    cdef void *stream = NULL
    if array.stream != NULL:
        return array.stream
    if not array.claims_cuda:
        # A host array's class may name a stream even so. Numba's views leave that to their base.
        interface = getattr(source, "__cuda_array_interface__", None)
        if interface is None and reader.is_hybrid:
            interface = getattr(source.base, "__cuda_array_interface__", None)
        return NULL if interface is None else interface_stream(interface)
    if reader.current_stream is not None:
        return <gc_stream><size_t>reader.current_stream(array.claimed_device)
    if reader.protocol == BY_EXCHANGE:
        if reader.exchange.current_stream(DL_CUDA, array.claimed_device, &stream) != 0:
            raise_pending()
    return <gc_stream>stream


cdef gc_stream find_stream(Description array, object source, Reader reader) except NULL:
    cdef gc_stream stream = named_stream(array, source, reader)
    return GC_STREAM_LEGACY if stream == NULL else stream


cdef int finish_gpu_work(Description array, object source, Reader reader) except -1:
    """A GPU array may lie in host memory, which MPI will use at once, knowing of no stream."""
    cdef Context *context = NULL
    if array.claims_cuda and array.claimed_device >= 0:
        context = context_in_use(array.claimed_device)
    elif array.memory.kind == MEMORY_PINNED:
        context = context_of(&array.memory)
    elif array.claims_cuda:
        context = context_in_use(-1)
    return 0 if context == NULL else wait_for_stream(find_stream(array, source, reader), context)


cdef tuple read_members(Bundle bundle, int purpose):
    if not purpose & AS_MESSAGE:
        raise BufferTypeError("a bundle can be only the buffer of a message or of a collective")
    members = []
    try:
        for source in bundle.arrays:
            members.append(read_array(source, purpose & ~AS_MESSAGE))
    except (BufferAccessError, BufferTypeError, BufferValueError) as error:
        raise type(error)(f"number {len(members)} of the bundle: {error}") from error.__cause__
    return tuple(members)


cdef Reader numpy_reader = new_reader(ndarray)


cdef Description find_array(object source, int purpose):
    cdef Description array = new_description(source)
    cdef Reader reader = numpy_reader
    array.is_unlocated = purpose & WITHOUT_DRIVER
    if type(source) is not ndarray:
        reader = <Reader>readers.get(type(source))
        if reader is None:
            reader = new_reader(type(source))

    if reader.protocol == BY_ASKING:
        if not read_by_asking(array, source, purpose):
            return None
    elif reader.protocol == BY_JAX:
        read_jax(array, source, purpose)
    elif reader.protocol == BY_MEMBERS:
        join_members(array, read_members(<Bundle>source, purpose))
        return array
    else:
        if reader.protocol == BY_NUMPY:
            read_numpy(array, source)
        elif reader.protocol == BY_DESCRIPTION:
            read_described(array, <Described>source)
        elif reader.protocol == BY_CUPY:
            read_cupy(array, source)
        elif reader.is_torch:
            read_torch(array, source, reader, purpose)
        else:
            read_exchange(array, source, reader.exchange)
        array.locate()

    if purpose & FOR_WRITING and (array.readonly or array.is_copy):
        raise frameworks.unwritable_error(source, array.is_copy)
    if purpose & WITH_STREAM and is_on_device(&array.memory):
        array.stream = find_stream(array, source, reader)
        return array
    if purpose & WITH_STREAM and (array.claims_cuda or reader.is_hybrid) and array.nbytes:
        finish_gpu_work(array, source, reader)
    array.stream = NULL
    return array


cdef Description read_array(object source, int purpose):
    cdef Description array = find_array(source, purpose)
    if array is None:
        raise BufferTypeError(
            f"an object of type {type(source).__name__!r} is not an array: it has neither the "
            "buffer protocol, nor DLPack, nor __cuda_array_interface__"
        )
    return array


cdef bint refresh_array(Description array, object spec, bint ordered) except -1:
    """Only these two kinds keep one allocation for life. Any other array's may be replaced at the
    same address, as may a piece of VMM memory."""
    source = spec[0] if isinstance(spec, tuple) else spec
    cdef Reader reader = <Reader>readers.get(type(source))
    if array is None or reader is None:
        return False
    if not is_on_device(&array.memory) or array.memory.kind == MEMORY_VMM:
        return False
    if not (
        reader.protocol == BY_CUPY
        or reader.protocol == BY_DESCRIPTION and (<Described>source)._description is not None
    ):
        return False
    array.stream = NULL
    array.stream = find_stream(array, source, reader) if ordered else NULL
    return True


def describe(source, *, bint writable=False, bint ordered=True) -> Description:
    """Describe any array. With `ordered` false, no stream is looked up or made to wait."""
    return read_array(source, (FOR_WRITING if writable else 0) | (WITH_STREAM if ordered else 0))


def inspect(source) -> Description:
    """Describe an array whose values will be neither read nor written."""
    return read_array(source, ONLY_LOOKING)


def inspect_message(source) -> Description:
    """The same for what may be a bundle."""
    return read_array(source, ONLY_LOOKING | AS_MESSAGE)


def is_array(source) -> bool:
    return find_array(source, ONLY_LOOKING | WITHOUT_DRIVER) is not None


# Reads the arrays that tell of their memory in plain fields, with no DLPack tensor between.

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
        PyObject *base
        numpy_dtype *dtype
        int flags

cdef enum:
    NUMPY_OWNS_DATA = 0x4
    NUMPY_WRITEABLE = 0x400
    NUMPY_BUILTIN_TYPES = 24


cdef bint numpy_layout_is_known() except -1:
    """Whether `read_numpy` may be used with this NumPy."""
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


cdef bint is_numpys_memory(object source) noexcept:
    cdef numpy_array *fields = <numpy_array *><PyObject *>source
    if type(source) is not ndarray or not reads_numpy_fields:
        return False
    if fields.flags & NUMPY_OWNS_DATA:
        return True
    return fields.base != NULL and is_numpys_memory(<object>fields.base)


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
    """NULL where a CUDA array interface names no stream, or stream 0."""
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
    """Each fills a new description, up to but not including `locate`."""
    # Its CUDA array interface is slower, hides bfloat16, and names the current device's stream.
    pointer = source.data
    array.address = pointer.ptr
    array.claims_cuda = True
    array.claimed_device = pointer.device_id
    array.element = element_of_dtype(source.dtype)
    return array.set_geometry(source.shape, source.strides)
