"""How each framework's device arrays are copied by a sender and made again by a receiver.

A sender imports no framework: if it has an array, the framework is loaded.
"""

import contextlib
import functools
import importlib
import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpucomm._arrays.api import DeviceArray, describe_address, empty_in_order, frameworks
from gpucomm._base.errors import TransferError
from gpucomm._driver.objects import available
from gpucomm._driver.streams import LEGACY_STREAM
from gpucomm._memory.api import borrow_on
from gpucomm._objects import snapshots

Shape = tuple[int, ...]
# Gives what pickles as the array that arrives.
Attach = Callable[[], tuple[Any, ...]]


class Snapshot(NamedTuple):
    outline: tuple[Any, ...]  # the arguments of `make_room`
    size: int
    memory: object  # contiguous; unused if the size is 0


class Room(NamedTuple):
    memory: object  # contiguous
    finish: Callable[[], Any]  # gives the array, once the memory is filled


class Kind(ABC):
    name: str
    module: str
    class_name: str

    def array_class(self) -> type | None:
        return getattr(sys.modules.get(self.module), self.class_name, None)

    def reduce(self, array: Any, attach: Attach) -> Any:
        """What `__reduce__` would return, or NotImplemented to leave it to the framework."""
        return attach()

    @abstractmethod
    def place(self, array: Any) -> tuple[int, int] | None:
        """The array's address and the stream of its snapshot; None if no stream can write it."""

    @abstractmethod
    def snapshot(self, array: Any) -> Snapshot:
        """Queued in the array's current stream; the host does not wait."""

    @abstractmethod
    def make_room(self, *outline: Any) -> Room:
        """On the framework's current device."""

    def _require(self, module: str, has_gpu: Callable[[Any], object]) -> Any:
        problem = f"the object holds a {self.name} array on a GPU, but on this rank"
        if not available():
            raise TransferError(f"{problem} gpucomm has no driver or no device")
        try:
            framework = importlib.import_module(module)
        except ImportError as error:
            raise TransferError(f"{problem} {module} cannot be imported: {error}") from error
        if not has_gpu(framework):
            raise TransferError(f"{problem} {module} has no GPU")
        return framework


def _order(is_c: bool, is_fortran: bool) -> str:
    return "F" if is_fortran and not is_c else "C"


def _pack(
    address: int,
    shape: Shape,
    strides: Sequence[int],
    size: int,
    order: str,
    stream: int,
    owner: Any,
) -> object:
    """For arrays whose allocator would wait for the whole device."""
    if not size:
        return None
    dims = list(zip(shape, strides, strict=True))
    if order == "F":
        dims.reverse()
    return snapshots.pack(address, dims, size // math.prod(shape), stream, owner)


class _Plain(Kind):
    name, module, class_name = "gpucomm", "gpucomm._arrays.device_array", "DeviceArray"

    def place(self, array: DeviceArray) -> tuple[int, int] | None:
        return (array.address, LEGACY_STREAM) if array.nbytes else None

    def snapshot(self, array: DeviceArray) -> Snapshot:
        this = array._open
        order = _order(this.c_contiguous, this.f_contiguous)
        memory = _pack(
            this.address, this.shape, this.strides, this.nbytes, order, LEGACY_STREAM, this
        )
        # A name stands for the types that NumPy lacks, whether or not ml_dtypes is loaded.
        dtype = this.dtype
        known_as = this.element.name if this.element.name.isidentifier() else dtype
        return Snapshot((this.shape, known_as, order), this.nbytes, memory)

    def make_room(self, *outline: Any) -> Room:
        shape, dtype, order = outline
        self._require(self.module, bool)
        array = empty_in_order(shape, dtype, order == "F")
        return Room(array, lambda: array)


class _Numba(Kind):
    name, module, class_name = "Numba", "numba.cuda.cudadrv.devicearray", "DeviceNDArray"

    def reduce(self, array: Any, attach: Attach) -> Any:
        place = self.place(array)
        return attach() if place is None or describe_address(place[0]).on_device else NotImplemented

    def place(self, array: Any) -> tuple[int, int] | None:
        interface = array.__cuda_array_interface__
        stream = interface.get("stream") or LEGACY_STREAM
        return (interface["data"][0], stream) if math.prod(array.shape) else None

    def snapshot(self, array: Any) -> Snapshot:
        shape = tuple(array.shape)
        size = math.prod(shape) * array.dtype.itemsize
        order = _order(array.is_c_contiguous(), array.is_f_contiguous())
        address, stream = self.place(array) or (0, 0)
        # Its own strides, since its interface calls a broadcast array contiguous.
        memory = _pack(address, shape, array.strides, size, order, stream, array)
        return Snapshot((shape, array.dtype, order), size, memory)

    def make_room(self, *outline: Any) -> Room:
        shape, dtype, order = outline
        cuda = self._require("numba.cuda", lambda cuda: cuda.is_available())
        array = cuda.device_array(shape, dtype, order=order)
        return Room(array, lambda: array)


class _Cupy(Kind):
    name, module, class_name = "CuPy", "cupy", "ndarray"

    def reduce(self, array: Any, attach: Attach) -> Any:
        own, base = type(array), self.array_class()
        hooks = ("__reduce__", "__reduce_ex__")
        pickles_itself = any(getattr(own, hook) is not getattr(base, hook) for hook in hooks)
        return NotImplemented if pickles_itself else attach()

    def place(self, array: Any) -> tuple[int, int] | None:
        stream = frameworks.cupy_stream(sys.modules["cupy"].cuda, array.data.device_id)
        return (array.data.ptr, stream or LEGACY_STREAM) if array.nbytes else None

    def snapshot(self, array: Any) -> Snapshot:
        cupy, flags = sys.modules["cupy"], array.flags
        order = _order(flags.c_contiguous, flags.f_contiguous)
        memory = None
        if array.nbytes:
            with array.device:
                if flags.c_contiguous or flags.f_contiguous:  # which needs no kernel compiled
                    memory = cupy.empty(array.nbytes, np.uint8)
                    memory.data.copy_from_device_async(array.data, array.nbytes)
                else:
                    memory = array.copy(order="C")
        return Snapshot((array.shape, array.dtype, order), array.nbytes, memory)

    def make_room(self, *outline: Any) -> Room:
        shape, dtype, order = outline
        cupy = self._require("cupy", lambda cupy: cupy.cuda.is_available())
        array = cupy.empty(shape, dtype, order)
        return Room(array, lambda: array)


class _Torch(Kind):
    name, module, class_name = "PyTorch", "torch", "Tensor"

    def reduce(self, array: Any, attach: Attach) -> Any:
        # PyTorch's own pickle copies nothing until it reaches a storage. A Parameter, a sparse
        # tensor and the like become plain tensors first, and each of those comes back here.
        if not array.is_cuda:
            return NotImplemented
        rebuild, arguments, *_ = reduced = array.__reduce_ex__(2)
        is_subclass = rebuild.__name__ == "_rebuild_from_type_v2"
        innermost = arguments[0] if is_subclass else rebuild
        # A wrapper's pickle would name the sender's device, and its parts arrive on another.
        if self._reads_storage(innermost) or innermost.__name__ == "_rebuild_wrapper_subclass":
            frameworks.require_memory(array)
        if self._reads_storage(rebuild):
            return attach()
        if self._reads_storage(innermost):
            fetch, number = attach()
            return rebuild, (fetch, arguments[1], number, arguments[3])  # its class and attributes
        return reduced

    @staticmethod
    def _reads_storage(rebuild: Any) -> bool:
        return rebuild.__module__ == "torch._utils" and "_rebuild_tensor" in rebuild.__name__

    @staticmethod
    def _bytes_of(dense: Any) -> Any:
        flat = dense.as_strided((dense.numel(),), (1,))
        return flat.view(sys.modules["torch"].uint8) if dense.numel() else None

    def place(self, array: Any) -> tuple[int, int] | None:
        stream = sys.modules["torch"].cuda.current_stream(array.device).cuda_stream
        return (array.data_ptr(), stream or LEGACY_STREAM) if array.numel() else None

    def snapshot(self, array: Any) -> Snapshot:
        # A clone has no gaps and no lazy bits, and keeps the order of the axes in memory.
        copy = array.as_subclass(self.array_class()).detach().clone()
        outline = (tuple(copy.shape), copy.stride(), str(copy.dtype), array.requires_grad)
        return Snapshot(outline, copy.numel() * copy.element_size(), self._bytes_of(copy))

    def make_room(self, *outline: Any) -> Room:
        shape, strides, dtype_name, requires_grad = outline
        torch = self._require("torch", lambda torch: torch.cuda.is_available())
        dtype = getattr(torch, dtype_name.removeprefix("torch."))
        tensor = torch.empty_strided(shape, strides, dtype=dtype, device="cuda")
        return Room(self._bytes_of(tensor), lambda: tensor.requires_grad_(requires_grad))


class _Jax(Kind):
    name, module, class_name = "JAX", "jax._src.array", "ArrayImpl"

    def reduce(self, array: Any, attach: Attach) -> Any:
        devices, dtype = array.devices(), array.dtype
        is_on_one_gpu = len(devices) == 1 and next(iter(devices)).platform == "gpu"
        is_whole_bytes = dtype.kind in "biufc" or dtype.name.startswith(("bfloat16", "float8_"))
        is_offloaded = array.sharding.memory_kind not in (None, "device")
        return attach() if is_on_one_gpu and is_whole_bytes and not is_offloaded else NotImplemented

    def place(self, array: Any) -> None:
        return None

    def snapshot(self, array: Any) -> Snapshot:
        # It cannot change, but it can be deleted or donated.
        with self._outside_mesh(sys.modules["jax"]):
            memory = array.copy() if array.nbytes else None
        return Snapshot((array.shape, array.dtype.name, array.weak_type), array.nbytes, memory)

    @staticmethod
    def _outside_mesh(jax: Any) -> Any:
        """Inside `jax.set_mesh`, which came with JAX 0.7, an operation follows the mesh."""
        if not hasattr(jax, "set_mesh"):
            return contextlib.nullcontext()
        return jax.set_mesh(jax.sharding.Mesh(np.empty((), object), ()))

    @staticmethod
    def _current_gpu(jax: Any) -> Any:
        chosen = jax.config.jax_default_device
        if getattr(chosen, "platform", None) == "gpu":
            return chosen
        try:
            return jax.local_devices(backend="gpu")[0]
        except RuntimeError:
            return None

    def make_room(self, *outline: Any) -> Room:
        shape, dtype_name, is_weak = outline
        jax = self._require("jax", self._current_gpu)
        device, dtype = self._current_gpu(jax), jax.numpy.dtype(dtype_name)
        size, ordinal = math.prod(shape) * dtype.itemsize, device.local_hardware_id
        target = None
        if size:
            # JAX has no array that may be written, and its pool holds most of the GPU's memory.
            scratch = borrow_on(ordinal, size)
            target = DeviceArray._wrap(scratch.address, shape, None, dtype, ordinal, False, scratch)

        def finish() -> Any:
            with self._outside_mesh(jax):
                if target is None:
                    array = jax.device_put(np.empty(shape, dtype), device)
                else:
                    array = jax.dlpack.from_dlpack(target).copy().block_until_ready()
                if is_weak:  # which no public function can say
                    array = jax._src.lax.lax._convert_element_type(array, dtype, weak_type=True)
            return array

        return Room(target, finish)


KINDS = {kind.name: kind for kind in (_Plain(), _Numba(), _Cupy(), _Torch(), _Jax())}


def _find_kind(cls: type) -> Kind | None:
    return next((kind for kind in KINDS.values() if kind.array_class() in cls.__mro__), None)


kind_of: Callable[[type], Kind | None] = functools.lru_cache(maxsize=1024)(_find_kind)


def array_classes() -> set[type]:
    """Those of the frameworks that are loaded, with all their subclasses."""
    classes = [cls for kind in KINDS.values() if (cls := kind.array_class()) is not None]
    for cls in classes:
        classes.extend(type.__subclasses__(cls))
    return set(classes)
