from cpython.object cimport PyObject
from cpython.ref cimport Py_INCREF, Py_XDECREF
from libc.stdint cimport uint32_t

from gpucomm._mpi.table cimport Handle


# Where mpi4py's objects have a handle, and what a request or a message keeps alive. Copies take
# over the latter, and mpi4py drops it from a request that it finds null.
cdef struct Fields:
    Py_ssize_t handle
    Py_ssize_t kept
    bint has_narrow_handle
    Handle null


cdef Fields comm_fields, request_fields, message_fields

# All need the GIL, and an object of the class that `fields` describes.


cdef inline Handle handle_in(PyObject *value, const Fields *fields) noexcept:
    cdef char *field = <char *>value + fields.handle
    return (<uint32_t *>field)[0] if fields.has_narrow_handle else (<Handle *>field)[0]


cdef inline Handle handle_of(comm) noexcept:
    return handle_in(<PyObject *>comm, &comm_fields)


cdef inline bint is_null(object value, const Fields *fields) noexcept:
    return handle_in(<PyObject *>value, fields) == fields.null


cdef inline object kept_in(object value, const Fields *fields):
    return <object>(<PyObject **>(<char *><PyObject *>value + fields.kept))[0]


cdef inline void keep_in(object value, const Fields *fields, object kept) noexcept:
    cdef PyObject **field = <PyObject **>(<char *><PyObject *>value + fields.kept)
    cdef PyObject *previous = field[0]
    Py_INCREF(kept)
    field[0] = <PyObject *>kept
    Py_XDECREF(previous)


cpdef copy_handle(object target, object source)
