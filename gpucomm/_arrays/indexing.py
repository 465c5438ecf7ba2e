"""NumPy's basic indexing, on a shape and strides alone."""

import operator
from typing import Any


def select(
    shape: tuple[int, ...], strides: tuple[int, ...], key: object
) -> tuple[int, list[int], list[int]]:
    """The byte offset, shape and strides of ``array[key]``."""
    items: list[Any] = list(key) if isinstance(key, tuple) else [key]
    ellipses = [place for place, item in enumerate(items) if item is Ellipsis]
    indexed = sum(item is not None and item is not Ellipsis for item in items)
    if len(ellipses) > 1:
        raise IndexError("an index can have only one ellipsis")
    if indexed > len(shape):
        raise IndexError(f"{indexed} indices are too many for {len(shape)} dimensions")
    place = ellipses[0] if ellipses else len(items)
    items[place : place + 1] = [slice(None)] * (len(shape) - indexed)

    offset = 0
    new_shape, new_strides = [], []
    axes = zip(shape, strides, strict=True)
    for item in items:
        length, stride = (1, 0) if item is None else next(axes)
        if item is None or isinstance(item, slice):
            chosen = range(length)[item or slice(None)]
            offset += chosen.start * stride if chosen else 0
            new_shape.append(len(chosen))
            new_strides.append(stride * chosen.step if len(chosen) > 1 else stride)
        else:
            offset += _position(item, length) * stride
    return offset, new_shape, new_strides


def _position(item: Any, length: int) -> int:
    try:
        index = None if isinstance(item, bool) else operator.index(item)
    except TypeError:
        index = None
    if index is None:
        raise IndexError(f"only integers, slices, ... and None are indices, not {item!r}")
    if not -length <= index < length:
        raise IndexError(f"index {index} is out of bounds for an axis of length {length}")
    return index % length
