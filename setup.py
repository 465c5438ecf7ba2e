"""Builds the Cython modules and the emulator. The metadata is in pyproject.toml."""

import os
from glob import glob

from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

EMULATOR = "libcuda_emulated"
HEADERS = sorted(glob("include/gpucomm/*.h"))
KERNEL_HEADERS = sorted(glob("include/gpucomm/kernels/*.h"))
# CFLAGS comes before these on the command line, so it gets the say on optimisation.
OPTIMISE = [] if "-O" in os.environ.get("CFLAGS", "") else ["-O2", "-g0"]
# GCC's own memset, a `rep stos`, is slower than the C library's by 3% of a small message's time.
COMPILE = ["-Wall", "-Wextra", "-pthread", "-fno-builtin-memset", "-fno-plt", *OPTIMISE]
JOBS = min(len(os.sched_getaffinity(0)), 16)


def extension(name: str, sources: list[str], headers: list[str]) -> Extension:
    return Extension(
        name,
        sources,
        include_dirs=["include"],
        depends=HEADERS + headers,
        libraries=["dl", "rt"],
        extra_compile_args=COMPILE,
        extra_link_args=["-pthread"],
    )


class BuildExtensions(build_ext):
    def finalize_options(self) -> None:
        super().finalize_options()
        self.parallel = self.parallel or JOBS

    def get_ext_filename(self, fullname: str) -> str:
        # The emulator is a plain shared library, not a Python module.
        if fullname.endswith(EMULATOR):
            return os.path.join(*fullname.split(".")) + ".so"
        return super().get_ext_filename(fullname)


modules = cythonize(
    [
        extension(
            path.removesuffix(".pyx").replace("/", "."),
            [path],
            KERNEL_HEADERS if "/_kernels/" in path else [],
        )
        for path in sorted(glob("gpucomm/**/*.pyx", recursive=True))
    ],
    build_dir="build/cython",
    nthreads=JOBS,
    compiler_directives={
        "language_level": 3,
        "annotation_typing": False,
        "auto_pickle": False,
        "autotestdict": False,
        "cdivision": True,
    },
)
emulator = extension(
    f"gpucomm._emulator.{EMULATOR}",
    sorted(glob("gpucomm/_emulator/*.c")),
    [*sorted(glob("gpucomm/_emulator/*.h")), *KERNEL_HEADERS, "gpucomm/_kernels/kernels.cu"],
)

setup(ext_modules=[emulator, *modules], cmdclass={"build_ext": BuildExtensions})
