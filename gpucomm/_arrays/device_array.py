"""A plain device array, for programs that have no framework and for memory that is shared."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, NoReturn, SupportsIndex

import numpy as np

from gpucomm._arrays.description import Described, Description, describe_memory
from gpucomm._arrays.dlpack import export_capsule
from gpucomm._arrays.indexing import select
from gpucomm._arrays.protocols import describe
from gpucomm._base.errors import BufferAccessError, BufferTypeError
from gpucomm._driver.streams import LEGACY_STREAM, stream_handle
from gpucomm._memory.api import allocation

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, DTypeLike, NDArray
    from typing_extensions import Self

_DLPACK_CUDA = 2


class DeviceArray(Described):
    """An array in GPU memory, which any framework can take without a copy.

    Make one with `empty` or `to_device`. Its stream is the legacy default stream.
    """

    __module__ = "gpucomm"
    __slots__ = ("__weakref__", "_lent")
    _lent: Description

    def __init__(self, *args: NoReturn, **kwargs: NoReturn) -> None:
        raise TypeError("make a DeviceArray with gpucomm.empty or gpucomm.to_device")

    @classmethod
    def _wrap(
        cls,
        address: int,
        shape: Sequence[int],
        strides: Sequence[int] | None,
        dtype: object,
        device: int,
        readonly: bool,
        owner: object,
    ) -> Self:
        """Foreign memory. The array, its views and all that is made from them keep `owner`."""
        array = cls.__new__(cls)
        array._description = describe_memory(
            address, shape, strides, dtype, device, readonly, owner
        )
        return array

    @property
    def _open(self) -> Description:
        description = self._description
        if description is None:
            raise BufferAccessError("the array is closed")
        return description

    @property
    def address(self) -> int:
        """The device address of the first element."""
        return self._open.address

    @property
    def shape(self) -> tuple[int, ...]:
        return self._open.shape

    @property
    def strides(self) -> tuple[int, ...]:
        """In bytes."""
        return self._open.strides

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._open.dtype

    @property
    def ndim(self) -> int:
        return self._open.ndim

    @property
    def size(self) -> int:
        return math.prod(self._open.shape)

    @property
    def nbytes(self) -> int:
        return self._open.nbytes

    @property
    def device(self) -> int:
        return self._open.claimed_device

    @property
    def readonly(self) -> bool:
        return self._open.readonly

    def to_numpy(self) -> NDArray[Any]:
        """A copy on the host, made after the work queued on the legacy default stream."""
        this = self._open
        if this.c_contiguous or this.f_contiguous:
            host = np.empty(this.shape, this.dtype, "C" if this.c_contiguous else "F")
            allocation.download(host.ctypes.data, this.address, this.nbytes)
            return host
        span = np.empty(this.high - this.low, np.uint8)
        allocation.download(span.ctypes.data, this.address + this.low, span.size)
        return np.ndarray(this.shape, this.dtype, span.data, -this.low, this.strides).copy()

    def __getitem__(self, key: object) -> DeviceArray:
        """A view, by integers, slices, ``...`` and ``None``."""
        this = self._open
        offset, shape, strides = select(this.shape, this.strides, key)
        return DeviceArray._wrap(
            this.address + offset if this.nbytes else this.address,
            shape,
            strides,
            this.element,
            this.claimed_device,
            this.readonly,
            this.owner,
        )

    def __setitem__(self, key: object, values: ArrayLike) -> None:
        """Copy host values into a contiguous part, and wait until they are there."""
        target = self[key]._open
        if target.readonly:
            raise BufferAccessError("the array is read-only")
        if not (target.c_contiguous or target.f_contiguous):
            raise BufferAccessError(
                f"cannot copy into a view that is not contiguous (shape {target.shape}, "
                f"strides {target.strides})"
            )
        order: Literal["C", "F"] = "C" if target.c_contiguous else "F"
        is_raw_bits = target.dtype.names == (target.element.name,)
        if isinstance(values, list | tuple | range) and not is_raw_bits:
            # Only with the type at hand does NumPy read a tuple as a record, and check ranges.
            host = np.empty(target.shape, target.dtype, order)
            host[...] = values
        else:
            host = _host_array(values)
        source = describe(host)
        same_type = source.element.name == target.element.name
        same_order = source.c_contiguous if target.c_contiguous else source.f_contiguous
        if not (same_type and same_order and source.shape == target.shape):
            if not same_type and is_raw_bits:
                raise BufferTypeError(
                    f"cannot convert {host.dtype} to {target.element.name}; "
                    "for a type that NumPy lacks, import ml_dtypes first"
                )
            dtype = host.dtype if same_type else target.dtype
            converted = np.empty(target.shape, dtype, order)
            converted[...] = values if np.isscalar(values) else host
            source = describe(converted)
        allocation.upload(target.address, source.address, target.nbytes)

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("a 0-d array has no length")
        return self.shape[0]

    def __bool__(self) -> NoReturn:
        raise TypeError("a DeviceArray has no truth value: test its size, or its to_numpy()")

    def __eq__(self, other: object) -> bool:
        if other is self:  # weak sets and dictionaries ask this
            return True
        raise TypeError("a DeviceArray cannot be compared: compare its to_numpy(), or use 'is'")

    __hash__ = object.__hash__

    def __array__(self, *args: object, **kwargs: object) -> NoReturn:
        raise BufferTypeError("a DeviceArray is not on the host: call its to_numpy()")

    def __reduce__(self) -> tuple[Any, ...]:
        """By value, through the host. It arrives on the current device."""
        this, host = self._open, self.to_numpy()
        is_fortran = this.f_contiguous and not this.c_contiguous
        # A name stands for the types that NumPy lacks, whether or not ml_dtypes is loaded.
        dtype = this.element.name if this.element.name.isidentifier() else this.dtype
        content = (host.T if is_fortran else host).reshape(-1).view(np.uint8)
        return _from_bytes, (content, this.shape, dtype, is_fortran)

    def __deepcopy__(self, memo: object = None) -> DeviceArray:
        return _from_bytes(*DeviceArray.__reduce__(self)[1], device=self.device)

    __copy__ = __deepcopy__

    def __repr__(self) -> str:
        this = self._description
        if this is None:
            return "DeviceArray(closed)"
        return f"DeviceArray(shape={this.shape}, dtype={this.element.name}, device={self.device})"

    def close(self) -> None:
        """Let go of the memory, which lasts as long as any view or array made from this one."""
        self._description = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        # A consumer of this protocol holds only this object, so `close` must now leave the memory.
        self._lent = this = self._open
        dtype = this.dtype
        typestr = f"|V{dtype.itemsize}" if dtype.isbuiltin == 2 else dtype.str
        return {
            "version": 3,
            "shape": this.shape,
            "strides": None if this.c_contiguous else this.strides,
            "typestr": typestr,
            "descr": dtype.descr if dtype.names else [("", typestr)],
            "data": (this.address if this.nbytes else 0, this.readonly),
            "stream": LEGACY_STREAM,
        }

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CUDA, self.device

    def __dlpack__(
        self,
        *,
        stream: object = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        this = self._open
        if copy or (dl_device is not None and tuple(dl_device) != self.__dlpack_device__()):
            raise BufferAccessError("a DeviceArray exports only its own memory, never a copy")
        if stream is not None and stream != -1:
            handle = stream_handle(stream)
            if handle != LEGACY_STREAM and this.nbytes:
                allocation.make_stream_wait(this.address, handle)
        return export_capsule(this, max_version is not None and max_version[0] >= 1)


def _host_array(values: ArrayLike) -> NDArray[Any]:
    host = np.asarray(values)
    if describe(host, ordered=False).kind not in ("host", "pinned", "managed"):
        raise BufferTypeError("expected a host array, but its address is device memory")
    return host


def empty(
    shape: SupportsIndex | Sequence[SupportsIndex], dtype: DTypeLike, *, device: int | None = None
) -> DeviceArray:
    """An uninitialised array in C order. `dtype` is NumPy's, or a name such as ``"bfloat16"``.

    The default device is that of the current context, else 0.
    """
    given: Any = shape
    try:
        lengths = [operator.index(n) for n in (given if np.iterable(given) else [given])]
    except TypeError:
        raise BufferTypeError(f"a shape is made of integers, not {shape!r}") from None
    plan = describe_memory(0, lengths, None, dtype, 0, False, None)
    if plan.dtype.hasobject or plan.dtype.shape or not plan.element.itemsize:
        raise BufferTypeError(f"a DeviceArray cannot hold elements of type {plan.dtype}")
    memory = allocation.Allocation(plan.nbytes, device)
    return DeviceArray._wrap(
        memory.address, lengths, None, plan.element, memory.device, False, memory
    )


def to_device(host_array: ArrayLike, *, device: int | None = None) -> DeviceArray:
    """A copy of a host array in C order, complete on return. The default device is as `empty`'s."""
    host = _host_array(host_array)
    array = empty(host.shape, host.dtype, device=device)
    array[...] = host
    return array


def empty_in_order(
    shape: Sequence[int], dtype: DTypeLike, is_fortran: bool, device: int | None = None
) -> DeviceArray:
    array = empty(shape[::-1] if is_fortran else shape, dtype, device=device)
    if not is_fortran:
        return array
    this = array._open
    return DeviceArray._wrap(
        this.address, shape, this.strides[::-1], dtype, array.device, False, this.owner
    )


def _from_bytes(
    content: NDArray[np.uint8],
    shape: Sequence[int],
    dtype: DTypeLike,
    is_fortran: bool,
    *,
    device: int | None = None,
) -> DeviceArray:
    """Pickles name this function."""
    array = empty_in_order(shape, dtype, is_fortran, device)
    if content.nbytes != array.nbytes:
        raise BufferTypeError("the pickle of a DeviceArray has the wrong number of bytes")
    allocation.upload(array.address, content.ctypes.data, content.nbytes)
    return array
