"""A thread for clean-up that may wait for the GPU, asked for by threads that must not."""

import atexit
import os
import queue
import threading
import time
import weakref
from collections.abc import Callable

from gpucomm._base import log
from gpucomm._base.signals import uninterrupted

# Returns False to be called again a little later.
Job = Callable[[], bool]

_RETRY_SECONDS = 0.02


class _Worker:
    def __init__(self) -> None:
        # Finalizers submit jobs, and this queue is the one that is safe to use from them.
        self.jobs: queue.SimpleQueue[Job] = queue.SimpleQueue()
        self.busy = threading.RLock()
        self.started = False
        self.stopped = False

    def run(self) -> None:
        postponed: list[Job] = []
        due = 0.0
        while True:
            if postponed and time.monotonic() >= due:
                postponed = [job for job in postponed if not self._attempt(job)]
                due = time.monotonic() + _RETRY_SECONDS
            try:
                job = self.jobs.get(timeout=_RETRY_SECONDS if postponed else None)
            except queue.Empty:
                continue
            if not self._attempt(job):
                postponed.append(job)
            del job

    def _attempt(self, job: Job) -> bool:
        with self.busy:
            try:
                return self.stopped or job()
            except Exception as error:
                log.warning(f"sharing: a clean-up failed: {error!r}")
                return True


_worker = _Worker()


@uninterrupted  # on Python 3.14 a handler could leave one of `threading`'s locks held
def start_thread(run: Callable[[], None], name: str) -> None:
    threading.Thread(target=run, name=name, daemon=True).start()


def start() -> None:
    worker = _worker
    if not worker.started:
        try:
            worker.started = True
            at_exit(_stop)
            start_thread(worker.run, "gpucomm-cleanup")
        except BaseException:  # after an interrupt there may be two threads, which does no harm
            worker.started = False
            raise


def submit(job: Job) -> None:
    _worker.jobs.put(job)


class _Trigger(weakref.ref[object]):
    job: Job

    def __call__(self) -> bool:
        return self.job()


def submit_when_gone(watched: object, job: Job) -> object:
    """Keep the result. Its callback runs no Python code, in which a signal handler could raise."""
    trigger = _Trigger(watched, _worker.jobs.put)
    trigger.job = job
    return trigger


def _stop() -> None:
    """No job may be inside the driver while that shuts down."""
    with _worker.busy:
        _worker.stopped = True


def at_exit(action: Callable[[], None]) -> None:
    """Runs `action` once nothing else uses sharing, if the interpreter is to be finalised."""
    import multiprocessing.util

    if multiprocessing.parent_process() is None:
        after_children_end(action)
    else:
        atexit.register(action)


def after_children_end(action: Callable[[], None]) -> None:
    """Runs `action` at exit, after multiprocessing has waited for this process's children.

    `atexit` may run before that wait, and does not run at all in a forked worker.
    """
    import multiprocessing.util

    multiprocessing.util.Finalize(None, action, exitpriority=-100)


def _forget_parent() -> None:
    global _worker
    # The parent's jobs hold arrays whose destructors would call a driver that the child lacks.
    _inherited.append(_worker)
    _worker = _Worker()


_inherited: list[_Worker] = []
os.register_at_fork(after_in_child=_forget_parent)
