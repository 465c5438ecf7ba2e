"""Collects each rank's `Rank`."""

import contextlib
import os
import platform
from pathlib import Path
from typing import TYPE_CHECKING

from gpucomm._base import settings
from gpucomm._base.errors import GpucommError
from gpucomm._cli import frameworks, machine
from gpucomm._cli.doctor.findings import Rank

if TYPE_CHECKING:
    from mpi4py import MPI


def describe(world: "MPI.Intracomm") -> Rank:
    """Collective."""
    node = world.Split_type(machine.load_mpi().COMM_TYPE_SHARED)
    place, first = node.rank, node.bcast(world.rank)
    node.Free()
    try:
        devices, why_no_gpu = machine.require_devices(), ""
    except GpucommError as error:
        devices, why_no_gpu = [], str(error)
    boot_id = pid_namespace = ""
    with contextlib.suppress(OSError):
        pid_namespace = os.readlink("/proc/self/ns/pid")
        boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return Rank(
        rank=world.rank,
        node=first,
        host=platform.node(),
        boot_id=boot_id,
        pid_namespace=pid_namespace,
        is_wsl="microsoft" in platform.release().lower(),
        cores=sorted(os.sched_getaffinity(0)),
        gpu=devices[place % len(devices)] if devices else None,
        why_no_gpu=why_no_gpu,
        visible_gpus=[device["uuid"] for device in devices],
        allowed_routes=list(settings.ROUTES),
        allocator_settings=frameworks.allocator_settings(),
    )
