"""Runs a program as `python` does.

runpy's public functions put `__main__`, `sys.argv` and `sys.path` back after the program's last
line, but its threads and `atexit` handlers still need them. So this calls what `python -m` calls.
"""

import builtins
import io
import os
import pkgutil
import runpy
import sys
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec
from types import CodeType, ModuleType


def run(program: str, is_module: bool) -> None:
    main = sys.modules["__main__"] = ModuleType("__main__")
    path = os.path.join(os.getcwd(), program)
    if is_module:
        _replace_first_path(os.getcwd())
        _, spec, code = runpy._get_module_details(program)  # type: ignore[attr-defined]
        sys.argv[0] = spec.origin
    elif pkgutil.get_importer(path) is not None:
        _replace_first_path()
        sys.path.insert(0, path)
        _, spec, code = runpy._get_main_module_details()  # type: ignore[attr-defined]
    else:
        _replace_first_path(os.path.dirname(os.path.realpath(path)))
        spec, code = None, _read_script(path)
    if spec is None:
        vars(main).update(
            __file__=path, __cached__=None, __loader__=SourceFileLoader("__main__", path)
        )
    else:
        vars(main).update(vars(module_from_spec(spec)), __name__="__main__")
    vars(main).update(__builtins__=builtins)
    exec(code, vars(main))


def _replace_first_path(*folders: str) -> None:
    """The entry that Python made for gpucomm, unless it was told to make none."""
    if not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
        sys.path[:1] = folders


def _read_script(path: str) -> CodeType:
    with io.open_code(path) as file:
        data = file.read()
    compiled: CodeType | None = pkgutil.read_code(io.BytesIO(data))
    return compiled or compile(data, path, "exec", dont_inherit=True)
