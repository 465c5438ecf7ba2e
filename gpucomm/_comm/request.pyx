"""The methods that complete requests. A request's handle is real, so MPI_Wait in C works too.

These are quicker, and raise gpucomm's own errors in place of MPI's code for them. A request's
state, its operation or its plan, is where mpi4py keeps a buffer, and so its copies have it too.
"""

from cpython.mem cimport PyMem_Free, PyMem_Malloc
from cpython.object cimport Py_TYPE, PyObject, PyObject_TypeCheck, PyTypeObject

from gpucomm._base.threads cimport atomic_load, atomic_publish
from gpucomm._comm.persistent cimport Persistent, persistent_of
from gpucomm._driver.worker cimport is_inside_pass
from gpucomm._mpi.internals cimport is_null, kept_in, request_fields
from gpucomm._p2p.api cimport ShortReceive, record_truncation, test_in_stream, wait_in_stream
from gpucomm._progress.api cimport (
    FROM_CALL, Awaited, Operation, Pending, active_operations, advance_now, attend, callers_tick,
    finish_release, linked_pending, linked_type, poll, run_deferred_releases, set_pending, spin,
    take_over_release, wait_for, wait_for_all, wait_for_one,
)

from mpi4py import MPI

from gpucomm._mpi import originals

cdef object Request = MPI.Request
cdef object MPIException = MPI.Exception


cdef inline bint is_active(request) noexcept:
    return not is_null(request, &request_fields)


cdef inline object state_of(request):
    """A Pending, a ShortReceive, a Plan or None. A call must hold it, since mpi4py drops it on
    completion."""
    if not PyObject_TypeCheck(request, <PyTypeObject *>Request):
        return None
    kept = kept_in(request, &request_fields)
    if type(kept) is Pending or type(kept) is ShortReceive:
        return kept
    if Py_TYPE(kept) == linked_type:
        return linked_pending(kept)
    cdef Persistent persistent = (
        None if kept is None and type(request) is Request else persistent_of(request)
    )
    if persistent is not None:
        persistent.update(request)
    return persistent


cdef inline object pending_of(state):
    return (<Persistent>state).pending if type(state) is Persistent else state


cdef inline Operation *operation_of(state) noexcept:
    pending = pending_of(state)
    return (<Pending>pending).operation if type(pending) is Pending else NULL


cdef inline bint has_loans(state) noexcept:
    pending = pending_of(state)
    return type(pending) is Pending and (<Pending>pending).loans is not None


cdef int test_in_streams(tuple requests, list states, bint takes_one) except -1:
    """Completes, in their streams, those of a stream communicator whose work is all queued."""
    cdef bint has_polled = callers_tick
    if callers_tick:
        with nogil:
            poll(FROM_CALL)
    for request, state in zip(requests, states):
        if has_loans(state) and is_active(request):
            if not has_polled:
                has_polled = True
                with nogil:
                    poll(FROM_CALL)
            if test_in_stream(pending_of(state)) and takes_one:
                break
    return 0


cdef object wait_by_testing(tuple requests, list states, str name, test, arguments, keywords):
    """Waitany or Waitsome, since MPI's own would wait for the data, or make no progress."""
    cdef bint takes_one = name.endswith("any")
    cdef int idle_passes = 0
    while True:
        test_in_streams(requests, states, takes_one)
        result = test(requests, *arguments, **keywords)
        if takes_one and result[1]:
            return (result[0], result[2]) if name.islower() else result[0]
        if not takes_one and (result[0] if name.islower() else result) != []:
            return result
        with nogil:
            spin(FROM_CALL, &idle_passes)


cdef inline Operation *claim(request, state) noexcept:
    """Its operation, if that is unfinished. No failure is logged until `let_go_if_complete`."""
    cdef Operation *operation = operation_of(state)
    if operation == NULL:
        return NULL
    atomic_publish(&operation.claimed, 1)
    return NULL if atomic_load(&operation.finished) or not is_active(request) else operation


cdef inline void prepare_wait(request, state, Awaited *awaited) noexcept:
    """`end_wait` must follow, on every way out."""
    awaited.slot = <char *><PyObject *>request + request_fields.handle
    awaited.operation = claim(request, state)
    if awaited.operation != NULL:
        take_over_release(awaited.operation)


cdef inline void end_wait(const Awaited *awaited) noexcept:
    if awaited.operation != NULL:
        finish_release(awaited.operation)


cdef inline bint is_bare(request, state) noexcept:
    """Whether it is no more than a handle to mpi4py, and not a persistent one."""
    return type(request) is Request and type(state) is not Persistent


def _with_progress(str name):
    """mpi4py's wait, as a loop of its test for as long as the engine has work.

    Not a loop of Get_status, after which MPICH forgets a persistent request's status.
    """
    wait = getattr(originals.Request, name)
    test = getattr(originals.Request, name.replace("Wait", "Test").replace("wait", "test"))
    cdef bint returns_objects = name.islower()

    def method(*arguments, **keywords):
        cdef int idle_passes = 0
        while atomic_load(&active_operations):
            result = test(*arguments, **keywords)
            if result[0] if returns_objects else result:
                return result[1] if returns_objects else True
            with nogil:
                spin(FROM_CALL, &idle_passes)
        return wait(*arguments, **keywords)

    return method


cdef int raise_own_error(requests, states) except -1:
    cdef ShortReceive short
    for request, state in zip(requests, states):
        watch = (<Persistent>state).watch if type(state) is Persistent else state
        if type(watch) is ShortReceive and (watch is not state or not is_active(request)):
            short = <ShortReceive>watch
            record_truncation(short.link.comm, short.link.source, short.link.tag)
        if type(state) is Persistent:
            (<Persistent>state).note_failure(request)
    for request, state in zip(requests, states):
        pending = pending_of(state)
        if type(pending) is Pending and not is_active(request) and pending.error() is not None:
            raise pending.error() from None
    return 0


cdef inline int let_go_if_complete(request, state) except -1:
    if state is None and type(request) is not Request:
        return 0
    cdef Operation *operation = operation_of(state)
    if is_active(request):
        if operation != NULL:  # whoever completes it may be unable to raise its failure
            atomic_publish(&operation.claimed, 0)
        return 0
    if operation != NULL and atomic_load(&operation.finished):
        finish_release(operation)
    if type(state) is Persistent:
        return (<Persistent>state).deactivate(request)
    set_pending(request, None)
    return 0


cdef int let_go_of_complete(tuple requests, list states) except -1:
    for index in range(len(requests)):
        let_go_if_complete(requests[index], states[index])
    run_deferred_releases()
    return 0


cdef tuple fixed(requests):
    """A tuple, which no other thread can change while the GIL is dropped."""
    if isinstance(requests, (list, tuple)):
        return tuple(requests)
    return tuple([requests[position] for position in range(len(requests))])


cdef bint need_only_mpi(requests) except -1:
    if atomic_load(&active_operations) or type(requests) is not list:
        return False
    for request in <list>requests:
        if type(request) is not Request or state_of(request) is not None:
            return False
    return True


cdef object wait_through_mpi4py(subject, statuses, original, busy):
    method = busy if atomic_load(&active_operations) else original
    return method(subject) if statuses is None else method(subject, statuses)


cdef object wait_one(request, state, status, original, busy, bint returns_objects):
    cdef Awaited awaited
    cdef int code
    if has_loans(state) and is_active(request):
        wait_in_stream(pending_of(state))
    prepare_wait(request, state, &awaited)
    if status is None and not returns_objects and is_bare(request, state):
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
    return wait_through_mpi4py(request, status, original, busy)


cdef object test_one(request, state, status, original):
    cdef Operation *operation = claim(request, state)
    if atomic_load(&active_operations):
        with nogil:
            if operation != NULL:
                attend(operation, FROM_CALL)
            poll(FROM_CALL)
    if operation != NULL and has_loans(state):
        test_in_stream(pending_of(state))
    return original(request, status)


cdef object wait_in_turn(tuple requests, statuses, bint returns_objects):
    """Waitall where neither MPI's own nor a loop of its Testall will do."""
    wait = Request.wait if returns_objects else Request.Wait
    if statuses is not None:
        statuses += [MPI.Status() for _ in range(len(requests) - len(statuses))]
    results, has_failed = [], False
    for request, status in zip(requests, statuses or [MPI.Status()] * len(requests)):
        try:
            results.append(wait(request, status))
            status.error = MPI.SUCCESS
        except MPIException as error:
            status.error, has_failed = error.Get_error_code(), True
    if has_failed:
        raise MPIException(MPI.ERR_IN_STATUS)
    return results if returns_objects else True


cdef object wait_all(tuple requests, list states, statuses, original, busy, bint returns_objects):
    cdef int index, count = len(requests), code = 0
    cdef bint are_bare = statuses is None and not returns_objects, has_state = False
    for index in range(count):
        if has_loans(states[index]) and is_active(requests[index]):
            wait_in_stream(pending_of(states[index]))
        if states[index] is None and type(requests[index]) is not Request:
            busy = original  # MPICH's Testall fails on its own persistent collectives
    if callers_tick and busy is original and all([isinstance(it, Request) for it in requests]):
        return wait_in_turn(requests, statuses, returns_objects)
    cdef Awaited *awaited = <Awaited *>PyMem_Malloc(count * sizeof(Awaited))
    if awaited == NULL:
        raise MemoryError
    for index in range(count):
        prepare_wait(requests[index], states[index], &awaited[index])
        are_bare &= is_bare(requests[index], states[index])
        has_state |= states[index] is not None
    are_bare &= has_state or atomic_load(&active_operations) != 0
    if are_bare:
        with nogil:
            code = wait_for_all(awaited, count)
    elif atomic_load(&active_operations):
        with nogil:
            for index in range(count):
                if awaited[index].operation != NULL:
                    wait_for(awaited[index].operation, FROM_CALL)
    for index in range(count):
        end_wait(&awaited[index])
    PyMem_Free(awaited)
    if code != 0:
        raise MPIException(code)
    return True if are_bare else wait_through_mpi4py(requests, statuses, original, busy)


def _completing_one(str name):
    original = getattr(originals.Request, name)
    busy = _with_progress(name) if name.lower() == "wait" else None
    cdef bint returns_objects = name.islower()

    def method(self, status=None):
        state = state_of(self)
        try:
            if busy is not None:
                return wait_one(self, state, status, original, busy, returns_objects)
            return test_one(self, state, status, original)
        except MPIException:
            raise_own_error((self,), (state,))
            raise
        finally:
            let_go_if_complete(self, state)
            run_deferred_releases()

    return method


def _completing_all(str name):
    original = getattr(originals.Request, name)
    busy = _with_progress(name)
    cdef bint returns_objects = name.islower()

    def method(cls, requests, statuses=None):
        if need_only_mpi(requests):
            return original(requests, statuses)
        cdef tuple each = fixed(requests)
        cdef list states = [state_of(request) for request in each]
        try:
            return wait_all(each, states, statuses, original, busy, returns_objects)
        except MPIException:
            raise_own_error(each, states)
            raise
        finally:
            let_go_of_complete(each, states)

    return method


def _completing_some(str name):
    original = getattr(originals.Request, name)
    cdef bint completes = not name.lower().startswith("get_status")
    test = getattr(originals.Request, name.replace("Wait", "Test").replace("wait", "test"))

    def method(cls, requests, *arguments, **keywords):
        cdef tuple each = fixed(requests)
        cdef list states = [state_of(request) for request in each]
        for index in range(len(each) if completes else 0):
            claim(each[index], states[index])
        try:
            if not callers_tick and not any([has_loans(state) for state in states]):
                return original(each, *arguments, **keywords)
            if name.lower().startswith("wait"):
                return wait_by_testing(each, states, name, test, arguments, keywords)
            test_in_streams(each, states, name.endswith("any"))
            return original(each, *arguments, **keywords)
        except MPIException:
            raise_own_error(each, states)
            raise
        finally:
            let_go_of_complete(each, states)

    return method


def _get_status(self, status=None):
    state = state_of(self)  # which gives a copy of a persistent request the present handle
    test_in_streams((self,), [state], True)
    return originals.Request.Get_status(self, status)


def _cancel(self):
    state = state_of(self)
    pending = pending_of(state)
    cdef Operation *operation = operation_of(pending)
    originals.Request.Cancel(self)
    # MPI's callback may not wait for the engine, and so may have left the receive posted.
    if operation != NULL and not atomic_load(&operation.finished) and not is_inside_pass():
        with nogil:
            advance_now(operation)


def _free(self):
    state = state_of(self)
    cdef Persistent persistent = <Persistent>state if type(state) is Persistent else None
    pending = state if persistent is None else persistent.pending
    cdef bint may_fail_late = type(pending) is Pending and is_active(self) and not is_inside_pass()
    if persistent is None or persistent.is_running():
        originals.Request.Free(self)
    if persistent is not None:
        persistent.free(self)
    if may_fail_late and not pending.leave() and pending.error() is not None:
        raise pending.error()


def _free_unless_null(self):
    if type(state_of(self)) is Persistent and MPI.Is_initialized() and not MPI.Is_finalized():
        self.Free()
    else:
        originals.Request.free(self)


cdef dict methods_by_name():
    methods = {"Get_status": _get_status, "Cancel": _cancel}
    methods.update({name.lower(): method for name, method in methods.items()})
    for make, names in (
        (_completing_one, "Wait Test"),
        (_completing_all, "Waitall"),
        (_completing_some, "Waitany Waitsome Testall Testany Testsome"),
        (_completing_some, "Get_status_all Get_status_any Get_status_some"),
    ):
        methods.update({name: make(name) for name in f"{names} {names.lower()}".split()})
    return {**methods, "Free": _free, "free": _free_unless_null}


METHODS = methods_by_name()
