"""What every public call passes through: it holds off signal handlers, raises what has failed since
the communicator's last call, and has a stuck call reported. A communicator's method first looks at
its handle, and is mpi4py's own on one that was never wrapped.
"""

cimport cython
from cpython.object cimport PyObject, PyObject_TypeCheck, PyTypeObject
from libc.string cimport memset

from gpucomm._base.signals cimport hold_signals, release_signals
from gpucomm._base.threads cimport monotonic_seconds
from gpucomm._comm.guards cimport is_plainly_on_host
from gpucomm._comm.handles cimport find_state
from gpucomm._mpi.internals cimport comm_fields, is_null
from gpucomm._p2p.api cimport (
    BlockedCall, CommView, begin_blocked_call, end_blocked_call, may_have_late_failures,
    raise_late_failure, start_p2p,
)
from gpucomm._progress.api cimport Activity, describe, is_reporting, label_of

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
    # Only for a communicator's method, whose `function` is for a wrapped handle.
    cdef object owner, original, if_host_only, if_plain, if_threadless
    # Only for a method that is mpi4py's own unless it meets device memory.
    cdef unsigned buffer_places  # one bit for each
    cdef tuple buffer_names
    cdef dict open_work  # it is not mpi4py's own while this has entries
    cdef dict __dict__
    cdef object __weakref__

    def __get__(self, instance, owner):
        return self if instance is None else MethodType(self, instance)

    def __call__(self, *arguments, **keywords):
        """Only so that the class has the name; `call` takes its place."""

    def __repr__(self):
        return repr(self.__wrapped__)

    def __reduce__(self):
        return self.__qualname__


cdef int check_late_failures(CommView comm_view) except -1:
    return raise_late_failure(comm_view.comm)


@cython.final
@cython.internal
cdef class Watch:
    cdef Activity activity
    cdef BlockedCall blocked_call
    cdef object kept
    cdef bint has_begun

    def __dealloc__(self):
        if self.has_begun:
            with nogil:
                end_blocked_call(&self.blocked_call)


cdef int begin_watch(Watch watch, const char *name, comm, CommView comm_view) except -1:
    cdef const char *label
    if not isinstance(comm, MPI.Comm) or not comm or not MPI.Is_initialized() or MPI.Is_finalized():
        return 0
    if comm_view is None:
        start_p2p()
        text = f"rank {comm.rank} of {comm.name or 'a communicator without a name'}"
        label = watch.kept = text.encode()
    else:
        label, watch.kept = label_of(comm_view.comm), comm_view
    memset(&watch.activity, 0, sizeof(Activity))
    describe(&watch.activity, label, name, NULL, 0, -1, -1)
    watch.activity.last_moved = monotonic_seconds()
    with nogil:
        begin_blocked_call(&watch.blocked_call, NULL, &watch.activity)
    watch.has_begun = True
    return 0


cdef extern from *:
    """
    #define unchecked(function, ...) function(__VA_ARGS__)
    """
    int check_late_failures_unraised "unchecked"(int (*)(CommView) except -1, CommView) noexcept
    int begin_watch_unraised "unchecked"(
        int (*)(Watch, const char *, object, CommView) except -1, Watch, const char *, object,
        CommView) noexcept
    int is_plainly_on_host_unraised "unchecked"(bint (*)(object) except -1, object) noexcept


cdef inline PyObject *enter(
    Entry self, function, CommView comm_view, PyObject *const *arguments, size_t count,
    PyObject *names,
) noexcept:
    """NULL with an exception set, which passes through and so gains no line in its traceback."""
    cdef Watch watch = None
    cdef PyObject *result = NULL
    cdef int code = 0
    cdef bint is_outermost = hold_signals()
    if is_outermost and PyVectorcall_NARGS(count):
        if (
            self.raises_late_failures and comm_view is not None
            and may_have_late_failures(comm_view.comm)
        ):
            code = check_late_failures_unraised(check_late_failures, comm_view)
        if code == 0 and is_reporting and self.watched_name is not None:
            watch = Watch.__new__(Watch)
            code = begin_watch_unraised(
                begin_watch, watch, self.watched_name, <object>arguments[0], comm_view
            )
    if code == 0:
        result = PyObject_Vectorcall(<PyObject *>function, arguments, count, names)
    release_signals()
    return result


cdef PyObject *call(
    PyObject *callable, PyObject *const *arguments, size_t count, PyObject *names,
) noexcept:
    return enter(<Entry>callable, (<Entry>callable).function, None, arguments, count, names)


cdef PyObject *call_with_state(
    Entry self, state, bint is_plain, PyObject *const *arguments, size_t count, PyObject *names,
) noexcept:
    cdef CommView comm_view = <CommView>state if type(state) is CommView else None
    function = self.if_host_only if comm_view is None else self.function
    if is_plain and self.if_plain is not None:
        function = self.if_plain
    elif self.if_threadless is not None and comm_view is not None and not is_plain:
        function = self.if_threadless if comm_view.state.lacks_threads else function
    return enter(self, function, comm_view, arguments, count, names)


cdef PyObject *call_by_handle(
    PyObject *callable, PyObject *const *arguments, size_t count, PyObject *names,
) noexcept:
    cdef PyObject *state = <PyObject *>None
    cdef bint is_plain = False
    if PyVectorcall_NARGS(count):
        if PyObject_TypeCheck(<object>arguments[0], <PyTypeObject *>(<Entry>callable).owner):
            state = find_state(arguments[0], &is_plain)
            # gpucomm's methods raise ERR_COMM, where some of Open MPI's calls would abort.
            if state == <PyObject *>None and is_null(<object>arguments[0], &comm_fields):
                return call(callable, arguments, count, names)
    if state == <PyObject *>None:
        return PyObject_Vectorcall(<PyObject *>(<Entry>callable).original, arguments, count, names)
    return call_with_state(<Entry>callable, <object>state, is_plain, arguments, count, names)


cdef PyObject *call_by_buffers(
    PyObject *callable, PyObject *const *arguments, size_t count, PyObject *names,
) noexcept:
    cdef Py_ssize_t place, positional = PyVectorcall_NARGS(count)
    cdef unsigned places = (<Entry>callable).buffer_places
    cdef int is_plain = not (<Entry>callable).open_work
    for place in range(positional + (0 if names == NULL else len(<tuple>names))):
        if is_plain > 0 and (
            places >> min(place, 31) & 1 if place < positional
            else (<tuple>names)[place - positional] in (<Entry>callable).buffer_names
        ):
            is_plain = is_plainly_on_host_unraised(is_plainly_on_host, <object>arguments[place])
    if is_plain > 0:
        return PyObject_Vectorcall(<PyObject *>(<Entry>callable).original, arguments, count, names)
    return NULL if is_plain < 0 else call(callable, arguments, count, names)


cdef Entry new_entry(vectorcallfunc vectorcall, function, model, bint is_watched):
    cdef Entry made = Entry.__new__(Entry)
    made.vectorcall, made.function = vectorcall, function
    made.watched_name = model.__name__.encode() if is_watched else None
    return functools.wraps(model)(made)


def entry(function, *, like=None, bint is_watched=False):
    """The function as a public call, with the name and signature of `like`. To be watched, it must
    take a communicator first."""
    return new_entry(call, function, function if like is None else like, is_watched)


def buffer_entry(function, original, buffers, dict open_work=None):
    """What replaces a method whose parameters with these names take buffers. While all are plainly
    on the host, and `open_work` is empty, a call goes straight to the original."""
    cdef Entry made = new_entry(call_by_buffers, function, original, False)
    code = original.__code__
    parameters = code.co_varnames[:code.co_argcount]
    made.buffer_places = sum([1 << parameters.index(name) for name in buffers])
    made.buffer_names, made.original, made.open_work = tuple(buffers), original, open_work
    return made


def comm_entry(
    owner: type, original, *, if_wrapped, if_host_only, if_plain, if_threadless,
    bint raises_late_failures, bint is_watched,
):
    """What replaces a method of a communicator class. With `if_plain` None, a view from `plain`
    goes by its handle too. `if_threadless`, or else `if_wrapped`, is for one that lacks threads."""
    cdef Entry made = new_entry(call_by_handle, if_wrapped, original, is_watched)
    made.owner, made.original = owner, original
    made.if_host_only, made.if_plain, made.if_threadless = if_host_only, if_plain, if_threadless
    made.raises_late_failures = raises_late_failures
    return made


cdef Entry sample = Entry.__new__(Entry)
call_as_methods_are(<PyTypeObject *>Entry, <char *>&sample.vectorcall - <char *><PyObject *>sample)
signals.install()
