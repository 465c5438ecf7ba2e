"""The transport's structs and constants for ctypes, read from the .pxd files that declare them."""

import ctypes
import functools
import re
from pathlib import Path

PACKAGE = Path(__file__).parents[2] / "gpucomm"
_SOURCE = re.sub(
    r" *#.*", "", "\n".join(path.read_text() for path in sorted(PACKAGE.rglob("*.pxd")))
)
_SCALARS = {
    **dict.fromkeys(("int", "bint", "ControlKind"), ctypes.c_int),
    **dict.fromkeys(("uint64_t", "gc_address", "size_t"), ctypes.c_uint64),
    **dict.fromkeys(("gc_ipc_memory", "gc_ipc_event"), ctypes.c_ubyte * 64),
    "int64_t": ctypes.c_int64,
    "char": ctypes.c_ubyte,
}


def constant(name):
    return int(name if name.isdecimal() else re.search(rf"^ +{name} = (\d+)", _SOURCE, re.M)[1])


def _declaration(name):
    return re.search(rf"^cdef (struct|union|enum) {name}:\n((?: .*\n|\n)*)", _SOURCE, re.M).groups()


def enum(name):
    return {member: number for number, member in enumerate(_declaration(name)[1].split())}


@functools.cache
def struct(name):
    if name in _SCALARS:
        return _SCALARS[name]
    kind, body = _declaration(name)
    fields = [
        (field, struct(of) * constant(length) if length else struct(of))
        for of, field, length in re.findall(r"(\w+) (\w+)(?:\[(\w+)\])?", body)
    ]
    return type(
        name, (ctypes.Union if kind == "union" else ctypes.Structure,), {"_fields_": fields}
    )
