"""An MPI job whose ranks run the test functions that they are sent; rank.py is the other end."""

import contextlib
import inspect
import pickle
import socket
import sys
import tempfile
import time
from pathlib import Path

import pytest

from gpucomm._cli.launch import started_ranks

RANK_PROGRAM = Path(__file__).with_name("rank.py")
EXIT_SECONDS = 60


class JobError(Exception):
    """The job has ended badly. The text has what it printed."""


class Job:
    def __init__(self, ranks, environment):
        self._exit = contextlib.ExitStack()
        keep = self._exit.enter_context
        folder = Path(keep(tempfile.TemporaryDirectory()))
        self._listener = keep(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        self._listener.bind(str(folder / "socket"))
        self._listener.listen(ranks)
        output = keep((folder / "output").open("ab"))
        self._printed = keep((folder / "output").open(errors="replace"))
        self._count, self._ranks = ranks, []
        self._ending = keep(contextlib.ExitStack())
        arguments = [str(RANK_PROGRAM), str(folder / "socket")]
        self._launcher = self._ending.enter_context(
            started_ranks(ranks, arguments, environment=environment, output=output)
        )

    def run(self, call, seconds):
        """Returns the reason if a rank has skipped it."""
        deadline, reason = time.monotonic() + seconds, ""
        with self._ended_on_error():
            while len(self._ranks) < self._count:
                rank, _ = self._patiently(self._listener, "accept", deadline)
                self._ranks.append(self._exit.enter_context(rank))
            for rank in self._ranks:
                rank.send(pickle.dumps(call))
            for rank in self._ranks:
                if not (reply := self._patiently(rank, "recv", deadline, 4096)):
                    raise JobError(f"the job ended with {self._status(5)}")
                reason = reason or reply[1:].decode(errors="replace")
        sys.stderr.write(self._printed.read())
        return reason

    def finish(self):
        with self._ended_on_error():
            for rank in self._ranks:
                rank.shutdown(socket.SHUT_WR)
            if (status := self._status(EXIT_SECONDS)) != 0:
                raise JobError(f"on exit, the job ended with {status}")
        self._exit.close()

    def _status(self, seconds):
        deadline = time.monotonic() + seconds
        while self._launcher.poll() is None and time.monotonic() < deadline:
            time.sleep(0.01)
        return "a timeout" if self._launcher.poll() is None else self._launcher.poll()

    def _patiently(self, connection, method, deadline, *arguments):
        connection.settimeout(0.1)
        while self._launcher.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(TimeoutError):
                return getattr(connection, method)(*arguments)
        raise JobError(f"the job ended with {self._status(0)}")

    @contextlib.contextmanager
    def _ended_on_error(self):
        try:
            yield
        except (JobError, OSError) as error:
            self._ending.close()  # its SIGTERM makes the ranks print their stacks
            with self._exit:
                raise JobError(f"{error}:\n{self._printed.read()}") from None
        except BaseException:
            self._exit.close()
            raise


def run_on_two_ranks(function, environment, **arguments):
    """In a job of its own. As in a test, a parameter `comm` gets the wrapped world."""
    if "comm" in inspect.signature(function).parameters:
        arguments["comm"] = None
    job = Job(2, environment)
    reason_to_skip = job.run((function.__module__, function.__name__, arguments), 60)
    job.finish()
    if reason_to_skip:
        pytest.skip(reason_to_skip)
