"""What gpucomm runs on: the driver, the devices and the MPI."""

import contextlib
import dataclasses
import importlib.metadata
import os
import platform
from collections import Counter
from types import ModuleType
from typing import Any

import mpi4py

from gpucomm import cuda
from gpucomm._base.errors import DriverUnavailableError
from gpucomm._driver import table
from gpucomm._driver.devices import device_count
from gpucomm._mpi.loading import import_mpi

EMULATOR_CAVEAT = "the CUDA emulator, not a GPU: its timings say nothing about real hardware"


def version() -> str:
    try:
        return importlib.metadata.version("gpucomm")
    except importlib.metadata.PackageNotFoundError:
        return "(not installed)"


def is_emulated() -> bool:
    return (table.library() or "").endswith("libcuda_emulated.so")


def cuda_version() -> str | None:
    number = table.version()
    return None if number is None else f"{number // 1000}.{number % 1000 // 10}"


def require_devices() -> list[dict[str, Any]]:
    """Raises, with the reason, where there is none."""
    if device_count() == 0:
        raise DriverUnavailableError(f"{table.library()} has no device")
    return [dataclasses.asdict(device) for device in cuda.devices()]


def load_mpi() -> ModuleType:
    """``mpi4py.MPI``, with MPI not started by this call."""
    mpi4py.rc.initialize = False
    return import_mpi()


def mpi_name() -> str:
    vendor, numbers = load_mpi().get_vendor()
    return f"{vendor} {'.'.join(map(str, numbers))}"


def describe_software() -> dict[str, Any]:
    return {
        "gpucomm": version(),
        "python": platform.python_version(),
        "cpu": processor(),
        "emulated": is_emulated(),
        "cuda": cuda_version(),
        "mpi": mpi_name(),
        "mpi4py": mpi4py.__version__,
    }


def processor() -> str:
    name = platform.machine()
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as lines:
        models = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
        name = next(models, name)
    return f"{name}, {os.cpu_count()} cores"


def driver_line(testbed: dict[str, Any]) -> str:
    return f"Driver: {EMULATOR_CAVEAT if testbed['emulated'] else 'CUDA ' + str(testbed['cuda'])}"


def testbed_lines(testbed: dict[str, Any]) -> list[str]:
    """The heading of anything that prints a timing."""
    return [
        driver_line(testbed),
        f"Hardware: {_placement(testbed['gpus'], testbed['nodes'])}",
        f"Host: {testbed['cpu']}",
        f"MPI: {testbed['mpi']}, through mpi4py {testbed['mpi4py']}",
    ]


def _placement(gpus: list[dict[str, Any]], nodes: int) -> str:
    models = Counter({gpu["uuid"]: gpu["name"] for gpu in gpus}.values())
    ranks = "two ranks" if len(gpus) == 2 else f"{len(gpus)} ranks"
    if nodes == 1 and sum(models.values()) == 1:
        return f"{ranks} share one {gpus[0]['name']}"
    listed = " and ".join(
        name if count == 1 else f"{count} x {name}" for name, count in models.items()
    )
    return f"{ranks} on {'one node' if nodes == 1 else f'{nodes} nodes'}, with {listed}"
