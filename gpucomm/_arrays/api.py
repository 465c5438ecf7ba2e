"""The Python names that the layers above import from this folder."""

from gpucomm._arrays import frameworks
from gpucomm._arrays.description import (
    Description,
    Element,
    describe_address,
    describe_memory,
    element_of,
)
from gpucomm._arrays.device_array import DeviceArray, empty, empty_in_order, to_device
from gpucomm._arrays.protocols import inspect, inspect_message, is_array

__all__ = [
    "Description",
    "DeviceArray",
    "Element",
    "describe_address",
    "describe_memory",
    "element_of",
    "empty",
    "empty_in_order",
    "frameworks",
    "inspect",
    "inspect_message",
    "is_array",
    "to_device",
]
