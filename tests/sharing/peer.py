"""Another Python program, unrelated to this one, that runs the statements a test sends it."""

import contextlib
import gc
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
import traceback
from pathlib import Path

ROOT = Path(__file__).parents[2]
_PRELUDE = """
import gc, os, sys, threading, time
import numpy as np
import gpucomm
from tests.support import cuda
"""


class Peer:
    def __init__(self, env=None):
        self._stderr = tempfile.TemporaryFile()  # noqa: SIM115
        path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
        self.process = subprocess.Popen(
            [sys.executable, __file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._stderr,
            env={**os.environ, "PYTHONPATH": path, **(env or {})},
        )

    def start(self, code, **names):
        pickle.dump((code, pickle.dumps(names)), self.process.stdin)
        self.process.stdin.flush()

    def result(self):
        try:
            value, error, trace = pickle.load(self.process.stdout)
        except EOFError:
            raise AssertionError(f"the peer died: {self.stderr()}") from None
        if error is not None:
            raise error from AssertionError(f"in the peer:\n{trace}")
        return value

    def run(self, code, **names):
        """Runs statements or an expression with `names` defined; returns or raises its outcome."""
        self.start(code, **names)
        return self.result()

    def kill(self):
        self.process.kill()
        self.process.wait()

    def pause(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.process.pid, os.WSTOPPED)

    def resume(self):
        self.process.send_signal(signal.SIGCONT)

    def exit(self):
        """Lets it end normally, and returns what it wrote to standard error."""
        self.process.stdin.close()
        assert self.process.wait(30) == 0, self.stderr()
        return self.stderr()

    def stderr(self):
        return os.pread(self._stderr.fileno(), 1 << 20, 0).decode()

    def discard(self):
        if "COVERAGE_RCFILE" in os.environ:  # the counts are written only by a normal exit
            with contextlib.suppress(BrokenPipeError, subprocess.TimeoutExpired):
                self.process.stdin.close()
                self.process.wait(5)
        self.kill()
        for file in (self.process.stdin, self.process.stdout, self._stderr):
            with contextlib.suppress(BrokenPipeError):
                file.close()


def eventually(condition, patience=20):
    deadline = time.monotonic() + patience
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)


def _serve():
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    scope = {}

    def forget():
        scope.clear()
        gc.collect()
        scope["forget"] = forget
        exec(_PRELUDE, scope)

    forget()
    while True:
        try:
            code, names = pickle.load(sys.stdin.buffer)
        except EOFError:
            return scope
        code = textwrap.dedent(code)
        try:
            scope.update(pickle.loads(names))
            try:
                program = compile(code, "<test>", "eval")
            except SyntaxError:
                program = compile(code, "<test>", "exec")
            reply = pickle.dumps((eval(program, scope), None, None))
        except Exception as error:
            reply = pickle.dumps((None, error, traceback.format_exc()))
        replies.write(reply)
        replies.flush()


if __name__ == "__main__":
    left_at_exit = _serve()
