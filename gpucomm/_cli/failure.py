"""Turns an error that the user can mend into one line on standard error."""

import os
import sys
import time
from types import TracebackType

from gpucomm._base.errors import GpucommError
from gpucomm._base.text import printable

# Anything else is a bug in gpucomm, and keeps its traceback.
EXPECTED = (GpucommError, OSError, MemoryError)


class RefusalError(GpucommError):
    """Raised by every rank alike, so that the job ends in good order, with no abort."""


def report(
    kind: type[BaseException], error: BaseException, traceback: TracebackType | None
) -> None:
    if isinstance(error, EXPECTED):
        line = printable(" ".join(str(error).split()))
        sys.stderr.write(f"gpucomm: {line or kind.__name__}\n")
    else:
        sys.__excepthook__(kind, error, traceback)
    sys.stderr.flush()


def pause_before_abort() -> None:
    """An abort discards output that the launcher has not yet forwarded."""
    sys.stderr.flush()
    time.sleep(0.2)


def command() -> str | None:
    """The first argument, if this process is gpucomm's command line."""
    program, *arguments = sys.argv or [""]
    if program == "-m":  # while `python -m` imports the package, only orig_argv names it
        program = sys.orig_argv[-len(arguments) - 1].removeprefix("-m")
    return "".join(arguments[:1]) if os.path.basename(program) == "gpucomm" else None


# An unreadable setting or a refused driver fails the import of the package, before main() runs.
if command() is not None:
    sys.excepthook = report
