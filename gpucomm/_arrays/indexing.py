"""NumPy's basic indexing, broadcasting and reshaping, on a shape and strides alone."""

import operator
from itertools import zip_longest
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


def broadcast_strides(
    shape: tuple[int, ...], strides: tuple[int, ...], wanted: tuple[int, ...]
) -> list[int]:
    """With which the array is read as one of the wanted shape."""
    pairs = list(zip_longest(shape[::-1], wanted[::-1], fillvalue=1))[::-1]
    if any(length not in (1, goal) for length, goal in pairs):
        raise ValueError(f"could not broadcast an array of shape {shape} into shape {wanted}")
    padded = [0] * (len(pairs) - len(shape)) + list(strides)
    steps = [step * (length != 1) for step, (length, _) in zip(padded, pairs, strict=True)]
    return steps[len(steps) - len(wanted) :]


def reshaped_strides(
    shape: tuple[int, ...], strides: tuple[int, ...], wanted: tuple[int, ...]
) -> list[int] | None:
    """Of a view with the same elements in C order; None if there is none. It must not be empty."""
    axes = [axis for axis in zip(shape, strides, strict=True) if axis[0] != 1]
    left, step, steps = 1, 0, []
    for length in reversed(wanted):
        if left == 1 and axes:
            left, step = axes.pop()
        while left % length:
            outer, outer_step = axes.pop()
            if outer_step != left * step:
                return None
            left *= outer
        steps.append(step)
        left, step = left // length, step * length
    return steps[::-1]
