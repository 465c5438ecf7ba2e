"""A signal handler that raises at any moment of share, open, close, revoke or wait_closed."""

import gc
import itertools
import os
import random
import signal
import sys
import threading
import time
import traceback
import weakref

import numpy as np
import pytest

import gpucomm
from tests.sharing.arrays import Foreign
from tests.sharing.peer import eventually

# An exception that lands in a weak reference's callback is reported in this way, and dropped.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
# A timer's handler often raises the second, which is an OSError.
each_error = pytest.mark.parametrize("error", [KeyboardInterrupt, TimeoutError])


def interrupted(action, moment, error):
    """Raises at that call or return of `action`, which is where Python runs signal handlers.

    Returns None if there are fewer, else a list of the exception, whose traceback is then kept.
    """
    moments = itertools.count()

    def interrupt(frame, event, function):
        # Python 3.14's threading would keep that lock, so gpucomm holds real handlers off there.
        if frame.f_globals is vars(threading) and getattr(function, "__name__", "") == "__enter__":
            return
        is_inside = frame.f_code is not interrupted.__code__
        if is_inside and event in ("call", "c_return") and next(moments) == moment:
            raise error

    try:
        gc.disable()  # pytest would keep what is raised in a finalizer, and so `action`'s frames
        sys.setprofile(interrupt)
        action()
    except error as raised:
        # Python 3.10 copies each frame's variables for a profiler, as it does not for a signal
        # handler. Reading the copy brings it up to date.
        for frame, _ in traceback.walk_tb(raised.__traceback__):
            _ = frame.f_locals
        return [raised]
    except RuntimeError as raised:  # what Python's own Thread.start can turn it into
        assert str(raised) == "release unlocked lock"
        return [raised]
    finally:
        sys.setprofile(None)
        gc.enable()
    return [] if next(moments) > moment else None


def at_each_moment(trial):
    """`trial(moment)` returns what `interrupted` did."""
    kept = []
    while (outcome := trial(len(kept))) is not None:
        kept.append(outcome)
    assert len(kept) > 3


def value_of(handle):
    with handle.open() as view:
        return view.to_numpy().tolist()


@pytest.fixture(params=["another process", "this process"])
def exporter(request, consumer):
    """Evaluates code where `exports` has two arrays, which hold 0 and 1."""
    scope = {"gpucomm": gpucomm}
    run = consumer.run if request.param == "another process" else lambda code: eval(code, scope)
    run("(exports := [gpucomm.share(gpucomm.to_device(n)) for n in range(2)]) and None")
    yield run
    run("[export.revoke() for export in exports]")


@each_error
@pytest.mark.parametrize("step", ["open", "open again", "close", "drop"])
def test_an_interrupted_consumer_stays_in_step_and_holds_nothing(exporter, step, error):
    handles = exporter("[export.handle for export in exports]")

    def trial(moment):
        views = [] if step == "open" else [handles[0].open()]
        actions = {"close": lambda: views[0].close(), "drop": views.clear}
        outcome = interrupted(actions.get(step, handles[0].open), moment, error)
        assert value_of(handles[1]) == 1
        while views:
            views.pop().close()
        assert exporter("exports[0].wait_closed(10)"), moment
        assert value_of(handles[0]) == 0
        return outcome

    at_each_moment(trial)
    eventually(lambda: gpucomm.stats()["ipc_cache"]["mappings"] == 0)


@each_error
def test_an_interrupted_share_holds_nothing(error):
    gpucomm.share(gpucomm.empty(1, "u1")).revoke()
    array = Foreign(np.arange(4))
    at_each_moment(lambda moment: interrupted(lambda: gpucomm.share(array), moment, error) and [1])
    watched, memory = weakref.ref(array), array.memory
    array = None
    gc.collect()
    assert watched() is None
    memory.free()


@each_error
@pytest.mark.parametrize("step", ["revoke", "wait_closed"])
def test_an_interrupted_exporter_loses_no_request(consumer, step, error):
    array = gpucomm.to_device(7)

    def trial(moment):
        export = gpucomm.share(array)
        consumer.run("view = handle.open()", handle=export.handle)
        if step == "revoke":
            outcome = interrupted(export.revoke, moment, error)
        else:
            consumer.start("view.close(); view = handle.open()")
            outcome = interrupted(lambda: export.wait_closed(0), moment, error)
            consumer.result()
        assert outcome != [], "the exception was swallowed"
        export.revoke()
        with pytest.raises(gpucomm.RevokedHandleError):
            consumer.run("handle.open()")
        assert not export.wait_closed(0) and consumer.run("view.to_numpy()") == 7
        consumer.run("view.close()")
        assert export.wait_closed(0)
        return outcome

    at_each_moment(trial)


def test_an_interrupted_first_use_can_be_repeated(new_peer):
    """Each trial is a child that has yet to start sharing's threads."""
    peer = new_peer()
    peer.run("from tests.sharing.test_interrupts import interrupt_first_uses")
    assert peer.run("interrupt_first_uses()"), peer.stderr()


def interrupt_first_uses():
    import multiprocessing.util  # noqa: F401 - an import has thousands of moments

    for moment in itertools.count():
        if (child := os.fork()) == 0:
            status = 1
            try:
                signal.alarm(30)
                array = gpucomm.to_device(5)
                outcome = interrupted(lambda: gpucomm.share(array), moment, KeyboardInterrupt)  # noqa: B023
                with gpucomm.share(array) as export:
                    views = [export.handle.open()]
                    threading.Thread(target=views.clear).start()  # which needs the clean-up thread
                assert export.wait_closed(10)
                status = 2 if outcome is None else 0
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(status)
        if status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
            return status == 2 and moment > 0


def test_an_interrupted_fork_leaves_sharing_usable(new_peer):
    peer = new_peer()
    peer.run("from tests.sharing.test_interrupts import interrupt_forks")
    assert peer.run("interrupt_forks()"), peer.stderr()


def interrupt_forks():
    def fork():
        if os.fork() == 0:
            os._exit(0)

    parent, values = os.getpid(), []
    with gpucomm.share(gpucomm.to_device(5)) as export:
        for moment in range(20):
            interrupted(fork, moment, KeyboardInterrupt)
            if os.getpid() != parent:
                os._exit(0)
        reader = threading.Thread(target=lambda: values.append(value_of(export.handle)))
        reader.daemon = True
        reader.start()
        reader.join(20)
        return values == [5]


def test_real_signals_at_random_moments(exporter, monkeypatch):
    monkeypatch.setattr(sys, "unraisablehook", id)  # pytest's could be interrupted too
    handles = exporter("[export.handle for export in exports]")
    array, chance, caught, is_armed = gpucomm.to_device(2), random.Random(0), 0, False

    def handler(*_):
        if is_armed:
            raise KeyboardInterrupt

    # SIGALRM is pytest-timeout's, so a thread sends this one.
    usual, is_over = signal.signal(signal.SIGUSR1, handler), threading.Event()

    def pester():
        while not is_over.wait(chance.uniform(0, 0.002)):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    thread, deadline = threading.Thread(target=pester), time.monotonic() + 20
    thread.start()
    try:
        while caught < 500 and time.monotonic() < deadline:
            try:
                is_armed = True
                assert [value_of(handle) for handle in handles] == [0, 1]
                with gpucomm.share(array) as export:
                    assert value_of(export.handle) == 2
                export.wait_closed()
                is_armed = False
            except KeyboardInterrupt:
                is_armed = False
                caught += 1
    finally:
        is_armed = False
        is_over.set()
        thread.join()
        signal.signal(signal.SIGUSR1, usual)
    gc.collect()
    assert caught > 10
    assert exporter("all([export.wait_closed(10) for export in exports])")


def test_a_wait_for_open_views_can_be_interrupted(new_peer):
    peer = new_peer()
    peer.run(
        """
        import signal
        export = gpucomm.share(gpucomm.empty(1, "u1"))
        view, was_interrupted = export.handle.open(), False
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            export.wait_closed(30)
        except KeyboardInterrupt:
            was_interrupted = True
        """
    )
    assert peer.run("was_interrupted and not export.wait_closed(0)")
