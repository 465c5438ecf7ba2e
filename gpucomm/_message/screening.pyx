"""Looks for device memory in the arguments of methods that cannot take it."""

from cpython.number cimport PyNumber_Index

from gpucomm._arrays.description cimport Description
from gpucomm._arrays.protocols cimport ONLY_LOOKING, find_array
from gpucomm._driver.pointer cimport is_on_device
from gpucomm._message.datatypes cimport Facts, facts_of, facts_of_typecode, reaches_device
from gpucomm._message.forms cimport lies_within

from mpi4py import MPI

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
