"""Nests of dicts, lists and tuples, as data that JSON can hold.

A node is a string, a float, a bool, None, or a list that starts with a tag.
"""

import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gpucomm._base.errors import BufferValueError

MAX_DEPTH = 64
MAX_ITEMS = 100_000  # containers, keys and leaves
MAX_BYTES = 64 << 20  # of the whole description

Node = Any
ONE_ARRAY = ["array", 0]

_CONTAINERS = (Mapping, list, tuple)
_PLAIN = (type(None), str, bytes, int, float, complex, np.number, np.bool_)
# No Python number keeps these whole.
_NOT_PLAIN: tuple[type, ...] = (np.timedelta64, np.longdouble, np.clongdouble)


def is_container(value: object) -> bool:
    return isinstance(value, _CONTAINERS)


def too_long() -> BufferValueError:
    return BufferValueError(
        f"the tree's description is over {MAX_BYTES >> 20} MiB: share long strings and bytes in "
        "some other way"
    )


class _Flattener:
    def __init__(self) -> None:
        self.arrays: list[object] = []
        self._numbers: dict[int, int] = {}  # by id; `arrays` keeps them alive
        self._items = self._bytes = 0

    def node(self, value: Any, depth: int, is_key: bool = False) -> Node:
        self._items += 1
        if self._items > MAX_ITEMS:
            raise BufferValueError(f"the tree has over {MAX_ITEMS:,} items: share it in parts")
        if isinstance(value, _PLAIN) and not isinstance(value, _NOT_PLAIN):
            return self._plain(value)
        if is_key and not isinstance(value, tuple):
            raise BufferValueError(
                f"the tree's key {reprlib.repr(value)} is a {type(value).__name__}, and not a "
                "plain value or a tuple"
            )
        if is_container(value):
            return self._container(value, depth + 1, is_key)
        number = self._numbers.setdefault(id(value), len(self.arrays))
        if number == len(self.arrays):
            self.arrays.append(value)
        return ["array", number]

    def _plain(self, value: Any) -> Node:
        if isinstance(value, (str, bytes)):
            self._count_bytes(len(value))
            return value if isinstance(value, str) else ["bytes", value.hex()]
        if value is None:
            return None
        if isinstance(value, (bool, np.bool_)):
            return bool(value)
        if isinstance(value, (int, np.integer)):
            self._count_bytes(int(value).bit_length() // 8)
            return ["int", hex(int(value))]
        if np.iscomplexobj(value):
            return ["complex", float(value.real), float(value.imag)]
        return float(value)

    def _count_bytes(self, count: int) -> None:
        self._bytes += count
        if self._bytes > MAX_BYTES:
            raise too_long()

    def _container(self, value: Any, depth: int, is_key: bool) -> Node:
        if depth > MAX_DEPTH:
            raise BufferValueError(f"the tree is over {MAX_DEPTH} levels deep, or contains itself")
        if not isinstance(value, Mapping):
            tag = "list" if isinstance(value, list) else "tuple"
            return [tag, *[self.node(item, depth, is_key) for item in value]]
        node = ["dict"]
        for key, item in value.items():
            node += self.node(key, depth, True), self.node(item, depth)
        return node


def flatten(tree: object) -> tuple[Node, list[object]]:
    """Its node, and what is neither a container nor a plain value, each object once."""
    flattener = _Flattener()
    return flattener.node(tree, 0), flattener.arrays


def build(node: Node, arrays: Sequence[object], depth: int = 0) -> Any:
    """Raises a LookupError, an OverflowError, a TypeError or a ValueError if it is no node."""
    if node is None or isinstance(node, (str, bool, float)):
        return node
    match node:
        case ["array", int(number)] if number >= 0:
            return arrays[number]
        case ["int", str(digits)]:
            return int(digits, 16)
        case ["bytes", str(digits)]:
            return bytes.fromhex(digits)
        case ["complex", float(real), float(imaginary)]:
            return complex(real, imaginary)
        case ["dict" | "list" | "tuple" as tag, *nodes] if depth < MAX_DEPTH:
            items = [build(each, arrays, depth + 1) for each in nodes]
            if tag == "dict":
                return dict(zip(items[::2], items[1::2], strict=True))
            return items if tag == "list" else tuple(items)
    raise ValueError(f"{reprlib.repr(node)} is no part of a tree")


def path_to(node: Node, number: int) -> str | None:
    """The subscripts that lead to that array, if it is in this node."""
    match node:
        case ["array", found]:
            return "" if found == number else None
        case ["dict", *nodes]:
            steps = [
                (build(key, ()), item) for key, item in zip(nodes[::2], nodes[1::2], strict=True)
            ]
        case ["list" | "tuple", *nodes]:
            steps = list(enumerate(nodes))
        case _:
            return None
    for key, item in steps:
        if (rest := path_to(item, number)) is not None:
            return f"[{key!r:.200}]{rest}"
    return None
