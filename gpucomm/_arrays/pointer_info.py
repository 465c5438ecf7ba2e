"""What the driver says about an array or an address."""

from dataclasses import dataclass
from numbers import Integral

from gpucomm._arrays.description import describe_address
from gpucomm._arrays.protocols import inspect
from gpucomm._base.errors import BufferValueError


@dataclass(frozen=True)
class PointerInfo:
    """`base` and `size` are those of the driver's allocation, which may hold many arrays.

    For ordinary host memory, all but `kind` are None.
    """

    kind: str
    device: int | None
    base: int | None
    size: int | None


def pointer_info(obj_or_address: object) -> PointerInfo:
    """Whether memory is ``"host"``, ``"pinned"``, ``"device"`` or ``"managed"``, and where."""
    if isinstance(obj_or_address, Integral):
        address = int(obj_or_address)
        if not 0 <= address < 2**64:
            raise BufferValueError(f"{address} is not an address")
        found = describe_address(address)
    else:
        found = inspect(obj_or_address)
    kind = "device" if found.kind in ("pool", "VMM") else found.kind
    return PointerInfo(kind, found.device, *(found.allocation or (None, None)))
