"""Finds the MPI datatype of a message, and remembers what each datatype is like."""

cimport cython

from gpucomm._arrays.api cimport Element
from gpucomm._base.threads cimport atomic_add, atomic_load, atomic_store
from gpucomm._driver.pointer cimport Memory, is_on_device, query_memory
from gpucomm._driver.table cimport Fault, driver_error, driver_loaded
from gpucomm._message.buffer cimport LAYOUT_BYTES, LAYOUT_MIXED, LAYOUT_UNIFORM
from gpucomm._mpi.table cimport bind

from mpi4py import MPI

from gpucomm._base import resources
from gpucomm._base.errors import BufferAccessError, BufferTypeError
from gpucomm._message import decoding

cdef enum:
    MAX_DERIVED = 4096

ctypedef int (*CreateKeyval)(void *copy, void *delete, int *keyval, void *state) noexcept nogil


class _TypecodeError(BufferTypeError, KeyError):
    """mpi4py raises KeyError for this."""

    __str__ = Exception.__str__


@cython.final
cdef class Facts:
    pass


cdef dict by_handle = {}
cdef dict by_typecode = {}
cdef tuple NULL_HANDLES = (0, MPI.DATATYPE_NULL.handle)
# MPI gives a freed type's handle to a new one, so each derived type is marked with a serial number.
cdef dict derived_by_serial = {}
cdef object serial_key = None
cdef int64_t last_serial = 0
# A ring of the serial numbers of freed types, whose facts can hold a large run table. Any thread
# writes it without the GIL. A number that the reader misses only leaves its facts until `trim`.
cdef int64_t freed_serials[MAX_DERIVED]
cdef int64_t freed_count = 0, forgotten_count = 0


cdef int copy_nothing(
    void *datatype, int keyval, void *state, void *value, void *copy, int *is_copied
) noexcept nogil:
    is_copied[0] = False
    return 0


cdef int note_freed(void *datatype, int keyval, void *serial, void *state) noexcept nogil:
    atomic_store(&freed_serials[(atomic_add(&freed_count, 1) - 1) % MAX_DERIVED], <int64_t>serial)
    return 0


cdef int forget_freed() except -1:
    global forgotten_count
    cdef int64_t index, end = atomic_load(&freed_count)
    cdef int64_t start = max(forgotten_count, end - <int64_t>MAX_DERIVED)
    forgotten_count = end
    for index in range(start, end):
        derived_by_serial.pop(atomic_load(&freed_serials[index % MAX_DERIVED]), None)
    return 0


cdef object create_serial_key():
    # The callbacks of mpi4py's own keys take the GIL. MPI may run them under its lock, on the
    # thread that completes a freed type's last operation, which would deadlock.
    cdef int keyval = 0
    cdef CreateKeyval create = NULL
    bind(&create, ("MPI_Type_create_keyval",))
    code = create(<void *>copy_nothing, <void *>note_freed, &keyval, NULL)
    if code != 0:
        raise MPI.Exception(code)
    return keyval


cdef Facts measure(object datatype):
    cdef Facts facts = Facts.__new__(Facts)
    facts.handle = datatype.handle
    # On Open MPI 4.1, which has no such type, mpi4py's FLOAT16_T has the handle 0.
    facts.is_null = facts.handle in NULL_HANDLES
    if facts.is_null:
        return facts
    facts.is_derived = not datatype.is_predefined
    facts.size = datatype.Get_size()
    facts.extent = datatype.Get_extent()[1]
    facts.true_low, span = datatype.Get_true_extent()
    facts.true_high = facts.true_low + span
    if not facts.is_derived and facts.size == facts.extent:
        facts.layout = LAYOUT_BYTES
    else:
        facts.layout = LAYOUT_UNIFORM if decoding.is_uniform(datatype) else LAYOUT_MIXED
    return facts


cdef Facts facts_of(object datatype):
    global last_serial, serial_key
    handle = datatype.handle
    cdef Facts facts = <Facts>by_handle.get(handle)
    if facts is not None:
        return facts
    if serial_key is not None and handle not in NULL_HANDLES:
        facts = <Facts>derived_by_serial.get(datatype.Get_attr(serial_key))
        if facts is not None and facts.handle == <uintptr_t>handle:
            return facts

    facts = measure(datatype)
    if not facts.is_derived:
        facts.datatype = MPI.Datatype(datatype)
        by_handle[handle] = facts
        return facts
    if serial_key is None:
        key = create_serial_key()
        serial_key = key if serial_key is None else serial_key
    last_serial += 1
    serial = last_serial
    datatype.Set_attr(serial_key, serial)
    forget_freed()
    if len(derived_by_serial) >= MAX_DERIVED:
        derived_by_serial.clear()
    derived_by_serial[serial] = facts
    return facts


cdef Facts find_typecode(object typecode):
    facts = by_typecode.get(typecode) if isinstance(typecode, str) else None
    if facts is None:
        try:
            datatype = MPI.Datatype.fromcode(typecode)
        except (TypeError, ValueError):
            return None
        if facts_of(datatype).is_null:
            return None
        facts = by_typecode[typecode] = facts_of(datatype)
    return <Facts>facts


cdef Facts facts_of_typecode(object typecode):
    cdef Facts facts = find_typecode(typecode)
    if facts is None:
        raise _TypecodeError(f"expected an MPI datatype or a type code, not {typecode!r}")
    return facts


cdef Facts infer_facts(Description array):
    cdef Element element = array.element
    if element.datatype is not None:
        return <Facts>element.datatype
    if element.is_swapped:
        raise BufferAccessError(
            "the array is not in this machine's byte order: convert it, or name a datatype"
        )
    cdef Facts facts = find_typecode(element.typecode)
    if element.is_number and (facts is None or facts.size != element.itemsize):
        facts = find_typecode(f"u{element.itemsize}") or facts_of(MPI.BYTE)
    if facts is not None:
        element.datatype = facts
        return facts
    if array.claims_cuda:
        return facts_of(MPI.BYTE)
    raise _TypecodeError(
        f"no MPI datatype matches the array's elements ({element.typecode!r}): "
        "name one, as in [array, MPI.BYTE]"
    )


cdef int check_unit(Description array, Facts facts) except -1:
    if array.claims_cuda and facts.size != array.element.itemsize:
        raise _TypecodeError(
            f"no MPI datatype matches the array's elements, of {array.element.itemsize} bytes, so "
            "a count or displacement needs one: slice the array, or count bytes, as in "
            "[array, count, MPI.BYTE]"
        )
    return 0


cdef bint is_stand_in(Description array, Facts facts) except -1:
    return find_typecode(array.element.typecode) is not facts


cdef bint reaches_device(object datatype, Facts facts, object address, object count) except -1:
    cdef Memory memory
    cdef Fault fault
    if not driver_loaded or facts.size == 0 or count <= 0:
        return False
    if facts.anchors is None:
        facts.anchors = decoding.anchors(datatype)
    for start in {address, address + (count - 1) * facts.extent}:
        for anchor in facts.anchors:
            if query_memory((start + anchor) % 2**64, &memory, &fault) < 0:
                raise driver_error(fault)
            if is_on_device(&memory):
                return True
    return False


resources.register_cache(derived_by_serial.clear)
