"""Writes to mpi4py's objects and classes, which it offers no way to do."""

from cpython.object cimport PyTypeObject
from libc.string cimport memcpy

from gpucomm._mpi.table cimport comm_slot, message_slot, mpi, request_slot

from mpi4py import MPI

from gpucomm._base.errors import GpucommError

cdef extern from "Python.h":
    unsigned long Py_TPFLAGS_IMMUTABLETYPE

cdef object Comm = MPI.Comm, Request = MPI.Request, Message = MPI.Message


cdef object unsupported(str cause):
    return GpucommError(f"gpucomm cannot work with this Python or this mpi4py: {cause}")


cdef Fields describe(null_object, void *handle, size_t handle_size) noexcept:
    cdef Fields fields = Fields(<char *>handle - <char *><PyObject *>null_object, 0, False, 0)
    fields.has_narrow_handle = handle_size == sizeof(uint32_t)
    fields.null = handle_in(<PyObject *>null_object, &fields)
    return fields


cdef int find_kept(kind, Fields *fields) except -1:
    """By trial, since the layout depends on the MPI. A word that holds None in a new object is a
    field for an object, and so may be given another."""
    sample, marker = kind(), object()
    for offset in range(sizeof(PyObject), kind.__basicsize__, sizeof(PyObject *)):
        fields.kept = offset
        if (<void **>(<char *><PyObject *>sample + fields.kept))[0] == <void *>None:
            keep_in(sample, fields, marker)
            copy = kind(sample)
            keep_in(sample, fields, None)
            if kept_in(copy, fields) is marker:
                return 0
    raise unsupported(f"a copy of a {kind.__name__} does not keep its buffer")


cdef const Fields *fields_of(value) except NULL:
    if isinstance(value, Request):
        return &request_fields
    if isinstance(value, Message):
        return &message_fields
    raise TypeError(f"expected an MPI.Request or an MPI.Message, got {type(value).__name__}")


def kept_by(value: MPI.Request | MPI.Message) -> object:
    return kept_in(value, fields_of(value))


def keep(value: MPI.Request | MPI.Message, kept: object) -> None:
    keep_in(value, fields_of(value), kept)


cpdef copy_handle(target, source):
    if isinstance(target, Comm):
        memcpy(comm_slot(target), comm_slot(source), mpi.comm_size)
    elif target is not source:  # which another thread may be waiting for
        memcpy(request_slot(target), request_slot(source), mpi.request_size)


def replace(owner: object, name: str, value: object) -> None:
    """`setattr`, for a module or for a class that is immutable, as mpi4py's are."""
    cdef PyTypeObject *kind = <PyTypeObject *>owner if isinstance(owner, type) else NULL
    cdef bint is_immutable = kind != NULL and kind.tp_flags & Py_TPFLAGS_IMMUTABLETYPE != 0
    if is_immutable:
        kind.tp_flags &= ~Py_TPFLAGS_IMMUTABLETYPE
    try:
        setattr(owner, name, value)
    finally:
        if is_immutable:
            kind.tp_flags |= Py_TPFLAGS_IMMUTABLETYPE
    found = getattr(owner, name)  # through the interpreter's cache, as any caller's lookup goes
    if getattr(found, "__func__", found) is not getattr(value, "__func__", value):
        raise unsupported(f"{owner.__name__}.{name} cannot be replaced")


comm_fields = describe(MPI.COMM_NULL, comm_slot(MPI.COMM_NULL), mpi.comm_size)
request_fields = describe(MPI.REQUEST_NULL, request_slot(MPI.REQUEST_NULL), mpi.request_size)
message_fields = describe(MPI.MESSAGE_NULL, message_slot(MPI.MESSAGE_NULL), mpi.message_size)
find_kept(Request, &request_fields)
find_kept(Message, &message_fields)
