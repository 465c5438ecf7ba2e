"""A plain device array, for programs that have no framework and for memory that is shared."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn, SupportsIndex

import numpy as np

from gpucomm._arrays import assignment
from gpucomm._arrays.description import Described, Description, describe_memory
from gpucomm._arrays.dlpack import export_capsule
from gpucomm._arrays.indexing import reshaped_strides, select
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
        return assignment.download(self._open)

    def __getitem__(self, key: object) -> DeviceArray:
        """A view, by integers, slices, ``...`` and ``None``."""
        this = self._open  # once, since a finalizer or another thread may close it meanwhile
        return _view(this, *select(this.shape, this.strides, key))

    @property
    def T(self) -> DeviceArray:
        """A view with the axes reversed."""
        this = self._open
        return _view(this, 0, this.shape[::-1], this.strides[::-1])

    def reshape(self, *shape: SupportsIndex | Sequence[SupportsIndex]) -> DeviceArray:
        """As in NumPy: a view where the strides allow one, and else a copy."""
        this = self._open
        # Its elements have no bytes, so that NumPy checks the shape at no cost.
        lengths = np.empty(this.shape, []).reshape(*shape).shape  # type: ignore[arg-type]
        if this.c_contiguous:
            return _view(this, 0, lengths, None)
        strides = reshaped_strides(this.shape, this.strides, lengths)
        return _view(self.copy()._open if strides is None else this, 0, lengths, strides)

    def copy(self) -> DeviceArray:
        """A copy in C order on the same device, complete on return."""
        array = empty_in_order(self.shape, self._open.element, False, self.device)
        array.copy_from(self)
        return array

    def copy_from(self, source: object, stream: object = None) -> None:
        """Copy host values, or any framework's device array of the same type, broadcasting them.

        With a stream it returns once the copy is queued there, and else once it is complete.
        """
        assignment.assign(self._open, source, stream)

    def fill(self, value: object, stream: object = None) -> None:
        """Set every element. The stream is as for `copy_from`."""
        assignment.assign(self._open, value, stream, is_one_value=True)

    def __setitem__(self, key: object, values: object) -> None:
        self[key].copy_from(values)

    def __float__(self) -> float:
        if self.size != 1:
            raise TypeError(f"only an array of one element is a float, and this has {self.size}")
        return float(self.to_numpy().reshape(()))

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
        is_fortran = self._open.f_contiguous and not self._open.c_contiguous
        return self.T.copy().T if is_fortran else self.copy()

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


def _view(
    array: Description, offset: int, shape: Sequence[int], strides: Sequence[int] | None
) -> DeviceArray:
    return DeviceArray._wrap(
        array.address + offset if array.nbytes else array.address,
        shape,
        strides,
        array.element,
        array.claimed_device,
        array.readonly,
        array.owner,
    )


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
    host = assignment.host_array(host_array)
    array = empty(host.shape, host.dtype, device=device)
    array[...] = host
    return array


def empty_in_order(
    shape: Sequence[int], dtype: Any, is_fortran: bool, device: int | None = None
) -> DeviceArray:
    array = empty(shape[::-1] if is_fortran else shape, dtype, device=device)
    return array.T if is_fortran else array


def _from_bytes(
    content: NDArray[np.uint8], shape: Sequence[int], dtype: DTypeLike, is_fortran: bool
) -> DeviceArray:
    """Pickles name this function."""
    array = empty_in_order(shape, dtype, is_fortran)
    if content.nbytes != array.nbytes:
        raise BufferTypeError("the pickle of a DeviceArray has the wrong number of bytes")
    allocation.upload(array.address, content.ctypes.data, content.nbytes)
    return array
