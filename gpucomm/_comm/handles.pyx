"""What gpucomm knows of each communicator's handle, whichever Python object holds it.

MPI reuses a freed handle's value at once, and C code may free one unseen. So an entry counts only
while an attribute of the communicator vouches for it: the communicator, which closes as it is
deleted, or a mark. All of this needs the GIL.
"""

cimport cython
from cpython.object cimport PyTypeObject
from libc.string cimport memset

from gpucomm._base.threads cimport atomic_load
from gpucomm._mpi.internals cimport comm_fields, copy_handle, handle_in, handle_of, is_null
from gpucomm._mpi.table cimport Handle, mpi
from gpucomm._progress.api cimport FROM_CALL, spin

import enum

from mpi4py import MPI

cdef extern from "Python.h":
    PyObject *_PyType_Lookup(PyTypeObject *kind, object name)

# Not by getattr, which for an empty slot would run a subclass's `__getattr__`.
cdef extern from *:
    """
    #include <structmember.h>
    static PyObject *in_slot(PyObject *value, PyObject *slot) {
        if (!Py_IS_TYPE(slot, &PyMemberDescr_Type)) return NULL;
        return *(PyObject **)((char *)value + ((PyMemberDescrObject *)slot)->d_member->offset);
    }
    """
    PyObject *in_slot(PyObject *value, PyObject *slot)

cdef enum:
    CACHE_SIZE = 64


class HostOnly(enum.IntEnum):
    """A handle on which MPI gets host copies of device buffers, as on those made from it."""

    UNWRAPPED = 1
    INTERCOMM = 2  # whose ranks all use gpucomm, so that `Merge` may wrap its result


@cython.final
cdef class ViewOptions:
    """What one object has apart from its handle. With no CommView, that is the handle's."""

    cdef readonly CommView comm_view
    cdef readonly bint is_plain

    def __init__(self, CommView comm_view, bint is_plain):
        self.comm_view, self.is_plain = comm_view, is_plain


cdef struct Cached:
    Handle handle
    PyObject *state  # NULL if this says nothing


VIEW_SLOT = "_gpucomm_view"
cdef str view_slot = VIEW_SLOT
cdef object Comm = MPI.Comm, COMM_NULL = MPI.COMM_NULL
cdef tuple HOST_ONLY = (None, *HostOnly)
cdef object unwrapped = HostOnly.UNWRAPPED
cdef Py_ssize_t size_without_slots = Comm.__basicsize__
cdef Handle world = handle_of(MPI.COMM_WORLD)
cdef Handle comm_self = handle_of(MPI.COMM_SELF)

cdef dict states = {}
cdef Cached cache[CACHE_SIZE]  # in front of it, since a look in a dict is a twentieth of a message
cdef set being_freed = set()  # a handle leaves it as soon as its entry changes
cdef list held_back = []  # objects to which an Idup is yet to give a handle, with their CommViews
cdef Py_ssize_t next_pruning = 0
cdef int mark_key = 0
cdef bint has_mark_key = False


cdef inline Cached *place_in_cache(Handle handle) noexcept:
    return &cache[(handle ^ handle >> 9 ^ handle >> 26) % CACHE_SIZE]


cdef int set_state(Handle handle, state) except -1:
    previous = states.pop(handle, None)  # its destructor must not run before the table is whole
    being_freed.discard(handle)
    if state is not None:
        states[handle] = state
    memset(place_in_cache(handle), 0, sizeof(Cached))
    del previous
    return 0


cdef inline bint is_closed(PyObject *comm_view) noexcept:
    return atomic_load(&(<CommView>comm_view).comm.closed) > 0


cdef int copy_mark(
    Handle _comm, int _key, void *_state, void *value, void **copy, int *is_copied,
) noexcept nogil:
    copy[0], is_copied[0] = value, 1
    return 0


cdef int delete_mark(Handle _comm, int _key, void *_value, void *_state) noexcept nogil:
    return 0


cdef PyObject *look_up(Handle handle) noexcept:
    cdef void *mark = NULL
    cdef int is_marked = 0
    cdef bint is_predefined = handle == world or handle == comm_self
    cdef Cached *cached = place_in_cache(handle)
    state = states.get(handle)
    if type(state) is CommView and is_closed(<PyObject *>state):
        forget_if_closed(handle)
        return look_up(handle)
    if state is None or type(state) is CommView or is_predefined:
        cached[0] = Cached(handle, <PyObject *>state)
        return cached.state
    if has_mark_key and not MPI.Is_finalized():
        if mpi.get_attribute(handle, mark_key, &mark, &is_marked) == 0 and is_marked:
            return <PyObject *>HOST_ONLY[<size_t>mark]
    set_state(handle, None)
    return <PyObject *>None


cdef void forget_if_closed(Handle handle) noexcept:
    """Another thread may have been given that handle again."""
    state = states.get(handle)
    if type(state) is CommView and is_closed(<PyObject *>state):
        # The predefined communicators close as MPI finalises.
        set_state(handle, unwrapped if handle == world or handle == comm_self else None)


cdef void admit_held_back() noexcept:
    for entry in tuple(held_back):
        comm, comm_view = entry
        if comm_view.state.is_closed or not is_null(comm, &comm_fields):
            held_back[:] = [other for other in held_back if other is not entry]
            if not comm_view.state.is_closed:
                set_state(handle_of(comm), comm_view)


cdef inline PyObject *state_of_handle(Handle handle) noexcept:
    if held_back:
        admit_held_back()
    cdef Cached *cached = place_in_cache(handle)
    if cached.handle != handle or cached.state == NULL:
        return look_up(handle)
    if cached.state.ob_type == <PyTypeObject *>CommView and is_closed(cached.state):
        return look_up(handle)
    return cached.state


cpdef ViewOptions options_of(comm):
    cdef PyObject *slot = _PyType_Lookup((<PyObject *>comm).ob_type, view_slot)
    cdef PyObject *view = NULL if slot == NULL else in_slot(<PyObject *>comm, slot)
    return (
        <ViewOptions>view if view != NULL and view.ob_type == <PyTypeObject *>ViewOptions else None
    )


cdef PyObject *state_of_view(comm, bint *is_plain) noexcept:
    cdef ViewOptions view = options_of(comm)
    if view is not None:
        is_plain[0] = view.is_plain
        if view.comm_view is not None:
            if not is_closed(<PyObject *>view.comm_view):
                return <PyObject *>view.comm_view
            if handle_of(comm) not in (world, comm_self):
                copy_handle(comm, COMM_NULL)  # C code has freed it
    cdef PyObject *state = state_of_handle(handle_of(comm))
    if state == <PyObject *>None and not is_null(comm, &comm_fields):
        return <PyObject *>unwrapped  # whoever calls gpucomm's class expects more than mpi4py
    return state


cdef PyObject *find_state(PyObject *comm, bint *is_plain) noexcept:
    cdef PyTypeObject *kind = comm.ob_type
    is_plain[0] = False
    if kind.tp_basicsize != size_without_slots and _PyType_Lookup(kind, view_slot) != NULL:
        return state_of_view(<object>comm, is_plain)
    return state_of_handle(handle_in(comm, &comm_fields))


cdef inline PyObject *checked(comm) except NULL:
    if not isinstance(comm, <type>Comm):
        raise TypeError(f"expected an MPI.Comm, got {type(comm).__name__}")
    return <PyObject *>comm


cpdef CommView comm_view_of(comm):
    cdef bint is_plain
    state = <object>find_state(checked(comm), &is_plain)
    if type(state) is not CommView:  # another thread has freed it
        raise MPI.Exception(MPI.ERR_COMM)
    return <CommView>state


cpdef CommView require_open(CommView comm_view):
    """Raises if Idup is still making its communicator."""
    if atomic_load(&comm_view.comm.closed) < 0:
        raise MPI.Exception(MPI.ERR_COMM)
    return comm_view


cpdef CommView usable_comm_view(comm):
    """None if the handle is not wrapped."""
    cdef bint is_plain
    state = <object>find_state(checked(comm), &is_plain)
    return require_open(<CommView>state) if type(state) is CommView else None


def state_of(comm: MPI.Comm) -> CommView | HostOnly | None:
    """A view's CommView is its own."""
    cdef bint is_plain
    return <object>find_state(checked(comm), &is_plain)


def handle_state(comm: MPI.Comm) -> CommView | HostOnly | None:
    """The same without regard to views, once an Idup that is held back has given it a handle."""
    cdef int idle_passes = 0
    while not comm and any([comm is it and not end.state.is_closed for it, end in held_back]):
        with nogil:
            spin(FROM_CALL, &idle_passes)
    state_of(comm)  # which makes a view null if its communicator is gone
    return <object>state_of_handle(handle_of(comm))


cpdef CommView register(comm, CommState state):
    """From here on, every object with this handle has that state."""
    global next_pruning
    cdef CommView comm_view = CommView.__new__(CommView, state)
    if len(states) >= next_pruning:  # of those that C code has freed
        for handle in list(states):
            forget_if_closed(handle)
        next_pruning = 2 * len(states) + 4
    state.add_member(comm)
    if is_null(<object>checked(comm), &comm_fields):
        held_back.append((comm, comm_view))
    else:
        set_state(handle_of(comm), comm_view)
    return comm_view


def free_host_only(free, comm: MPI.Comm) -> None:
    """Its entry serves the attributes' callbacks, and must then go, or a duplicate's inherited mark
    would revive it. By then the handle may be another thread's."""
    cdef Handle handle = handle_in(checked(comm), &comm_fields)
    being_freed.add(handle)
    try:
        free(comm)
        if handle in being_freed:
            set_state(handle, None)
    finally:
        being_freed.discard(handle)


def mark(comm: MPI.Comm, state: HostOnly, *, bint is_inherited=False) -> None:
    """A duplicate inherits the mark, and so needs no MPI call, which Idup's result may not have.
    The predefined communicators are never freed, and may be marked before MPI starts."""
    global has_mark_key
    cdef Handle handle = handle_in(checked(comm), &comm_fields)
    cdef int code = 0
    if handle == comm_fields.null:
        return
    if not is_inherited and (handle not in (world, comm_self) or MPI.Is_initialized()):
        if not has_mark_key:
            code = mpi.create_keyval(<void *>copy_mark, delete_mark, &mark_key, NULL)
            has_mark_key = code == 0
        code = code or mpi.set_attribute(handle, mark_key, <void *><size_t>state)
    if code != 0:
        raise MPI.Exception(code)
    set_state(handle, state)
