"""mpi4py's rules for the items of a message list, which messages and collectives share."""

from cpython.number cimport PyNumber_Index

from gpucomm._message.message cimport LAYOUT_BYTES

from mpi4py import MPI

from gpucomm._base.errors import BufferAccessError, BufferTypeError, BufferValueError
from gpucomm._message.views import OwnedDatatype

cdef type Datatype = MPI.Datatype


cdef tuple split_list(object spec, bint has_vectors):
    if spec is None:
        raise BufferTypeError("a message is an array, or a list that starts with one, not None")
    count = displacement = datatype = None
    cdef Py_ssize_t items = len(spec)
    if items == 2:
        source, count = spec
        if isinstance(count, Datatype) or isinstance(count, str):
            count, datatype = None, count
    elif items == 3:
        source, count, datatype = spec
    elif items == 4:
        source, count, displacement, datatype = spec
    else:
        raise BufferValueError(f"a message list has 2 to 4 items, not {items}")
    if items < 4 and (isinstance(count, tuple) or isinstance(count, list) and not has_vectors):
        if len(count) != 2:
            raise BufferValueError(f"expected (count, displacement), not {count!r}")
        count, displacement = count
    return source, count, displacement, datatype


cdef int64_t read_number(object number, str what) except -1:
    try:
        index = PyNumber_Index(number)
    except TypeError:
        raise BufferTypeError(f"the {what} must be an integer, not {number!r}") from None
    cdef int64_t value = index
    if value < 0:
        raise BufferValueError(f"the {what} is negative: {value}")
    return value


cdef int require_extent(Facts facts, str purpose) except -1:
    if facts.extent <= 0:
        fault = "is null" if facts.is_null else f"has extent {facts.extent}"
        raise BufferValueError(f"cannot {purpose}: the datatype {fault}")
    return 0


cdef int64_t displaced_bytes(object displacement, Facts facts, int64_t length) except -1:
    cdef int64_t items = read_number(displacement, "displacement")
    if items == 0:
        return 0
    require_extent(facts, "apply a displacement")
    if items > length // facts.extent:
        raise BufferValueError(
            f"the displacement {items} is past the buffer's {length // facts.extent} items"
        )
    return items * facts.extent


cdef int64_t infer_count(Facts facts, int64_t length) except -1:
    if length == 0:
        return 0
    require_extent(facts, "infer the count")
    cdef int64_t count = length // facts.extent
    if count * facts.extent != length:
        raise BufferValueError(
            f"cannot infer the count: the buffer's {length} bytes are not a multiple of the "
            f"datatype's extent, {facts.extent}"
        )
    return count


cdef bint lies_within(Facts facts, int64_t count, int64_t length) noexcept:
    cdef int64_t last = 0
    if facts.true_low < 0 or facts.extent < 0 or multiply_overflows(count - 1, facts.extent, &last):
        return False
    return last <= length - facts.true_high


cdef int check_view_form(Description array, Facts facts, object displacement) except -1:
    if facts.layout != LAYOUT_BYTES:
        problem, cure = "a derived datatype, or one with gaps,", "use it on the whole array"
    elif displacement is not None and read_number(displacement, "displacement"):
        problem, cure = "a displacement", "slice the view"
    else:
        return 0
    raise BufferAccessError(
        f"{problem} cannot apply to a view that is not contiguous (shape {array.shape}, "
        f"strides {array.strides}): {cure} instead"
    )


cdef object own_copy(object datatype):
    # Unlike Dup, this runs none of the program's attribute callbacks.
    return OwnedDatatype(datatype.Create_contiguous(1).Commit())
