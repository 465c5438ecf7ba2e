"""Arrays in VMM memory, and what a process spends on them."""

import contextlib
import os
import resource

import numpy as np

import gpucomm
from tests.support import cuda
from tests.support.exporters import export
from tests.support.messages import MIB, pattern

PIECE = 2 * MIB


def bytes_in(pieces, offset, size, seed=None, stream=None):
    """An array there, filled with a pattern if there is a seed."""
    if seed is not None:
        with cuda.pushed(pieces.context):
            cuda.write(pieces.address + offset, pattern(size, seed))
    return export("cai", pieces.address + offset, size, np.uint8, stream=stream)


def read(pieces, offset, size):
    with cuda.pushed(pieces.context):
        return cuda.read(pieces.address + offset, size)


def opens():
    """Since the last reset of the statistics."""
    return gpucomm.stats()["ipc_cache"]["opens"]


def reasons():
    return " | ".join(gpucomm.stats()["fallbacks"])


def descriptors():
    return len(os.listdir("/proc/self/fd"))


@contextlib.contextmanager
def spare_descriptors(count):
    """Leaves the process just that many to open."""
    limits, hoard = resource.getrlimit(resource.RLIMIT_NOFILE), []
    highest = max(map(int, os.listdir("/proc/self/fd")))
    resource.setrlimit(resource.RLIMIT_NOFILE, (highest + 16, limits[1]))
    try:
        with contextlib.suppress(OSError):
            while True:
                hoard.append(os.dup(2))
        for _ in range(count):
            os.close(hoard.pop())
        yield
    finally:
        for descriptor in hoard:
            os.close(descriptor)
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
