"""The Python names that the layers above import from this folder."""

from gpucomm._host_copies.copies import HostCopy, pack_on_device
from gpucomm._host_copies.requests import watch

__all__ = ["HostCopy", "pack_on_device", "watch"]
