"""`gpucomm run`: an unchanged mpi4py program, with COMM_WORLD wrapped."""

import argparse
import signal
import sys
from typing import NoReturn

from mpi4py.run import set_abort_status

from gpucomm._cli import binding, failure, program
from gpucomm._facade import import_hook


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--bind-gpu", action="store_true", help="show each rank on a node one GPU, in turn"
    )
    kinds = parser.add_mutually_exclusive_group()
    for flag, kind in {"-m": "a module", "-c": "Python code"}.items():
        kinds.add_argument(
            flag, dest="flag", action="store_const", const=flag, help=f"PROGRAM is {kind}"
        )
    parser.add_argument(
        "program", metavar="PROGRAM", help="a script, a folder, a zip file or an installed command"
    )
    rest = parser.add_argument(
        "rest", metavar="...", nargs=argparse.REMAINDER, help="its arguments"
    )
    rest.required = False
    parser.set_defaults(run=_run)


def _run(options: argparse.Namespace) -> NoReturn:
    """Ends by SystemExit alone, so that no error of the program's is taken for gpucomm's."""
    # From the words as typed, since argparse drops a "--".
    sys.argv[:] = options.arguments[options.arguments.index(options.program, 1) :]
    if options.flag is None:
        sys.argv[0] = program.find(options.program)
    if options.bind_gpu:
        binding.bind_gpu()
    if sys.excepthook is failure.report:
        sys.excepthook = sys.__excepthook__
    import_hook.wrap_on_import()
    try:
        program.run(sys.argv[0], options.flag)
    except SystemExit as ending:
        set_abort_status(ending)
        raise
    except BaseException as error:
        status = 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
        set_abort_status(status)  # other ranks may be waiting for this one
        _report(error)
        raise SystemExit(status) from None
    raise SystemExit(0)


def _report(error: BaseException) -> None:
    frames, ours = error.__traceback__, (__name__, program.__name__, "runpy")
    while frames is not None and frames.tb_frame.f_globals.get("__name__") in ours:
        frames = frames.tb_next
    sys.excepthook(type(error), error.with_traceback(frames), frames)
    failure.pause_before_abort()
