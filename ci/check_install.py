"""Checks the gpucomm that this interpreter imports, which ci/installs has just installed."""

import argparse
import os
import pickle
import platform
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

os.environ["GPUCOMM_DRIVER"] = "emulated"

import numpy as np

import gpucomm

CONSUMER = "import pickle, sys; print(pickle.load(sys.stdin.buffer).open().to_numpy().sum())"


def check_files(checkout: Path) -> None:
    source, installed = checkout / "gpucomm", Path(gpucomm.__file__).parent
    assert installed.is_relative_to(sys.prefix), f"{installed} is not the installed package"
    for pattern in ("*.py", "*.pyi", "*.ptx", "py.typed"):
        for path in source.rglob(pattern):
            assert (installed / path.relative_to(source)).exists(), f"{path} was not installed"


def check_without_mpi() -> None:
    with gpucomm.share(gpucomm.to_device(np.arange(10))) as export:
        command, handle = [sys.executable, "-c", CONSUMER], pickle.dumps(export.handle)
        assert subprocess.check_output(command, input=handle, timeout=60).strip() == b"45"
    for program in ("import gpucomm; gpucomm.wrap", "from gpucomm import MPI"):
        result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
        assert "pip install mpich" in result.stderr.splitlines()[-1], result.stderr


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--no-mpi", action="store_true", help="there is no MPI library")
    options = parser.parse_args()
    check_files(options.checkout)
    if options.no_mpi:
        check_without_mpi()
        print("With no MPI library, sharing works, and wrap says what to install.")
    else:
        versions = (f"{name} {version(name)}" for name in ("numpy", "mpi4py"))
        print(f"Python {platform.python_version()}", *versions, sep=", ")


if __name__ == "__main__":
    main()
