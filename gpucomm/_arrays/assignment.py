"""Moves values into and out of a `DeviceArray`, with NumPy's rules for converting and
broadcasting."""

from __future__ import annotations

import contextlib
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from gpucomm._arrays.description import Described, Description
from gpucomm._arrays.indexing import broadcast_strides
from gpucomm._arrays.protocols import describe, inspect, is_array
from gpucomm._arrays.strided_copy import Writer, wait_for
from gpucomm._base.errors import BufferAccessError, BufferTypeError, GpucommError
from gpucomm._driver.streams import LEGACY_STREAM, OwnedEvent, stream_handle
from gpucomm._memory.api import allocation

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, NDArray


_keeper = ThreadPoolExecutor(1, "gpucomm-copy")  # its thread starts at first use


def host_array(values: ArrayLike) -> NDArray[Any]:
    host = np.asarray(values)
    if describe(host, ordered=False).kind not in ("host", "pinned", "managed"):
        raise BufferTypeError("expected a host array, but its address is device memory")
    return host


def download(array: Description) -> NDArray[Any]:
    """After the work queued on the legacy default stream."""
    if array.c_contiguous or array.f_contiguous:
        host = np.empty(array.shape, array.dtype, "C" if array.c_contiguous else "F")
        allocation.download(host.ctypes.data, array.address, array.nbytes)
        return host
    span = np.empty(array.high - array.low, np.uint8)
    allocation.download(span.ctypes.data, array.address + array.low, span.size)
    return np.ndarray(array.shape, array.dtype, span.data, -array.low, array.strides).copy()


def _converted(target: Description, values: Any, shape: tuple[int, ...]) -> NDArray[Any]:
    """Contiguous, in that shape, and in the target's order and type."""
    order: Literal["C", "F"] = "F" if target.f_contiguous and not target.c_contiguous else "C"
    is_raw_bits = target.dtype.names == (target.element.name,)
    if isinstance(values, list | tuple | range) and not is_raw_bits:
        # Only with the type at hand does NumPy read a tuple as a record, and check ranges.
        host = np.empty(shape, target.dtype, order)
        host[...] = values
    else:
        host = host_array(values)
    source = describe(host)
    same_type = source.element.name == target.element.name
    same_order = source.c_contiguous if order == "C" else source.f_contiguous
    if same_type and same_order and source.shape == shape:
        return host
    if not same_type and is_raw_bits:
        raise BufferTypeError(
            f"cannot convert {host.dtype} to {target.element.name}; "
            "for a type that NumPy lacks, import ml_dtypes first"
        )
    converted = np.empty(shape, host.dtype if same_type else target.dtype, order)
    converted[...] = values if np.isscalar(values) else host
    return converted


def _from_host(target: Description, host: NDArray[Any], stream: int, waits: bool) -> None:
    is_dense = target.c_contiguous or target.f_contiguous
    if not target.nbytes or (is_dense and waits and host.shape == target.shape):
        allocation.upload(target.address, host.ctypes.data, target.nbytes)
        return
    with Writer(target, stream) as writer:
        if is_dense and not host.ndim and len(set(host.tobytes())) == 1:
            writer.set_bytes(host.tobytes()[0])
        else:
            strides = broadcast_strides(host.shape, host.strides, target.shape)
            writer.copy(writer.stage(host.ctypes.data, host.nbytes), strides)
    if waits:
        wait_for(target, stream)


def _keep_until(event: OwnedEvent, source: Description) -> None:
    """A framework would give the memory to another array while the copy still reads it."""
    with contextlib.suppress(GpucommError):  # the program's own next call meets the failure too
        event.synchronize()


def _from_device(target: Description, values: object, stream: int, waits: bool) -> None:
    # As for a kernel, the order of a DeviceArray's work is the program's to give.
    is_foreign = not isinstance(values, Described)
    source = describe(values, ordered=is_foreign)
    if source.element.name != target.element.name:
        raise BufferTypeError(
            f"a copy on the device cannot convert {source.element.name} to {target.element.name}"
        )
    strides = broadcast_strides(source.shape, source.strides, target.shape)
    if not target.nbytes:
        return
    writer = Writer(target, stream)
    if not writer.can_read(source):  # copies between GPUs are trusted only after a check
        wait_for(target, stream)
        wait_for(source, source.stream_handle or LEGACY_STREAM)
        host = _converted(target, download(source), target.shape)
        return _from_host(target, host, stream, waits)
    with writer:
        if source.stream_handle not in (None, stream):
            writer.come_after(source.stream_handle or LEGACY_STREAM)
        writer.copy(source.address, strides)
    if waits:
        wait_for(target, stream)
    elif is_foreign:
        (event := OwnedEvent(target.claimed_device, False)).record(stream)
        try:
            _keeper.submit(_keep_until, event, source)
        except RuntimeError:  # there is no thread to be had, as at exit
            event.synchronize()


def _is_on_device(values: object) -> bool:
    if isinstance(values, np.ndarray | np.generic | list | tuple) or not is_array(values):
        return False
    found = inspect(values)
    return found.on_device or (found.claims_cuda and not found.nbytes)


def assign(target: Description, values: Any, stream: object, *, is_one_value: bool = False) -> None:
    """With no stream it works in the legacy default stream, and waits."""
    if target.readonly:
        raise BufferAccessError("the array is read-only")
    handle, waits = LEGACY_STREAM if stream is None else stream_handle(stream), stream is None
    if _is_on_device(values):
        if is_one_value and inspect(values).ndim:
            raise ValueError("fill takes one value: use copy_from for an array")
        _from_device(target, values, handle, waits)
    else:
        shape = () if is_one_value or np.isscalar(values) else target.shape
        _from_host(target, _converted(target, values, shape), handle, waits)
