"""Awkward operands, NumPy's answer for them, and a check of the kernel and its host twin."""

import functools

import numpy as np

from tests.kernels.compiled import entries

INTEGERS = [f"{sign}int{bits}" for bits in (8, 16, 32, 64) for sign in ("", "u")]
REALS = ["float16", "bfloat16", "float32", "float64"]
NUMBERS = [*INTEGERS, *REALS, "complex64", "complex128"]
RULES = {
    "sum": (np.add, NUMBERS),
    "prod": (np.multiply, NUMBERS),
    "max": (np.maximum, INTEGERS + REALS),
    "min": (np.minimum, INTEGERS + REALS),
    "land": (np.logical_and, [*INTEGERS, "bool"]),
    "lor": (np.logical_or, [*INTEGERS, "bool"]),
    "lxor": (np.logical_xor, [*INTEGERS, "bool"]),
    "band": (np.bitwise_and, INTEGERS),
    "bor": (np.bitwise_or, INTEGERS),
    "bxor": (np.bitwise_xor, INTEGERS),
}
DEFINED = [(operator, element) for operator in RULES for element in RULES[operator][1]]
# A bool is a byte here, since any but zero is true.
STORED_AS = {"bfloat16": "uint16", "bool": "uint8"}
GUARD = 32


def dtype_of(element):
    return np.dtype(STORED_AS.get(element, element))


def widened(element, values):
    if element == "bfloat16":
        return (values.astype(np.uint32) << 16).view(np.float32)
    return values.astype(np.float32) if element == "float16" else values


def narrowed(element, values):
    """As the element is stored, with NumPy's own NaN for every NaN."""
    if values.dtype.kind in "fc":
        parts = values.view(values.real.dtype)
        values = np.where(np.isnan(parts), parts.dtype.type("nan"), parts).view(values.dtype)
    if element != "bfloat16":
        return values.astype(dtype_of(element))
    high, low = np.divmod(values.view(np.uint32), 1 << 16)
    return (high + ((low > 0x8000) | (low == 0x8000) & (high % 2 == 1))).astype(np.uint16)


def apply(operator, a, b):
    if operator == "prod" and a.dtype.kind == "c":
        # NumPy's own complex product may be fused.
        parts = [a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real]
        return np.column_stack(parts).view(a.dtype).ravel()
    result = RULES[operator][0](a, b).astype(a.dtype)
    if operator in ("max", "min") and a.dtype.kind == "f":
        # NumPy leaves the order of the two zeros open.
        result = np.where(a == b, np.where(np.signbit(a) == (operator == "min"), a, b), result)
    return result


@np.errstate(all="ignore")
def expected(operator, element, operands):
    if len(operands) == 1:
        return operands[0]
    wide = [widened(element, operand) for operand in operands]
    return narrowed(element, functools.reduce(functools.partial(apply, operator), wide))


@np.errstate(all="ignore")
def random_operand(random, element, length):
    """A mix of any bits, the type's edge cases, and numbers close enough to round each other."""
    dtype = dtype_of(element)
    if dtype.kind == "c":
        return random_operand(random, f"float{4 * dtype.itemsize}", 2 * length).view(dtype)
    any_bits = random.integers(0, 256, length * dtype.itemsize, np.uint8).view(dtype)
    if element in REALS:
        limits = np.finfo(np.float32 if element == "bfloat16" else dtype)
        edges = [0, 0, 1, np.inf, np.nan, limits.max, limits.tiny, limits.tiny / 8]
        edges = np.array(edges, limits.dtype)
        edges = narrowed(element, np.concatenate([edges, -edges]))
        plain = narrowed(element, random.normal(size=length).astype(limits.dtype))
    else:
        limits = np.iinfo(dtype)
        edges = np.array([0, 0, 1, limits.min, limits.max, limits.max // 2 + 1], dtype)
        plain = random.integers(-3, 4, length).astype(dtype)
    choices = np.stack([any_bits, random.choice(edges, length), plain])
    return choices[random.choice(3, length, p=[0.2, 0.3, 0.5]), np.arange(length)]


def check(bench, operator, element, operands, *, shifts=(0, 0, 0, 0), own_index=-1, alias=None):
    """`shifts` misalign the first operand, the stride, the own operand and the target.

    The target is operand number `alias`, if given. Every byte outside the target must stay.
    """
    count, length, nbytes = len(operands), len(operands[0]), operands[0].nbytes
    room = (nbytes + 2 * GUARD + 15) // 16 * 16
    first, stride = GUARD + shifts[0], room + shifts[1]
    own = (count + 1) * (room + 16) + shifts[2]
    places = [own if index == own_index else first + index * stride for index in range(count)]
    target = own - shifts[2] + room + shifts[3] if alias is None else places[alias]

    before = np.random.default_rng(nbytes).integers(0, 256, own + 2 * room, np.uint8)
    for place, operand in zip(places, operands, strict=True):
        before[place : place + nbytes] = operand.view(np.uint8)
    after = before.copy()
    after[target : target + nbytes] = expected(operator, element, operands).view(np.uint8)

    def arguments(base):
        sources = {"first": base + first, "stride": stride, "count": count}
        sources |= {"own_index": own_index, "own": base + own}
        return operator, element, base + target, sources, length

    bench.strided.write(before)
    entries.on_device(*arguments(bench.strided.address), bench.stream.handle)
    bench.stream.synchronize()
    entries.on_host(*arguments(before.ctypes.data))
    case = f"{operator} {element} {count=} {length=} {shifts=} {own_index=} {alias=}"
    assert np.array_equal(before, after), f"host: {case}"
    assert np.array_equal(bench.strided.read(0, len(after)), after), f"device: {case}"
