"""A private copy of the source with its own build, and the environment that commands get there.

A copy, because the checkout's own build may be unoptimised, and because the file times of a
checkout carried from another machine cannot say what needs rebuilding.
"""

import hashlib
import os
import runpy
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

from gpu_check import process, wheels

_SOURCES = ("gpucomm", "include", "tests", "examples", "docs")
_TOP_FILES = ("setup.py", "pyproject.toml", "README.md", "CHANGELOG.md", "LICENSE")


class Workspace:
    def __init__(
        self, checkout: Path, wheel_folder: Path, log: IO[str], reuses_build: bool
    ) -> None:
        build_inputs = f"{sys.version} {os.environ.get('CC')} {os.environ.get('CFLAGS')}"
        if reuses_build:  # a copy of its own, so that those files never pass for a fresh build
            build_inputs = "the checkout's"
        self._home = checkout / "build" / "gpu"
        self._checkout = checkout
        self._wheel_folder = wheel_folder
        self.tree = self._home / hashlib.sha256(build_inputs.encode()).hexdigest()[:8]
        self.log = log
        self.environment = {
            **os.environ,
            **runpy.run_path(str(checkout / "tests/support/environment.py"))["LOOPBACK"],
            "GPUCOMM_DRIVER": os.environ.get("GPUCOMM_DRIVER") or "libcuda.so.1",
            "PYTHONUNBUFFERED": "1",
        }
        self.environment = self.with_path("PYTHONPATH", self.tree, Path(__file__).parents[1])

    def with_path(self, variable: str, *folders: Path | None) -> dict[str, str]:
        """The environment, with those of `folders` that are not None first in `variable`."""
        entries = filter(None, [*folders, self.environment.get(variable)])
        return {**self.environment, variable: os.pathsep.join(map(str, entries))}

    def unpack(self, name: str) -> Path | None:
        return wheels.unpack(name, self._wheel_folder, self._home / "wheels")

    def copy_source(self) -> None:
        """Write only the files whose contents differ, so that the build is incremental."""
        wanted = set(_source_files(self._checkout))
        for name in set(_source_files(self.tree)) - wanted:
            (self.tree / name).unlink()
        for name in wanted:
            copy, contents = self.tree / name, (self._checkout / name).read_bytes()
            if not copy.exists() or copy.read_bytes() != contents:
                copy.parent.mkdir(parents=True, exist_ok=True)
                copy.write_bytes(contents)

    def copy_build(self) -> int:
        """Take the checkout's compiled files in place of a build. Returns how many there are."""
        libraries = list((self._checkout / "gpucomm").rglob("*.so"))
        for library in libraries:
            copy = self.tree / library.relative_to(self._checkout)
            if copy.parent.exists():
                shutil.copy(library, copy)
        return len(libraries)

    def python(
        self,
        arguments: Sequence[str],
        deadline: float,
        *,
        environment: dict[str, str] | None = None,
        stdout: IO[str] | None = None,
    ) -> int | None:
        """Run Python in the copy. Returns the exit status, or None if time ran out."""
        return process.run(
            [sys.executable, *arguments],
            deadline=deadline,
            directory=self.tree,
            environment=environment or self.environment,
            log=self.log,
            stdout=stdout,
        )

    def python_output(
        self, arguments: Sequence[str], deadline: float, environment: dict[str, str] | None = None
    ) -> tuple[int | None, str]:
        with tempfile.TemporaryFile("a+", errors="replace") as stdout:
            status = self.python(arguments, deadline, environment=environment, stdout=stdout)
            stdout.seek(0)
            text = stdout.read()
        print(text, end="", file=self.log, flush=True)
        return status, text


def _source_files(root: Path) -> Iterator[Path]:
    nested = (path for folder in _SOURCES for path in (root / folder).rglob("*"))
    for path in (*nested, *(root / name for name in _TOP_FILES)):
        if path.is_file() and path.suffix not in (".so", ".pyc"):
            yield path.relative_to(root)
