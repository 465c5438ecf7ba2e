"""What a granted open tells the consumer about the array."""

import struct
from typing import NamedTuple

from gpucomm._arrays.api import Element, describe_memory, element_of
from gpucomm._base.errors import SharingError
from gpucomm._driver.devices import device_count, device_facts
from gpucomm._sharing.source import Source

# GPU's UUID, offset, read-only, dimensions, size of the allocation's record. After it come the
# shape, the strides, that record, and the element type's name.
_HEAD = struct.Struct("<16sQ?BH")
_UNREADABLE = "the exporting process sent a reply that cannot be read"


class Placement(NamedTuple):
    allocation: bytes
    device: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    element: Element
    readonly: bool


_known_uuids: list[bytes] = []


def _uuids() -> list[bytes]:
    """By ordinal. Ordinals differ between processes, with CUDA_VISIBLE_DEVICES."""
    if not _known_uuids:
        _known_uuids[:] = [device_facts(ordinal)[1] for ordinal in range(device_count())]
    return _known_uuids


def encode(source: Source) -> bytes:
    array = source.array
    assert array is not None, "a lease keeps the array"
    allocation, offset = source.location()
    return b"".join(
        (
            _HEAD.pack(
                _uuids()[source.device], offset, array.readonly, array.ndim, len(allocation)
            ),
            struct.pack(f"<{2 * array.ndim}q", *array.shape, *array.strides),
            allocation,
            array.element.name.encode(),
        )
    )


def decode(content: bytes) -> Placement:
    try:
        return _decode(content)
    except (struct.error, TypeError, ValueError) as error:
        raise SharingError(f"{_UNREADABLE}: {error}") from None


def check_fit(placement: Placement, size: int) -> None:
    """Raises unless the placement is that of an array within an allocation of that size."""
    try:
        array = describe_memory(
            0, placement.shape, placement.strides, placement.element, 0, False, None
        )
    except ValueError as error:
        raise SharingError(f"{_UNREADABLE}: {error}") from None
    if placement.offset + array.low < 0 or placement.offset + array.high > size:
        raise SharingError(f"{_UNREADABLE}: the array lies outside its allocation")


def _decode(content: bytes) -> Placement:
    uuid, offset, readonly, ndim, allocation_size = _HEAD.unpack_from(content)
    if uuid not in _uuids():
        raise SharingError(
            f"the array is on a GPU that this process does not see (its UUID starts with "
            f"GPU-{uuid[:4].hex()}): add that GPU to CUDA_VISIBLE_DEVICES"
        )
    numbers = struct.unpack_from(f"<{2 * ndim}q", content, _HEAD.size)
    rest = content[_HEAD.size + 16 * ndim :]
    element = element_of(rest[allocation_size:].decode())
    if element.dtype.hasobject:
        raise ValueError("the elements are Python objects")
    return Placement(
        rest[:allocation_size],
        _uuids().index(uuid),
        offset,
        numbers[:ndim],
        numbers[ndim:],
        element,
        readonly,
    )
