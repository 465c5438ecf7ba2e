"""What every public call passes through: it holds off signal handlers, raises what has failed since
the communicator's last call, and has a stuck call reported.
"""

cimport cython
from cpython.object cimport PyObject, PyTypeObject
from libc.string cimport memset

from gpucomm._base.signals cimport hold_signals, release_signals
from gpucomm._base.threads cimport monotonic_seconds
from gpucomm._transport.activity cimport Activity, describe, is_reporting, label_of
from gpucomm._transport.channel cimport start_transport
from gpucomm._transport.endpoint cimport Endpoint
from gpucomm._transport.late_failures cimport may_have_late_failures, raise_late_failure
from gpucomm._transport.vigil cimport Vigil, begin_vigil, end_vigil

import functools
from types import MethodType

from mpi4py import MPI

from gpucomm._base import signals

# A `__call__` would pack the arguments and bind the method, for a tenth of a small message's time.
cdef extern from *:
    """
    static void call_as_methods_are(PyTypeObject *type, Py_ssize_t offset) {
        type->tp_vectorcall_offset = offset;
        type->tp_call = PyVectorcall_Call;
        type->tp_flags |= Py_TPFLAGS_HAVE_VECTORCALL | Py_TPFLAGS_METHOD_DESCRIPTOR;
        PyType_Modified(type);
    }
    """
    ctypedef PyObject *(*vectorcallfunc)(PyObject *, PyObject *const *, size_t, PyObject *) noexcept
    PyObject *PyObject_Vectorcall(PyObject *, PyObject *const *, size_t, PyObject *)
    Py_ssize_t PyVectorcall_NARGS(size_t)
    void call_as_methods_are(PyTypeObject *type, Py_ssize_t offset)


@cython.final
@cython.internal
cdef class Entry:
    cdef vectorcallfunc vectorcall
    cdef object function
    cdef bint raises_late_failures
    cdef bytes watched_name  # None unless it can block where no operation shows it
    cdef dict __dict__

    def __get__(self, instance, owner):
        return self if instance is None else MethodType(self, instance)

    def __call__(self, *arguments, **keywords):
        """Only so that the class has the name; `call` takes its place."""

    def __repr__(self):
        return repr(self.function)

    def __reduce__(self):
        return self.__qualname__


cdef int check_late_failures(comm) except -1:
    cdef Endpoint endpoint = getattr(comm, "_endpoint", None)
    return 0 if endpoint is None else raise_late_failure(endpoint.channel)


@cython.final
@cython.internal
cdef class Watch:
    cdef Activity activity
    cdef Vigil vigil
    cdef object kept
    cdef bint has_begun

    def __dealloc__(self):
        if self.has_begun:
            with nogil:
                end_vigil(&self.vigil)


cdef int begin_watch(Watch watch, const char *name, comm) except -1:
    cdef const char *label
    if not isinstance(comm, MPI.Comm) or not comm or not MPI.Is_initialized() or MPI.Is_finalized():
        return 0
    cdef Endpoint endpoint = getattr(comm, "_endpoint", None)
    if endpoint is None:
        start_transport()
        text = f"rank {comm.rank} of {comm.name or 'a communicator without a name'}"
        label = watch.kept = text.encode()
    else:
        label, watch.kept = label_of(endpoint.channel), endpoint
    memset(&watch.activity, 0, sizeof(Activity))
    describe(&watch.activity, label, name, NULL, 0, -1, -1)
    watch.activity.last_moved = monotonic_seconds()
    with nogil:
        begin_vigil(&watch.vigil, NULL, &watch.activity)
    watch.has_begun = True
    return 0


cdef extern from *:
    """
    #define unchecked(function, ...) function(__VA_ARGS__)
    """
    int check_late_failures_unraised "unchecked"(int (*)(object) except -1, object) noexcept
    int begin_watch_unraised "unchecked"(
        int (*)(Watch, const char *, object) except -1, Watch, const char *, object) noexcept


cdef PyObject *call(
    PyObject *callable, PyObject *const *arguments, size_t count, PyObject *names,
) noexcept:
    """NULL with an exception set, which passes through and so gains no line in its traceback."""
    cdef Entry self = <Entry>callable
    cdef Watch watch = None
    cdef PyObject *result = NULL
    cdef int code = 0
    cdef bint is_outermost = hold_signals()
    if is_outermost and PyVectorcall_NARGS(count):
        if self.raises_late_failures and may_have_late_failures():
            code = check_late_failures_unraised(check_late_failures, <object>arguments[0])
        if code == 0 and is_reporting and self.watched_name is not None:
            watch = Watch.__new__(Watch)
            code = begin_watch_unraised(begin_watch, watch, self.watched_name, <object>arguments[0])
    if code == 0:
        result = PyObject_Vectorcall(<PyObject *>self.function, arguments, count, names)
    release_signals()
    return result


def entry(function, *, bint raises_late_failures=False, bint is_watched=False):
    """The function or method as a public call. Either option needs a communicator first."""
    cdef Entry made = Entry.__new__(Entry)
    made.vectorcall, made.function = call, function
    made.raises_late_failures = raises_late_failures
    made.watched_name = function.__name__.encode() if is_watched else None
    return functools.wraps(function)(made)


cdef Entry sample = Entry.__new__(Entry)
call_as_methods_are(<PyTypeObject *>Entry, <char *>&sample.vectorcall - <char *><PyObject *>sample)
signals.install()
