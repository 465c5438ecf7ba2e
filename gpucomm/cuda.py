"""Devices, streams and events, for programs that have no framework to provide them.

Where a `device` is optional, the default is that of the current context, else 0.
"""

from gpucomm._driver.devices import set_device
from gpucomm._driver.objects import Event, Stream, available, devices

__all__ = ["Event", "Stream", "available", "devices", "set_device"]
