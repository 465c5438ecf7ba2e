"""GPU-aware, stream-aware messaging for mpi4py, on any MPI."""

import atexit as _atexit
from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

# First, so that the command line can report a failure of the imports below in one line.
from gpucomm._cli import failure as _failure
from gpucomm._cli import launched as _launched

try:
    from gpucomm import cuda  # this reads the settings and opens the driver
except Exception:
    _atexit.register(_launched.end_job_if_uncaught)
    raise

from gpucomm._base.errors import (
    BufferAccessError,
    BufferTypeError,
    BufferValueError,
    DamagedHandleError,
    DriverError,
    DriverUnavailableError,
    ExporterGoneError,
    ForeignHandleError,
    GpucommError,
    HandleVersionError,
    RevokedHandleError,
    SettingError,
    SharingError,
    TransferError,
    TruncatedHandleError,
    UnsupportedError,
)
from gpucomm._base.resources import reset_stats, stats, trim
from gpucomm._facade.import_hook import install
from gpucomm._mpi.loading import import_mpi as _import_mpi

_NEEDING_NUMPY = {
    **dict.fromkeys(("DeviceArray", "empty", "to_device"), "gpucomm._arrays.device_array"),
    "bundle": "gpucomm._arrays.bundle",
    "pointer_info": "gpucomm._arrays.pointer_info",
    **dict.fromkeys(("Export", "share"), "gpucomm._sharing.export"),
    "SharedHandle": "gpucomm._sharing.handle",
}
# Importing these starts MPI, so it waits until they are asked for.
_COMMUNICATORS = ("wrap", "Comm", "Intracomm", "Intercomm", "Topocomm", "Cartcomm", "Graphcomm")
_NEEDING_MPI = dict.fromkeys(
    (*_COMMUNICATORS, "Distgraphcomm", "Request", "Prequest", "Message"), "gpucomm._comm.classes"
)

if _TYPE_CHECKING:
    from gpucomm import MPI as MPI
    from gpucomm._arrays.bundle import bundle
    from gpucomm._arrays.device_array import DeviceArray, empty, to_device
    from gpucomm._arrays.pointer_info import pointer_info
    from gpucomm._comm.classes import Cartcomm as Cartcomm
    from gpucomm._comm.classes import Comm as Comm
    from gpucomm._comm.classes import Distgraphcomm as Distgraphcomm
    from gpucomm._comm.classes import Graphcomm as Graphcomm
    from gpucomm._comm.classes import Intercomm as Intercomm
    from gpucomm._comm.classes import Intracomm as Intracomm
    from gpucomm._comm.classes import Message as Message
    from gpucomm._comm.classes import Prequest as Prequest
    from gpucomm._comm.classes import Request as Request
    from gpucomm._comm.classes import Topocomm as Topocomm
    from gpucomm._comm.classes import wrap as wrap
    from gpucomm._sharing.export import Export, share
    from gpucomm._sharing.handle import SharedHandle
else:

    def __getattr__(name: str) -> object:
        if name == "MPI":
            return _import_module("gpucomm.MPI")
        if name in _NEEDING_MPI:
            _import_mpi()  # first: under `gpucomm run`, it imports these modules
        elif name not in _NEEDING_NUMPY:
            raise AttributeError(f"module 'gpucomm' has no attribute {name!r}")
        globals()[name] = getattr(_import_module((_NEEDING_MPI | _NEEDING_NUMPY)[name]), name)
        return globals()[name]

    # NumPy reads OMP_NUM_THREADS as it loads, which the program of `run` may be about to set.
    if _failure.command() != "run":
        for _name in _NEEDING_NUMPY:
            __getattr__(_name)


__all__ = [
    "BufferAccessError",
    "BufferTypeError",
    "BufferValueError",
    "DamagedHandleError",
    "DeviceArray",
    "DriverError",
    "DriverUnavailableError",
    "Export",
    "ExporterGoneError",
    "ForeignHandleError",
    "GpucommError",
    "HandleVersionError",
    "RevokedHandleError",
    "SettingError",
    "SharedHandle",
    "SharingError",
    "TransferError",
    "TruncatedHandleError",
    "UnsupportedError",
    "bundle",
    "cuda",
    "empty",
    "install",
    "pointer_info",
    "reset_stats",
    "share",
    "stats",
    "to_device",
    "trim",
]
