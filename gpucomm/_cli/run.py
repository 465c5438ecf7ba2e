"""`gpucomm run`: an unchanged mpi4py program, with `gpucomm.MPI` as its MPI."""

import argparse
import os
import pkgutil
import runpy
import signal
import sys
from typing import NoReturn

from mpi4py.run import set_abort_status

from gpucomm._cli import failure
from gpucomm._facade import substitution


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-m", dest="is_module", action="store_true", help="PROGRAM is a module")
    parser.add_argument("program", metavar="PROGRAM", help="a script, a folder or a zip file")
    rest = parser.add_argument(
        "rest", metavar="...", nargs=argparse.REMAINDER, help="its arguments"
    )
    rest.required = False
    parser.set_defaults(run=_run)


def _run(options: argparse.Namespace) -> NoReturn:
    """Ends by SystemExit alone, so that no error of the program's is taken for gpucomm's."""
    if not options.is_module:
        os.stat(options.program)
    # From the words as typed, since argparse drops a "--".
    sys.argv[:] = options.arguments[options.arguments.index(options.program, 1) :]
    _set_path(options.program, options.is_module)
    if sys.excepthook is failure.report:
        sys.excepthook = sys.__excepthook__
    substitution.install()
    try:
        if options.is_module:
            runpy.run_module(options.program, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(options.program, run_name="__main__")
    except SystemExit as ending:
        set_abort_status(ending)
        raise
    except BaseException as error:
        status = 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
        set_abort_status(status)  # other ranks may be waiting for this one
        _report(error)
        raise SystemExit(status) from None
    raise SystemExit(0)


def _set_path(program: str, is_module: bool) -> None:
    """Replaces the entry that Python made for gpucomm by the one it would make for the program."""
    if sys.flags.isolated or getattr(sys.flags, "safe_path", False):
        return
    if is_module:
        sys.path[0] = os.getcwd()
    elif pkgutil.get_importer(program) is None:
        sys.path[0] = os.path.dirname(os.path.realpath(program))
    else:
        del sys.path[0]  # runpy adds the folder or zip file itself


def _report(error: BaseException) -> None:
    frames = error.__traceback__
    while frames is not None and frames.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
        frames = frames.tb_next
    sys.excepthook(type(error), error.with_traceback(frames), frames)
    failure.pause_before_abort()
