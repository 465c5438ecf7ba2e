"""mpi4py's Request. The handle is real, so mpi4py's own Waitall works on it too.

Completing it through this class is quicker, raises gpucomm's own errors in place of MPI's code
for them, and lets go of the buffer at once.
"""

from cpython.mem cimport PyMem_Free, PyMem_Malloc
from cpython.object cimport PyObject, PyTypeObject
from cpython.ref cimport Py_INCREF, Py_XDECREF
from libc.string cimport memcpy

from gpucomm._base.threads cimport atomic_load, atomic_publish
from gpucomm._comm.waiting cimport Awaited, wait_for_all, wait_for_one
from gpucomm._mpi.table cimport is_inside_pass, mpi, request_slot
from gpucomm._transport.engine cimport (
    FROM_CALL, active_operations, advance_now, attend, poll, spin, wait_for,
)
from gpucomm._transport.legs cimport Pending
from gpucomm._transport.operation cimport Operation
from gpucomm._transport.owners cimport drop_finished_owners, settle_owner, take_on_owner

import functools

from mpi4py import MPI


# Going through Python's attribute and call machinery would cost as much as the MPI call.
cdef extern from *:
    """
    #include <structmember.h>
    #define offset_of_slot(descriptor) (((PyMemberDescrObject *)(descriptor))->d_member->offset)
    #define truth_as(type, value) ((type)->tp_as_number->nb_bool(value))
    #define allocate_as(base, type, arguments) ((base)->tp_new((type), (arguments), NULL))
    """
    Py_ssize_t offset_of_slot(object descriptor)
    int truth_as(PyTypeObject *type, object value) except -1
    object allocate_as(PyTypeObject *base, PyTypeObject *type, tuple arguments)
    bint is_instance "PyObject_TypeCheck"(object value, PyTypeObject *type)

cdef object PlainRequest = MPI.Request
cdef object MPIException = MPI.Exception


cdef inline bint is_active(request) except -1:
    """Only for an MPI.Request."""
    return truth_as(<PyTypeObject *>PlainRequest, request)


cdef inline PyObject **slot_at(request, Py_ssize_t offset) noexcept:
    return <PyObject **>(<char *><PyObject *>request + offset)


cdef inline object pending_of(request):
    if not is_instance(request, <PyTypeObject *>request_class):
        return None
    cdef PyObject *pending = slot_at(request, pending_offset)[0]
    return None if pending == NULL else <object>pending


cdef inline void store(PyObject **slot, value) noexcept:
    cdef PyObject *previous = slot[0]
    Py_INCREF(value)
    slot[0] = <PyObject *>value
    Py_XDECREF(previous)


cdef void set_pending(request, pending) noexcept:
    cdef PyObject **own = slot_at(request, pending_offset)
    cdef PyObject **copied = slot_at(request, copied_offset)
    # A copy in a plain class may outlive this request, so it must keep the buffer alive too. An
    # operation keeps its own, and what mpi4py has put there stays.
    if copied[0] == <PyObject *>None or copied[0] == own[0]:
        store(copied, None if type(pending) is Pending else pending)
    store(own, pending)


cdef inline Operation *claim(request) except? NULL:
    """Its operation, if that is unfinished. No failure is logged until `let_go_if_complete`."""
    pending = pending_of(request)
    if type(pending) is not Pending:
        return NULL
    cdef Operation *operation = (<Pending>pending).operation
    atomic_publish(&operation.claimed, 1)
    return NULL if atomic_load(&operation.finished) or not is_active(request) else operation


cdef inline int prepare_wait(request, Awaited *awaited) except -1:
    """`end_wait` must follow, on every way out."""
    awaited.slot = <char *><PyObject *>request + handle_offset
    awaited.operation = claim(request)
    if awaited.operation != NULL:
        take_on_owner(awaited.operation)
    return 0


cdef inline void end_wait(const Awaited *awaited) noexcept:
    if awaited.operation != NULL:
        settle_owner(awaited.operation)


cdef inline bint is_bare(request) noexcept:
    """Whether it is no more than a handle to mpi4py, and not a persistent one."""
    return type(request) is request_class and slot_at(request, copy_mark_offset)[0] == NULL


cdef Py_ssize_t offset_of_handle(request) except -1:
    return <char *>request_slot(request) - <char *><PyObject *>request


cdef Py_ssize_t offset_of_copied_field() except -1:
    """That of `ob_buf`, where mpi4py keeps a request's buffer, and which its copies take over.

    It is found by trial, since the layout depends on the MPI. A word that holds None in a new
    request is a field for an object, and so may be given another.
    """
    cdef Py_ssize_t offset = sizeof(PyObject)
    request, marker = PlainRequest(), object()
    while offset < PlainRequest.__basicsize__:
        if slot_at(request, offset)[0] == <PyObject *>None:
            store(slot_at(request, offset), marker)
            copy = PlainRequest(request)
            store(slot_at(request, offset), None)
            if slot_at(copy, offset)[0] == <PyObject *>marker:
                return offset
        offset += sizeof(PyObject *)
    return pending_offset  # this mpi4py's copies do not keep a buffer alive, even its own


def _turning_engine(str name):
    """mpi4py's wait, as a loop of its test for as long as the engine has work.

    Not a loop of Get_status, after which MPICH forgets a persistent request's status.
    """
    wait = getattr(PlainRequest, name)
    test = getattr(PlainRequest, name.replace("Wait", "Test").replace("wait", "test"))
    cdef bint returns_objects = name.islower()

    def method(*arguments, **keywords):
        cdef int idle_turns = 0
        while atomic_load(&active_operations):
            result = test(*arguments, **keywords)
            if result[0] if returns_objects else result:
                return result[1] if returns_objects else True
            with nogil:
                spin(FROM_CALL, &idle_turns)
        return wait(*arguments, **keywords)

    return method


cdef int raise_own_error(requests) except -1:
    for request in requests:
        pending = pending_of(request)
        if type(pending) is Pending and not is_active(request) and pending.error() is not None:
            raise pending.error() from None
    return 0


cdef inline int let_go_if_complete(request) except -1:
    pending = pending_of(request)
    if pending is None:
        return 0
    if is_active(request):
        # Whoever completes it may be unable to raise its failure.
        if type(pending) is Pending:
            atomic_publish(&(<Pending>pending).operation.claimed, 0)
        return 0
    if type(pending) is Pending and atomic_load(&(<Pending>pending).operation.finished):
        settle_owner((<Pending>pending).operation)
    if type(request) is request_class:
        set_pending(request, None)
    else:
        request._completed()
    return 0


cdef int let_go_of_complete(requests) except -1:
    for request in requests:
        let_go_if_complete(request)
    drop_finished_owners()
    return 0


cdef object wait_through_mpi4py(subject, statuses, plain, busy):
    method = busy if atomic_load(&active_operations) else plain
    return method(subject) if statuses is None else method(subject, statuses)


cdef object wait_one(request, status, plain, busy, bint returns_objects):
    cdef Awaited awaited
    cdef int code
    prepare_wait(request, &awaited)
    if status is None and not returns_objects and is_bare(request):
        with nogil:
            code = wait_for_one(&awaited)
        end_wait(&awaited)
        if code != 0:
            raise MPIException(code)
        return True
    if awaited.operation != NULL:
        with nogil:
            wait_for(awaited.operation, FROM_CALL)
    end_wait(&awaited)
    return wait_through_mpi4py(request, status, plain, busy)


cdef object test_one(request, status, plain):
    cdef Operation *operation = claim(request)
    if atomic_load(&active_operations):
        with nogil:
            if operation != NULL:
                attend(operation, FROM_CALL)
            poll(FROM_CALL)
    return plain(request, status)


cdef object wait_all(requests, statuses, plain, busy, bint returns_objects):
    # A tuple, which no other thread can change while the GIL is dropped.
    cdef tuple fixed = tuple(requests) if isinstance(requests, (list, tuple)) else tuple(
        [requests[position] for position in range(len(requests))]
    )
    cdef int index, count = len(fixed), prepared = 0, code = 0
    cdef bint are_bare = statuses is None and not returns_objects
    cdef Awaited *awaited = <Awaited *>PyMem_Malloc(count * sizeof(Awaited))
    if awaited == NULL:
        raise MemoryError
    try:
        for index in range(count):
            prepare_wait(fixed[index], &awaited[index])
            prepared += 1
            are_bare &= is_bare(fixed[index])
        if are_bare:
            with nogil:
                code = wait_for_all(awaited, count)
        elif atomic_load(&active_operations):
            with nogil:
                for index in range(count):
                    if awaited[index].operation != NULL:
                        wait_for(awaited[index].operation, FROM_CALL)
    finally:
        for index in range(prepared):
            end_wait(&awaited[index])
        PyMem_Free(awaited)
    if code != 0:
        raise MPIException(code)
    return True if are_bare else wait_through_mpi4py(requests, statuses, plain, busy)


def _completing_one(str name, bint blocks):
    plain = getattr(PlainRequest, name)
    busy = _turning_engine(name) if blocks else None
    cdef bint returns_objects = name.islower()

    @functools.wraps(plain)
    def method(self, status=None):
        try:
            if blocks:
                return wait_one(self, status, plain, busy, returns_objects)
            return test_one(self, status, plain)
        except MPIException:
            raise_own_error((self,))
            raise
        finally:
            let_go_if_complete(self)
            drop_finished_owners()

    return method


def _completing_all(str name):
    plain = getattr(PlainRequest, name)
    busy = _turning_engine(name)
    cdef bint returns_objects = name.islower()

    @functools.wraps(plain.__func__)
    def method(cls, requests, statuses=None):
        try:
            return wait_all(requests, statuses, plain, busy, returns_objects)
        except MPIException:
            raise_own_error(requests)
            raise
        finally:
            let_go_of_complete(requests)

    return classmethod(method)


def _completing_some(str name):
    plain = getattr(PlainRequest, name)

    @functools.wraps(plain.__func__)
    def method(cls, requests, *arguments, **keywords):
        for request in requests:
            claim(request)
        try:
            return plain(requests, *arguments, **keywords)
        except MPIException:
            raise_own_error(requests)
            raise
        finally:
            let_go_of_complete(requests)

    return classmethod(method)


def _cancelling(str name):
    plain = getattr(PlainRequest, name)

    @functools.wraps(plain)
    def method(self):
        cdef Operation *operation
        pending = pending_of(self)
        plain(self)
        if type(pending) is Pending:
            # MPI's callback may not wait for the engine, and so may have left the receive posted.
            operation = (<Pending>pending).operation
            if not atomic_load(&operation.finished) and not is_inside_pass():
                with nogil:
                    advance_now(operation)

    return method


class Request(PlainRequest):
    __module__ = "gpucomm"
    # What the transfer needs kept alive: its buffer, or its operation. The other is set only on
    # a copy, for which mpi4py may hold a buffer too.
    __slots__ = ("_is_copy", "_kept")

    def __new__(cls, request=None):
        # Our slot makes MPI.Request every subclass's C base, so no other __new__ may allocate one.
        self = allocate(cls, request)
        if request is not None:
            self._kept, self._is_copy = pending_of(request), True
        return self

    @property
    def _pending(self):
        return pending_of(self)

    @_pending.setter
    def _pending(self, pending):
        set_pending(self, pending)

    def _completed(self):
        self._pending = None

    def Free(self):
        """Free a communication request."""
        pending = pending_of(self) if is_active(self) and not is_inside_pass() else None
        PlainRequest.Free(self)
        if type(pending) is Pending and not pending.leave() and pending.error() is not None:
            raise pending.error()

    Wait = _completing_one("Wait", True)
    wait = _completing_one("wait", True)
    Test = _completing_one("Test", False)
    test = _completing_one("test", False)
    Waitall = _completing_all("Waitall")
    waitall = _completing_all("waitall")
    Waitany = _completing_some("Waitany")
    waitany = _completing_some("waitany")
    Waitsome = _completing_some("Waitsome")
    waitsome = _completing_some("waitsome")
    Testall = _completing_some("Testall")
    testall = _completing_some("testall")
    Testany = _completing_some("Testany")
    testany = _completing_some("testany")
    Testsome = _completing_some("Testsome")
    testsome = _completing_some("testsome")
    Cancel = _cancelling("Cancel")
    cancel = _cancelling("cancel")


cdef object request_class = Request
cdef object allocate = PlainRequest.__new__
cdef Py_ssize_t pending_offset = offset_of_slot(Request._kept)
cdef Py_ssize_t copied_offset = offset_of_copied_field()
cdef Py_ssize_t copy_mark_offset = offset_of_slot(Request._is_copy)
cdef Py_ssize_t handle_offset = offset_of_handle(Request())


cdef object new_request():
    return allocate_as(<PyTypeObject *>PlainRequest, <PyTypeObject *>request_class, ())


def copy_handle(target: MPI.Request, source: MPI.Request) -> None:
    memcpy(request_slot(target), request_slot(source), mpi.request_size)


def keep_in_copies(request: Request, kept: object) -> None:
    """Have every later copy keep this alive, in place of what they would."""
    if not is_instance(request, <PyTypeObject *>request_class):
        raise TypeError(f"expected a gpucomm.Request, got {type(request).__name__}")
    if copied_offset != pending_offset:
        store(slot_at(request, copied_offset), kept)
