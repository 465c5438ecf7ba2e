"""Any `__cuda_array_interface__` is refused with our own error, or lies within its memory."""

import math
import types

import numpy as np
import pytest

import gpucomm
from gpucomm._arrays.protocols import describe
from tests.fuzz.inputs import EDGES, inputs

SIZE = 4096
NUMBERS = (*EDGES, 3, 8, -8, 64, 2**64, -(2**64))
# Not 2**31 or 2**32, where AddressSanitizer keeps its shadow memory.
UNMAPPED = (0, 1, -1, 255, 4096, 2**62, 2**63 - 1, 2**64 - 1, 2**64)
ODDITIES = (None, True, 1.5, math.nan, "", "abc", b"|u1", (), [], {}, {1: 2}, {1}, ((),), object())
TYPESTRS = ("|u1", "<f4", ">i8", "<c16", "<c4", "<V2", "|V0", "|V-1", "<U3", "|S0", "|O8", "<M8[s]")
TYPESTRS += ("<f3", "<x9", "<f", "|V" + "9" * 10, "|V" + "9" * 30, "<f4,<f4", "<(2,)f4", "<\0\0")
TYPESTRS += ("<f4,(", "|V8")
DESCRS = ([("", "<f4")], [("a", "<f4"), ("b", "<i4")], [("a", "|O")], [("a", "<f4", (-1,))])
DESCRS += ([("a",)], [()], [("a", "<u1"), ("a", "<u1")], [("bfloat16", "<u2")], [("a", "<f4,(")])


def any_value(random, key, base):
    def numbers():
        return tuple(random.choices(NUMBERS + ODDITIES[:3], k=random.choice((0, 1, 2, 2, 2, 65))))

    if random.random() < 0.25:
        return random.choice(ODDITIES + NUMBERS)
    if key == "data":
        address = random.choice((base + random.randrange(SIZE), *UNMAPPED, *ODDITIES))
        return (address, random.choice(ODDITIES), None)[: random.choice((1, 2, 2, 2, 2, 3))]
    if key in ("typestr", "descr"):
        return random.choice(TYPESTRS if key == "typestr" else DESCRS)
    return numbers() if key in ("shape", "strides") else random.choice(NUMBERS)


def any_interface(random, base):
    interface = {"data": (base, False), "shape": (8, 8), "typestr": "<f4", "version": 3}
    interface |= random.choice(({}, {"typestr": "|V8"}, {"strides": (64, 8)}))
    keys = ("data", "shape", "strides", "typestr", "descr", "stream", "mask", "version")
    for key in random.sample(keys, random.randint(1, 3)):
        interface[key] = any_value(random, key, base)
    if random.random() < 0.05:
        del interface[random.choice(list(interface))]
    return random.choice(ODDITIES) if random.random() < 0.02 else interface


@inputs(20_000)
def test_any_dict(random, count):
    memory, accepted = gpucomm.empty(SIZE, np.uint8), 0
    for _ in range(count):
        interface = any_interface(random, memory.address)
        source = types.SimpleNamespace(__cuda_array_interface__=interface)
        try:
            # Unordered, since nothing can tell a made-up stream handle from a real one.
            array = describe(source, writable=random.random() < 0.5, ordered=False)
        except (gpucomm.BufferTypeError, gpucomm.BufferValueError, gpucomm.BufferAccessError):
            continue
        except Exception as error:
            pytest.fail(f"{interface} gave {error!r}")
        accepted += 1
        assert array.shape == tuple(interface["shape"][i] for i in range(len(array.shape)))
        assert array.nbytes == math.prod(array.shape) * array.element.itemsize, interface
        if array.nbytes:
            axes = zip(array.shape, array.strides, strict=True)
            reaches = [(length - 1) * step for length, step in axes]
            first = interface["data"][0] + sum(reach for reach in reaches if reach < 0)
            end = first + sum(map(abs, reaches)) + array.element.itemsize
            base, size = array.allocation
            assert base <= first and end <= base + size, interface
    assert count / 20 < accepted < count


def test_a_stride_that_wraps_round_the_address_space():
    memory = gpucomm.empty(SIZE, np.uint8)
    interface = {"data": (memory.address, False), "shape": (2,), "typestr": "<f4", "version": 3}
    source = types.SimpleNamespace(__cuda_array_interface__=interface | {"strides": (-(2**63),)})
    with pytest.raises(gpucomm.BufferValueError, match="past the address space"):
        describe(source)
