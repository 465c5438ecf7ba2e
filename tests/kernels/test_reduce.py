"""The reduction kernels and their host twins, bit for bit against NumPy."""

import itertools

import numpy as np
import pytest

from gpucomm._base.errors import DriverError
from tests.contract.process import Process
from tests.kernels import reducing
from tests.kernels.compiled import entries
from tests.kernels.moving import Bench
from tests.kernels.reducing import DEFINED, check, expected, narrowed, random_operand, widened
from tests.support import cuda

SHORT_FLOATS = ["float16", "bfloat16"]
ALL_SHORTS = np.arange(1 << 16, dtype=np.uint16)


def operands_of(element, count, length):
    random = np.random.default_rng([count, length])
    return [random_operand(random, element, length) for _ in range(count)]


def sources_at(address, stride=256, count=2):
    return {"first": address, "stride": stride, "count": count, "own_index": -1, "own": 0}


def test_what_mpi_allows_is_defined():
    pairs = itertools.product(entries.OPERATORS, entries.ELEMENTS)
    assert {pair for pair in pairs if entries.is_defined(*pair)} == set(DEFINED)


@pytest.mark.parametrize("element", entries.ELEMENTS)
def test_every_operator(bench, element):
    for operator, count in itertools.product(entries.OPERATORS, [1, 2, 5]):
        if (operator, element) in DEFINED:
            check(bench, operator, element, operands_of(element, count, 1003))


@pytest.mark.parametrize("seed", range(3))
def test_random_lengths_alignments_and_aliases(bench, seed):
    random = np.random.default_rng(seed)
    for _ in range(150):
        operator, element = DEFINED[random.integers(len(DEFINED))]
        count, length = int(random.integers(1, 7)), int(random.integers(0, 50))
        own_index = int(random.integers(-1, count))
        check(
            bench,
            operator,
            element,
            [random_operand(random, element, length) for _ in range(count)],
            shifts=random.choice([0] * 6 + [1, 2, 3, 4, 8, 12], 4).tolist(),
            own_index=own_index,
            alias=[None, max(own_index, 0), int(random.integers(count))][random.integers(3)],
        )


def test_nothing_past_the_last_element_is_read(bench):
    """The emulator faults on the first byte beyond an allocation."""
    for nbytes, shift in itertools.product([1, 15, 16, 20, 35], [0, 1, 4]):
        data = np.arange(nbytes, dtype=np.uint8)
        with cuda.Allocation(shift + nbytes) as memory:
            memory.write(data, shift)
            at = memory.address + shift
            entries.on_device("sum", "uint8", at, sources_at(at, 0, 3), nbytes, bench.stream.handle)
            bench.stream.synchronize()
            assert np.array_equal(memory.read(shift), 3 * data)


def test_more_vectors_than_a_grid_has_threads():
    operands = [np.arange((1 << 21) + 1001, dtype=np.uint64) * factor for factor in (1, 3)]
    with Bench(96 << 20) as bench:
        check(bench, "sum", "uint64", operands, alias=1)


@pytest.mark.gpu
def test_offsets_beyond_32_bits(bench):
    nbytes = (1 << 32) + 4099
    with cuda.Allocation(nbytes) as memory:
        at = memory.address
        bench.stream.fill(at, 5, nbytes)
        entries.on_device("sum", "uint8", at, sources_at(at, 0), nbytes, bench.stream.handle)
        bench.stream.synchronize()
        assert (memory.read(0, 8192) == 10).all() and (memory.read(nbytes - 8192) == 10).all()


@pytest.mark.parametrize("element", SHORT_FLOATS)
def test_short_floats_are_rounded_once(bench, element):
    values = [narrowed(element, np.full(9, value, np.float32)) for value in [4096] + [1] * 64]
    assert (widened(element, expected("sum", element, values)) == 4160).all()
    check(bench, "sum", element, values)


@pytest.mark.parametrize("element", SHORT_FLOATS)
@pytest.mark.parametrize("operator", ["sum", "prod", "max"])
def test_every_short_float(bench, operator, element):
    values = ALL_SHORTS.view(reducing.dtype_of(element))
    for other in (np.roll(values, 1), np.random.default_rng(0).permutation(values)):
        check(bench, operator, element, [values, other])


def around_every_tie(element):
    """Each short float, the midpoint to the next, and the float32 on either side of both."""
    step = 1 << (16 if element == "bfloat16" else 13)
    exact = np.arange(0, 1 << 32, step // 2).astype(np.uint32)
    return np.concatenate([exact, exact + 1, exact - 1, exact[:3]]).view(np.float32)


def converted(convert, element, values, dtype):
    """Between misaligned ends, and with a check of the bytes around the target."""
    source = np.concatenate([np.zeros(1, np.uint8), values.view(np.uint8)])
    target = np.full(len(values) * np.dtype(dtype).itemsize + 65, 0xA5, np.uint8)
    convert(element, target.ctypes.data + 1, source.ctypes.data + 1, len(values))
    assert target[0] == 0xA5 and (target[-64:] == 0xA5).all()
    return target[1:-64].copy().view(dtype)


@pytest.mark.parametrize("element", SHORT_FLOATS)
@np.errstate(all="ignore")
def test_conversions_on_the_host(element):
    shorts = np.resize(ALL_SHORTS, len(ALL_SHORTS) + 5).view(reducing.dtype_of(element))
    wide = converted(entries.widen, element, shorts, np.float32)
    exact = narrowed("float32", widened(element, shorts))
    assert narrowed("float32", wide).tobytes() == exact.tobytes()
    values = around_every_tie(element)
    short = converted(entries.narrow, element, values, np.uint16)
    assert np.array_equal(short, narrowed(element, values).view(np.uint16))


@np.errstate(all="ignore")
def test_bfloat16_rounds_as_ml_dtypes_does():
    bfloat16 = pytest.importorskip("ml_dtypes").bfloat16
    values = around_every_tie("bfloat16")
    values = values[~np.isnan(values)]
    short = converted(entries.narrow, "bfloat16", values, np.uint16)
    assert np.array_equal(short, values.astype(bfloat16).view(np.uint16))


def test_the_host_keeps_subnormals_in_a_thread_that_flushes_them():
    torch = pytest.importorskip("torch")
    values = np.arange(1, 10, dtype=np.uint32)
    at = values.ctypes.data
    if not torch.set_flush_denormal(True):
        pytest.skip("this processor cannot flush")
    try:
        entries.on_host("sum", "float32", at, sources_at(at, 0), len(values))
        still_flushes = not (values.view(np.float32) * 2).view(np.uint32).any()
    finally:
        torch.set_flush_denormal(False)
    assert still_flushes
    assert np.array_equal(values, 2 * np.arange(1, 10))


@pytest.mark.parametrize("kind", ["pool", "vmm", "managed"])
def test_every_kind_of_memory(bench, kind):
    with Bench(1 << 16, kind) as other:
        check(other, "sum", "float32", operands_of("float32", 3, 99))


def test_queueing_waits_for_nothing_and_keeps_the_streams_order(bench):
    operands, target = bench.strided.address, bench.packed.address
    arguments = "sum", "uint8", target, sources_at(operands), 256, bench.stream.handle
    entries.on_device(*arguments)
    with bench.stream.hold() as latch:
        bench.stream.fill(operands, 7, 512)
        entries.on_device(*arguments)
        bench.stream.fill(operands, 9, 512)
        assert not bench.stream.is_idle()
    bench.stream.synchronize()
    assert not latch.timed_out
    assert (bench.packed.read(0, 256) == 14).all()


@pytest.mark.emulator
def test_any_count_takes_one_launch(bench):
    cuda.reset_counters()
    check(bench, "max", "float64", operands_of("float64", 300, 7), shifts=(8, 0, 0, 0))
    assert cuda.counters()["cuLaunchKernel"] == 1


@pytest.mark.parametrize(
    ("operator", "count", "length"), [("band", 2, 1), ("sum", 0, 1), ("sum", 2, -1)]
)
def test_an_undefined_reduction_is_refused(bench, operator, count, length):
    at = bench.strided.address
    with pytest.raises(DriverError, match="not defined"):
        entries.on_device(operator, "float32", at, sources_at(at, 256, count), length, 0)


def try_to_reduce():
    with Bench(4096) as bench, pytest.raises(DriverError) as caught:
        check(bench, "sum", "int32", operands_of("int32", 2, 5))
    return str(caught.value)


@pytest.mark.emulator
def test_a_failed_launch_is_reported(bench):
    cuda.inject_fault("cuLaunchKernel", 2, nth=1)
    try:
        assert "cuLaunchKernel" in try_to_reduce()
    finally:
        cuda.clear_faults()


@pytest.mark.emulator
def test_a_context_without_kernels_is_refused():
    with Process(CUDA_DISABLE_PTX_JIT=1) as process:
        assert "has no kernels" in process.run(try_to_reduce)


@pytest.mark.parametrize("count", [1, 2, 3, 4, 8, 9, 32, 33])
def test_heads_bodies_and_tails_to_several_targets(bench, count):
    """Operands that are in step have a body, whatever their alignment."""
    random, base = np.random.default_rng(count), bench.strided.address
    for element, shift in (("uint8", 5), ("float16", 2), ("float32", 12), ("complex64", 4)):
        length = int(random.integers(4200, 9000)) // reducing.dtype_of(element).itemsize
        operands = [random_operand(random, element, length) for _ in range(count)]
        operator = "prod" if element == "complex64" else "sum"
        check(bench, operator, element, operands, shifts=(shift, 0, shift, shift), alias=count - 1)

        result = expected(operator, element, operands).view(np.uint8)
        for index, operand in enumerate(operands):
            bench.strided.write(operand.view(np.uint8), index * 9216 + shift)
        starts = [1, 10_004, 20_016]
        bench.packed.write(wanted := np.zeros(30_000, np.uint8))
        targets = [bench.packed.address + start for start in starts]
        sources = sources_at(base + shift, 9216, count)
        stream = bench.stream.handle
        entries.on_device(operator, element, targets[0], sources, length, stream, targets[1:])
        bench.stream.synchronize()
        for start in starts:
            wanted[start : start + len(result)] = result
        assert np.array_equal(bench.packed.read(0, len(wanted)), wanted)


def test_copies_of_every_alignment_touch_only_their_own_bytes(bench):
    """Each source ends with its allocation, past which the emulator faults."""
    random = np.random.default_rng(0)
    for size in (1, 15, 31, 33, 48, 64, 5000, 70_001):
        data = random.integers(0, 256, size + 16, np.uint8)
        with cuda.Allocation(len(data)) as memory, cuda.Allocation(32 * (size + 64)) as targets:
            memory.write(data)
            targets.write(wanted := np.zeros(32 * (size + 64), np.uint8))
            copies = []
            for index in range(32):
                start, skipped = index * (size + 64) + int(random.integers(1, 32)), index % 16
                wanted[start : start + len(data) - skipped] = data[skipped:]
                copies.append(
                    (targets.address + start, memory.address + skipped, len(data) - skipped)
                )
            entries.copy(copies, bench.stream.handle)
            bench.stream.synchronize()
            assert np.array_equal(targets.read(), wanted), size


def test_a_huge_copy_leaves_threads_for_a_tiny_one():
    data = np.arange(3 << 20, dtype=np.uint64).view(np.uint8)
    with Bench(len(data)) as bench:
        bench.strided.write(data)
        source, target = bench.strided.address, bench.packed.address
        copies = [(target + 3, source + 3, len(data) - 3), (target, source, 3)]
        entries.copy(copies, bench.stream.handle)
        bench.stream.synchronize()
        assert np.array_equal(bench.packed.read(0, len(data)), data)
