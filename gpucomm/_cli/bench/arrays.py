"""The kinds of device array that a benchmark can run on."""

import argparse
import importlib
import importlib.util
import math
from typing import Any

import numpy as np

import gpucomm
from gpucomm._base.errors import GpucommError
from gpucomm._cli import machine
from gpucomm._memory.allocation import VmmAllocation

KINDS = {"gpucomm": "DeviceArray", "cupy": "CuPy", "torch": "PyTorch"}
PYTORCH_PIECE_SIZE = 20 << 20


def add_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--array", choices=KINDS, default="gpucomm", help="whose arrays (%(default)s)"
    )


def require(kind: str) -> None:
    if importlib.util.find_spec(kind) is None:
        raise GpucommError(f"--array {kind}: {KINDS[kind]} is not installed")
    if kind != "gpucomm" and machine.is_emulated():
        raise GpucommError(f"--array {kind}: {KINDS[kind]} cannot run on the emulator")


def allocate(kind: str, size: int, device: int) -> Any:
    """A one-dimensional array of bytes. The device becomes the framework's current one."""
    if kind == "gpucomm":
        return gpucomm.empty((size,), "uint8", device=device)
    try:
        framework = importlib.import_module(kind)
        if kind == "cupy":
            framework.cuda.Device(device).use()
            return framework.empty(size, dtype="uint8")
        framework.cuda.set_device(device)
        return framework.empty(size, dtype=framework.uint8, device="cuda")
    except Exception as error:  # frameworks raise anything, for no GPU support as for no memory
        raise GpucommError(f"{KINDS[kind]} cannot allocate {size} bytes: {error}") from error


def allocate_as(kind: str, shape: tuple[int, ...], dtype: str, device: int) -> Any:
    if kind == "gpucomm":
        return gpucomm.empty(shape, dtype, device=device)
    flat = allocate(kind, math.prod(shape) * np.dtype(dtype).itemsize, device)
    return flat.view(getattr(importlib.import_module(kind), dtype)).reshape(shape)


def allocate_vmm(size: int, piece_size: int, device: int) -> gpucomm.DeviceArray:
    """Bytes in exportable pieces of VMM memory."""
    memory = VmmAllocation(size, piece_size, device)
    return gpucomm.DeviceArray._wrap(memory.address, (size,), None, "uint8", device, False, memory)


def address(array: Any) -> int:
    return int(array.__cuda_array_interface__["data"][0])
