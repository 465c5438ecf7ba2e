"""Runs the command line as a user does."""

import os
import subprocess
import sys


def gpucomm(*arguments, python_path=None, **environment):
    if python_path is not None:
        folders = filter(None, [str(python_path), os.environ.get("PYTHONPATH")])
        environment["PYTHONPATH"] = os.pathsep.join(folders)
    return subprocess.run(
        [sys.executable, "-m", "gpucomm", *map(str, arguments)],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=120,
    )


def assert_one_line_error(result, cause):
    assert result.returncode != 0
    assert len(result.stderr.splitlines()) == 1, result.stderr
    assert result.stderr.startswith("gpucomm")
    assert cause in result.stderr
