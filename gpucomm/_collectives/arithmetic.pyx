"""Matches MPI's operations and datatypes with the kernels'."""

from libc.stdint cimport int64_t
from libc.string cimport memset

from gpucomm._arrays.elements cimport element_of
from gpucomm._collectives.plan cimport op_handle
from gpucomm._driver.context cimport expect_foreign_code
from gpucomm._kernels.reduce cimport (
    GC_BAND, GC_BFLOAT16, GC_BOOL, GC_BOR, GC_BXOR, GC_COMPLEX64, GC_COMPLEX128, GC_FLOAT16,
    GC_FLOAT32, GC_FLOAT64, GC_INT8, GC_INT16, GC_INT32, GC_INT64, GC_LAND, GC_LOR, GC_LXOR, GC_MAX,
    GC_MIN, GC_PROD, GC_SUM, GC_UINT8, GC_UINT16, GC_UINT32, GC_UINT64, can_reduce,
)
from gpucomm._message.datatypes cimport Facts, is_stand_in
from gpucomm._message.message cimport LAYOUT_BYTES
from gpucomm._mpi.table cimport Handle, mpi, op_slot

from mpi4py import MPI

from gpucomm._base.errors import BufferTypeError, BufferValueError

cdef dict operators = {
    op.handle: operator for op, operator in [
        (MPI.SUM, GC_SUM), (MPI.PROD, GC_PROD), (MPI.MAX, GC_MAX), (MPI.MIN, GC_MIN),
        (MPI.LAND, GC_LAND), (MPI.LOR, GC_LOR), (MPI.LXOR, GC_LXOR),
        (MPI.BAND, GC_BAND), (MPI.BOR, GC_BOR), (MPI.BXOR, GC_BXOR),
    ]
}
# Datatypes by name, with the element for each size that they may have.
cdef dict FAMILIES = {
    "SIGNED_CHAR SHORT INT LONG LONG_LONG INT8_T INT16_T INT32_T INT64_T AINT OFFSET COUNT "
    "INTEGER INTEGER1 INTEGER2 INTEGER4 INTEGER8": {
        1: GC_INT8, 2: GC_INT16, 4: GC_INT32, 8: GC_INT64
    },
    "UNSIGNED_CHAR UNSIGNED_SHORT UNSIGNED UNSIGNED_LONG UNSIGNED_LONG_LONG UINT8_T UINT16_T "
    "UINT32_T UINT64_T": {1: GC_UINT8, 2: GC_UINT16, 4: GC_UINT32, 8: GC_UINT64},
    "FLOAT DOUBLE FLOAT32_T FLOAT64_T REAL DOUBLE_PRECISION REAL4 REAL8": {
        4: GC_FLOAT32, 8: GC_FLOAT64
    },
    "C_FLOAT_COMPLEX C_DOUBLE_COMPLEX CXX_FLOAT_COMPLEX CXX_DOUBLE_COMPLEX COMPLEX DOUBLE_COMPLEX "
    "COMPLEX8 COMPLEX16": {8: GC_COMPLEX64, 16: GC_COMPLEX128},
    "C_BOOL CXX_BOOL": {1: GC_BOOL},
}
cdef dict elements = None  # by handle; made on first use, when MPI is running
cdef set defined_operations = set()  # each with a datatype that MPI has it for
cdef Handle last_op = 0, last_datatype = 0
cdef object BYTE_HANDLE = MPI.BYTE.handle
# An array's element and MPI's datatype, for each of the 16-bit floats.
cdef list HALVES = [
    (GC_FLOAT16, element_of("float16"), getattr(MPI, "FLOAT16_T", None)),
    (GC_BFLOAT16, element_of("bfloat16"), getattr(MPI, "BFLOAT16_T", None)),
]


cdef dict elements_by_handle():
    global elements
    if elements is not None:
        return elements
    found = {}
    for names, by_size in FAMILIES.items():
        for name in names.split():
            datatype = getattr(MPI, name, None)
            try:
                if datatype and datatype.Get_size() in by_size:
                    found[datatype.handle] = by_size[datatype.Get_size()]
            except MPI.Exception:
                pass  # this MPI has the name, but was built without the type
    elements = found
    return found


cdef object half_element(Argument argument):
    if argument.facts.size != 2:
        return None
    for code, element, datatype in HALVES:
        if argument.datatype is None:
            if argument.array.element is element:
                return code
        elif argument.datatype is datatype or datatype and datatype == argument.facts.datatype:
            return code
    return None


cdef int refuse_stand_in(Argument argument, op) except -1:
    if argument is None or argument.datatype is not None:
        return 0
    if is_stand_in(argument.array, argument.facts) and op.is_predefined:
        raise BufferTypeError(
            f"cannot reduce elements of type {argument.array.element.name}, for which MPI has no "
            "arithmetic: convert the array, name a datatype, or define an operation"
        )
    return 0


class _OperationError(MPI.Exception):
    """MPI's own error, whose text would name neither the type nor the cure."""

    __module__, __qualname__ = MPI.Exception.__module__, MPI.Exception.__qualname__

    def __str__(self):
        return self.text

    def __reduce__(self):
        return MPI.Exception, (self.Get_error_code(),)


cdef object operation_error(Handle op, str elements, element):
    names = {it.handle: name for name, it in vars(MPI).items() if isinstance(it, MPI.Op)}
    cure = "convert the array to a type that has it"
    if element == GC_BOOL:
        cure = "use MPI.LOR for any, MPI.LAND for all, or convert the array to integers"
    error = _OperationError(MPI.ERR_OP)
    error.text = f"MPI.{names.get(op)} is not defined for {elements}: {cure}"
    return error


cdef int check_operation(Handle op, Facts facts) except -1:
    """On every rank, at the call. In a schedule only some ranks would find out, and too late."""
    global last_op, last_datatype
    cdef int64_t left[8]
    cdef int64_t right[8]
    if op == last_op and facts.handle == last_datatype:
        return 0
    if (op, facts.handle) not in defined_operations and op in operators:
        memset(left, 0, sizeof(left))
        memset(right, 0, sizeof(right))
        if mpi.reduce_local(left, right, 1, facts.handle, op) != 0:
            raise operation_error(op, facts.datatype.name, elements_by_handle().get(facts.handle))
        defined_operations.add((op, facts.handle))
    last_op, last_datatype = op, facts.handle
    return 0


cdef int read_reduction(Reduction *reduction, op, Argument sent, Argument received) except -1:
    cdef Argument argument = received if sent is None else sent
    cdef Facts facts = argument.facts
    reduction.op = op_slot(op)
    reduction.is_user_defined = not op.is_predefined
    if reduction.is_user_defined:
        expect_foreign_code()
    half = half_element(argument)
    if sent is not None and received is not None:
        if facts.handle != received.facts.handle or half != half_element(received):
            raise BufferValueError("the send and receive buffers have different datatypes")
    reduction.datatype, reduction.item_size = facts.handle, facts.size
    reduction.is_packed = facts.layout == LAYOUT_BYTES
    reduction.extent = facts.extent
    reduction.true_low, reduction.true_high = facts.true_low, facts.true_high
    if half is None:
        refuse_stand_in(sent, op)
        refuse_stand_in(received, op)
        if not (reduction.is_user_defined or facts.is_derived) and argument.side.operand.count:
            check_operation(op_handle(reduction), facts)
    elif not reduction.is_user_defined:
        operator = operators.get(op_handle(reduction))
        if operator is None or not can_reduce(operator, half):
            raise operation_error(op_handle(reduction), "16-bit floats", None)
        reduction.operator, reduction.element = operator, half
        reduction.is_half = reduction.is_ours = True
    return 0


cdef int choose_arithmetic(Reduction *reduction, op) except -1:
    operator = operators.get(op_handle(reduction))
    reduction.commutes = operator is not None or op.Is_commutative()
    if reduction.is_half or operator is None:
        return 0
    element = elements_by_handle().get(reduction.datatype)
    if reduction.datatype == BYTE_HANDLE and operator in (GC_BAND, GC_BOR, GC_BXOR):
        element = GC_UINT8
    if element is not None and can_reduce(operator, element):
        reduction.operator, reduction.element, reduction.is_ours = operator, element, True
    return 0
