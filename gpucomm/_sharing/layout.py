"""What a granted open tells the consumer about the arrays."""

import functools
import json
import struct
from collections.abc import Collection, Sequence
from typing import NamedTuple

from gpucomm._arrays.api import Description, Element, describe_memory, element_of
from gpucomm._base.errors import SharingError
from gpucomm._driver.devices import device_count, device_facts
from gpucomm._sharing import tree, wire
from gpucomm._sharing.handle_format import FIELD_SIZE

# An array's record: its GPU's UUID, offset, read-only, dimensions, and the size of the allocation's
# record. After it come the shape, the strides, that record, and the element type's name.
_HEAD = struct.Struct("<16sQ?BH")
# A tree is parts that each follow their length: JSON, and then a record for each array.
_LENGTH = struct.Struct("<I")
_UNREADABLE = "the exporting process sent a reply that cannot be read"


class Location(NamedTuple):
    allocation: bytes  # what maps it; empty for an empty array
    device: int
    offset: int


class Placement(NamedTuple):
    allocation: bytes
    device: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    element: Element
    readonly: bool


class Contents(NamedTuple):
    root: tree.Node
    placements: list[Placement]
    # Where the exporter has views of other processes' memory: those processes, and so on back.
    earlier_exporters: Collection[bytes] = ()
    # Then a grant may itself have revoked the export, and so says nothing of a later open.
    counts_opens: bool = False


@functools.cache
def _uuids() -> list[bytes]:
    """By ordinal. Ordinals differ between processes, with CUDA_VISIBLE_DEVICES."""
    return [device_facts(ordinal)[1] for ordinal in range(device_count())]


def encode_array(array: Description, location: Location) -> bytes:
    allocation, device, offset = location
    return b"".join(
        (
            _HEAD.pack(_uuids()[device], offset, array.readonly, array.ndim, len(allocation)),
            struct.pack(f"<{2 * array.ndim}q", *array.shape, *array.strides),
            allocation,
            array.element.name.encode(),
        )
    )


def encode(
    root: tree.Node,
    records: Sequence[bytes],
    earlier_exporters: Collection[bytes],
    counts_opens: bool,
) -> tuple[int, bytes]:
    """The reply's kind and content."""
    if root == tree.ONE_ARRAY and not earlier_exporters and not counts_opens:
        return wire.GRANTED, records[0]
    names = [name.hex() for name in earlier_exporters]
    text = json.dumps([root, names, counts_opens], ensure_ascii=False, check_circular=False)
    parts = [text.encode(errors="surrogatepass"), *records]
    if sum(_LENGTH.size + len(part) for part in parts) > tree.MAX_BYTES:
        raise tree.too_long()
    return wire.GRANTED_TREE, b"".join(_LENGTH.pack(len(part)) + part for part in parts)


def decode(kind: int, content: bytes) -> Contents:
    try:
        if kind == wire.GRANTED:
            return Contents(tree.ONE_ARRAY, [_decode_array(content)])
        return _decode_tree(content)
    except (
        struct.error,
        LookupError,
        OverflowError,
        RecursionError,
        TypeError,
        ValueError,
    ) as error:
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


def _decode_tree(content: bytes) -> Contents:
    parts: list[bytes] = []
    end = 0
    while end < len(content):
        start = end + _LENGTH.size
        end = start + _LENGTH.unpack_from(content, end)[0]
        if end > len(content) or len(parts) > tree.MAX_ITEMS:
            raise ValueError("its parts do not fit")
        parts.append(content[start:end])
    root, names, counts_opens = json.loads(parts[0].decode(errors="surrogatepass"))
    placements = [_decode_array(record) for record in parts[1:]]
    tree.build(root, range(len(placements)))
    exporters = [bytes.fromhex(name) for name in names]
    if any(len(name) != FIELD_SIZE for name in exporters):
        raise ValueError("an exporter's name has the wrong length")
    return Contents(root, placements, exporters, bool(counts_opens))


def _decode_array(content: bytes) -> Placement:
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
