"""Keeps Python's signal handlers out of the middle of a call.

A handler runs between any two bytecodes, and may raise. What is one compiled call in mpi4py is here
often several MPI calls from Python, and a rank that left between them would be out of step for
good. Python has no way to put handlers off, a signal mask only sends the signal to another thread,
and swapping handlers costs more than a small message. So each handler is wrapped once, and
`signal`'s own functions unwrap it.
"""

cimport cython
from posix.signal cimport sigaction, sigaction_t

import _signal
import functools
import threading

cdef extern from "Python.h":
    """
    static __thread int holds;
    """
    int holds
    int Py_AddPendingCall(int (*call)(void *) except -1, void *argument)

cdef object set_handler = _signal.signal, get_handler = _signal.getsignal
cdef dict deferred = {}  # by signal: its handler, and the frame that it came in
cdef bint call_is_pending = False, is_installed = False


@cython.final
@cython.internal
cdef class Deferring:
    cdef object handler

    def __call__(self, number, frame):
        if holds:
            deferred[number] = self.handler, frame
        else:
            self.handler(number, frame)


cdef int run_deferred(void *_unused) except -1:
    """Python calls this on the main thread, as it does handlers."""
    global call_is_pending
    call_is_pending = False
    try:
        while deferred and not holds:
            number = next(iter(deferred))
            handler, frame = deferred.pop(number)
            handler(number, frame)
    finally:
        schedule_deferred()
    return 0


cdef void schedule_deferred() noexcept:
    global call_is_pending
    if deferred and not holds and not call_is_pending:
        call_is_pending = Py_AddPendingCall(run_deferred, NULL) == 0


cdef bint hold_signals() noexcept:
    global holds
    holds += 1
    return holds == 1


cdef void release_signals() noexcept:
    global holds
    holds -= 1
    schedule_deferred()


cdef object wrapped(handler):
    cdef Deferring deferring
    if not callable(handler) or type(handler) is Deferring:
        return handler
    deferring = Deferring.__new__(Deferring)
    deferring.handler = handler
    return deferring


cdef object unwrapped(handler):
    return (<Deferring>handler).handler if type(handler) is Deferring else handler


def _signal_function(signalnum, handler, /):
    return unwrapped(set_handler(signalnum, wrapped(handler)))


def _getsignal_function(signalnum, /):
    return unwrapped(get_handler(signalnum))


cdef int wrap_handlers(void *_unused) except -1:
    cdef sigaction_t action
    for number in _signal.valid_signals():
        handler = get_handler(number)
        # Setting a handler also undoes `siginterrupt`, and displaces one that C code has chained.
        if callable(handler) and sigaction(number, NULL, &action) == 0:
            set_handler(number, wrapped(handler))
            sigaction(number, &action, NULL)
    return 0


def install() -> None:
    global is_installed
    if is_installed:
        return
    is_installed = True
    _signal.signal = functools.wraps(set_handler)(_signal_function)
    _signal.getsignal = functools.wraps(get_handler)(_getsignal_function)
    if threading.current_thread() is threading.main_thread():
        wrap_handlers(NULL)
    else:
        Py_AddPendingCall(wrap_handlers, NULL)


def uninterrupted(function):
    """The function, with signal handlers held off while it runs."""

    @functools.wraps(function)
    def call(*arguments):
        hold_signals()
        try:
            return function(*arguments)
        finally:
            release_signals()

    return call


def call_locked(lock, function, /, *arguments):
    """For `with lock` where a signal handler may raise. Python 3.14 can run one between taking the
    lock and entering the block, and so never release it; compiled code runs none there."""
    with lock:
        return function(*arguments)
