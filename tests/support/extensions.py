"""Compiles Cython modules that only tests need, against the checkout's declarations."""

import fcntl
import hashlib
import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]


def compile_in_place(source, package_root=CHECKOUT):
    flags = f"-O0 -DGPUCOMM_ASSERTIONS -I{CHECKOUT / 'include'}"
    paths = os.pathsep.join(filter(None, [str(package_root), os.environ.get("PYTHONPATH")]))
    result = subprocess.run(
        [sys.executable, "-m", "Cython.Build.Cythonize", "-i3", "-X", "cdivision=True", source],
        env=os.environ | {"CFLAGS": flags, "PYTHONPATH": paths},
        cwd=source.parent,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr


def load(source):
    """The build is kept under build/ for as long as no declaration changes."""
    inputs = [source, *CHECKOUT.glob("gpucomm/**/*.pxd"), *CHECKOUT.glob("include/**/*.h")]
    digest = hashlib.sha256(b"".join(map(Path.read_bytes, sorted(inputs))) + sys.version.encode())
    folder = CHECKOUT / "build" / "test-extensions" / digest.hexdigest()[:12]
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not any(folder.glob("*.so")):
            compile_in_place(Path(shutil.copy(source, folder)))
    spec = importlib.util.spec_from_file_location(source.stem, next(folder.glob("*.so")))
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
