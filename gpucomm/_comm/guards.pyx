"""Keeps device addresses from an MPI that cannot take them, in calls without device support."""

from cpython.number cimport PyNumber_Index

from gpucomm._arrays.api cimport (
    ONLY_LOOKING, WITH_STREAM, Description, find_array, is_numpys_memory,
)
from gpucomm._driver.devices cimport context_of, wait_for_stream
from gpucomm._driver.pointer cimport MEMORY_MANAGED, is_on_device
from gpucomm._message.datatypes cimport Facts, facts_of, facts_of_typecode, reaches_device
from gpucomm._message.message cimport lies_within

from mpi4py import MPI

from gpucomm._base.errors import UnsupportedError
from gpucomm._mpi.table import supports_cuda


cdef bint hand_over(spec) except -1:
    """Whether MPI can take this device buffer. If so, its stream has caught up."""
    source = spec[0] if isinstance(spec, (list, tuple)) else spec
    cdef Description array = None
    if source is not None and source is not MPI.BOTTOM:
        array = find_array(source, ONLY_LOOKING | WITH_STREAM)
    if not supports_cuda() and (array is None or array.memory.kind != MEMORY_MANAGED):
        return False
    if array is not None and is_on_device(&array.memory) and array.stream != NULL:
        wait_for_stream(array.stream, context_of(&array.memory))
    return True


def is_refused(spec) -> bool:
    """Whether it is device memory that MPI cannot be given."""
    return holds_device_memory(spec) and not hand_over(spec)


def guarded(original, *, parameter=None):
    """mpi4py's method or function. `parameter` is the position and the keyword of its one buffer,
    if the other arguments may be any object."""
    owner, _, name = original.__qualname__.rpartition(".")
    cdef bint is_persistent = name.endswith("_init")  # no start would wait for the stream

    def method(*arguments, **keywords):
        if parameter is not None:
            specs = (*arguments[parameter[0]:parameter[0] + 1], keywords.get(parameter[1]))
        else:
            specs = (*arguments[bool(owner):], *keywords.values())
        for spec in specs:
            if spec is None or type(spec) is int or not holds_device_memory(spec):
                continue
            if is_persistent or not hand_over(spec):
                raise UnsupportedError(
                    f"{title(owner, name, arguments)} does not take device buffers; pass a host "
                    "copy"
                )
        return original(*arguments, **keywords)

    return method


cdef str title(str owner, str name, tuple arguments):
    if not owner:
        return name
    return f"{owner if isinstance(arguments[0], type) else type(arguments[0]).__name__}.{name}"


# Looks for device memory in the arguments of methods that cannot take it.

cdef type Datatype = MPI.Datatype
cdef object BOTTOM = MPI.BOTTOM


cdef list as_list(object numbers, Py_ssize_t length):
    if numbers is None or not hasattr(numbers, "__len__"):
        return [numbers] * length
    return list(numbers)


cdef list blocks_of(object spec):
    """Each (datatype, offset in bytes, count) of a list in any form, the v and w ones too."""
    counts, displacements = (spec[1], spec[2]) if len(spec) == 4 else (None, None)
    last = spec[len(spec) - 1]
    cdef bint is_w_form = not isinstance(last, (Datatype, str)) and hasattr(last, "__len__")
    if len(spec) == 3:
        counts = spec[1]
        if isinstance(counts, tuple) or (is_w_form and isinstance(counts, list)):
            counts, displacements = counts
    length = max([len(x) for x in (counts, displacements) if hasattr(x, "__len__")], default=1)
    datatypes = list(last) if is_w_form else [last] * length
    blocks = []
    for datatype, count, displacement in zip(
        datatypes, as_list(counts, len(datatypes)), as_list(displacements, len(datatypes))
    ):
        if isinstance(datatype, str):
            datatype = facts_of_typecode(datatype).datatype
        if isinstance(datatype, Datatype):
            if is_w_form:
                unit = 1
            else:
                unit = facts_of(datatype).extent
            offset = 0 if displacement is None else PyNumber_Index(displacement) * unit
            blocks.append((datatype, offset, 1 if count is None else PyNumber_Index(count)))
    return blocks


cdef bint is_plainly_on_host(object spec) except -1:
    cdef Description array
    if type(spec) is list or type(spec) is tuple:
        if len(spec) < 2:
            return False
        last = spec[len(spec) - 1]
        if not (
            type(last) in (str, int) or isinstance(last, Datatype) and not facts_of(last).is_derived
        ):
            return False
        spec = spec[0]
    if is_numpys_memory(spec) or spec is None or type(spec) is int:
        return True
    array = find_array(spec, ONLY_LOOKING)
    return array is not None and not (array.claims_cuda or is_on_device(&array.memory))


def holds_device_memory(spec) -> bool:
    """Whether a buffer argument of any mpi4py method reaches device memory.

    What is not a message at all gives False, and is left for mpi4py to refuse or ignore.
    """
    cdef Description array
    cdef Facts facts
    cdef bint is_list = isinstance(spec, (list, tuple))
    if is_list and not 2 <= len(spec) <= 4:
        return False
    source = spec[0] if is_list else spec
    address, length = int(BOTTOM), 0
    if source is not None and source is not BOTTOM:
        array = find_array(source, ONLY_LOOKING)
        if array is None:
            return False
        if is_on_device(&array.memory):
            return True
        address, length = array.address, array.nbytes
    if not is_list:
        return False
    try:
        blocks = blocks_of(spec)
    except (TypeError, ValueError):
        return False
    for datatype, offset, count in blocks:
        facts = facts_of(datatype)
        if 0 <= offset <= length and count < 2**62 and lies_within(facts, count, length - offset):
            continue
        if reaches_device(datatype, facts, address + offset, count):
            return True
    return False
