"""Runs a program as `python` does.

runpy's public functions put `__main__`, `sys.argv` and `sys.path` back after the program's last
line, but its threads and `atexit` handlers still need them. So this calls what `python -m` calls.
"""

import builtins
import io
import os
import pkgutil
import runpy
import shutil
import sys
import sysconfig
from importlib.machinery import BuiltinImporter, SourceFileLoader
from importlib.util import module_from_spec
from types import CodeType, ModuleType

from gpucomm._base.errors import GpucommError


def find(program: str) -> str:
    """A path as it is, or else an installed command: this Python's own before any on the PATH."""
    if not os.path.lexists(program) and os.sep not in program:
        command = shutil.which(program, path=sysconfig.get_path("scripts")) or shutil.which(program)
        if command is not None:
            with open(command, "rb") as file:
                start = file.read(4096)
            # Where Python's path is long, pip's scripts name it on their second line.
            if not (start.startswith(b"#!") and b"python" in b"".join(start.splitlines()[:2])):
                raise GpucommError(f"{command} is not a Python script")
            return command
    os.stat(program)
    return program


def run(program: str, flag: str | None) -> None:
    """`flag` is Python's own "-m" or "-c"."""
    main = sys.modules["__main__"] = ModuleType("__main__")
    path = os.path.join(os.getcwd(), program)
    if flag == "-c":
        _replace_first_path("")
        sys.argv[0] = flag
        vars(main).update(__builtins__=builtins, __loader__=BuiltinImporter)
        exec(compile(program, "<string>", "exec", dont_inherit=True), vars(main))
        return
    if flag == "-m":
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
