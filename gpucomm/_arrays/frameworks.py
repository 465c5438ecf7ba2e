"""What the array protocols do not tell about PyTorch, CuPy and JAX.

A framework is found from an array's class, so none is ever imported here.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

from gpucomm._base.errors import BufferAccessError, UnsupportedError


def _package_name(cls: type) -> str:
    return str(cls.__module__).partition(".")[0]


def _package_of_base(cls: type, name: str) -> Any:
    """The package that defines the most basic ancestor of that name, if there is one."""
    bases = [base for base in cls.__mro__ if base.__name__ == name]
    return sys.modules.get(_package_name(bases[-1])) if bases else None


def is_torch(cls: type) -> bool:
    return all(hasattr(cls, name) for name in ("is_conj", "is_neg", "untyped_storage"))


def is_jax(cls: type) -> bool:
    return any(_package_name(base) in ("jax", "jaxlib") for base in cls.__mro__)


def stream_finder(cls: type) -> Callable[[int], int] | None:
    """For PyTorch and CuPy, the function from a device to the handle of its current stream."""
    if is_torch(cls):
        torch = _package_of_base(cls, "Tensor")
        if not hasattr(torch, "cuda"):
            return None
        # The private call is ten times faster.
        finder: Callable[[int], int] = getattr(
            torch._C,
            "_cuda_getCurrentRawStream",
            lambda device: torch.cuda.current_stream(device).cuda_stream,
        )
        return finder
    cuda = getattr(_package_of_base(cls, "ndarray"), "cuda", None)
    if cuda is None or not hasattr(cuda, "get_current_stream") or cuda.runtime.is_hip:
        return None
    return functools.partial(cupy_stream, cuda)


def cupy_stream(cuda: Any, device: int) -> int:
    try:
        handle: int = cuda.get_current_stream(device).ptr
    except TypeError as error:
        raise UnsupportedError(
            "this CuPy is too old to tell a device's current stream: upgrade to CuPy 13 or later"
        ) from error
    return handle


def is_grad_enabled(tensor: Any) -> bool:
    torch = _package_of_base(type(tensor), "Tensor")
    return torch is None or bool(torch.is_grad_enabled())


def require_memory(tensor: Any) -> None:
    """PyTorch adds the storage offset even to a null pointer."""
    if _package_of_base(type(tensor), "Tensor") is None or not tensor.numel():
        return
    if tensor.data_ptr() != tensor.storage_offset() * tensor.element_size():
        return
    if tensor._python_dispatch:
        raise BufferAccessError(
            f"a {type(tensor).__name__} is a wrapper subclass, with no memory of its own: pass the "
            "plain tensor inside it, which for a DTensor is to_local() or full_tensor()"
        )
    raise BufferAccessError(
        "the tensor has elements but no memory: its storage has been freed, as FSDP does to a "
        "parameter; gather it first"
    )


def torch_capsule(tensor: Any) -> object:
    """For PyTorch before 2.10. Unlike ``__dlpack__``, this takes a tensor on any device."""
    return _package_of_base(type(tensor), "Tensor")._C._to_dlpack(tensor.detach())


def lazy_tensor_error(tensor: Any) -> BufferAccessError:
    bit, cure = ("conjugate", "conj") if tensor.is_conj() else ("negative", "neg")
    return BufferAccessError(
        f"the tensor has the lazy {bit} bit set, so its memory does not hold its values: "
        f"use tensor.resolve_{cure}()"
    )


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def tensor_error(tensor: Any, error: Exception) -> BufferAccessError:
    if tensor.is_meta:
        cause = "it is a meta tensor, which has no memory"
    elif tensor.is_nested:
        cause = "it is a nested tensor; use its parts, from tensor.unbind()"
    elif tensor.is_quantized:
        cause = "it is quantized; use tensor.dequantize() or tensor.int_repr()"
    elif str(tensor.layout) != "torch.strided":
        cause = f"its layout is {tensor.layout}; use tensor.to_dense()"
    else:
        require_memory(tensor)  # for which an older PyTorch fails to export
        cause = _first_line(error)
    return BufferAccessError(f"the tensor is not a plain array: {cause}")


def jax_error(error: Exception) -> BufferAccessError:
    return BufferAccessError(
        "JAX cannot export the array, which must be concrete, on one device and not deleted: "
        + _first_line(error)
    )


def unwritable_error(array: object, is_copy: bool) -> BufferAccessError:
    if is_jax(type(array)):
        return BufferAccessError(
            "JAX arrays are read-only: receive into gpucomm.empty(...), "
            "then pass that to jax.dlpack.from_dlpack"
        )
    if is_copy:
        return BufferAccessError("the array exports a copy of itself, so writes would be lost")
    return BufferAccessError(f"the array, of type {type(array).__name__!r}, is read-only")
