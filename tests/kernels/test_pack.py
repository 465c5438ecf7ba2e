"""Packing and unpacking with kernels."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gpucomm
from gpucomm._base.errors import DriverError
from gpucomm._kernels.layout import Layout
from tests.kernels import moving
from tests.kernels.compiled import entries
from tests.kernels.moving import Bench, byte_offsets
from tests.support import cuda

pytestmark = pytest.mark.usefixtures("bench")

IRREGULAR = [(40, 8), (0, 16), (24, 8)]
OTHER_IRREGULAR = [(8, 8), (48, 8), (24, 16)]


def table_stats():
    return gpucomm.stats()["run_tables"]


def test_this_driver_runs_the_kernels(bench):
    bench.check([(100, 24)], [(0, 8)])
    assert moving.fallbacks() == {}
    assert not entries.may_block(bench.packed.address)


@pytest.mark.parametrize("seed", range(3))
def test_random_layouts(seed):
    moving.check_random_layouts(seed, 100)


@pytest.mark.parametrize("seed", range(2))
def test_random_ranges(seed):
    moving.check_random_ranges(seed, 100)


def test_every_range_of_small_layouts():
    moving.check_every_range()


def test_a_range_beyond_32_bits():
    moving.check_a_range_beyond_32_bits()


@pytest.mark.parametrize("kind", ["pool", "vmm", "managed"])
def test_every_kind_of_memory(kind):
    with Bench(1 << 16, kind) as bench:
        bench.check([(7, -640), (9, 64)], IRREGULAR)


def test_more_units_than_a_grid_has_threads(bench):
    bench.check([(1031, 3100), (1033, 3)], [(0, 1)])


def test_many_runs(bench):
    random = np.random.default_rng(5)
    offsets = 32 * random.permutation(5000)
    for lengths in (4 * random.integers(1, 8, 5000), np.full(5000, 24)):
        bench.check([(2, 1 << 18)], np.column_stack([offsets, lengths]).tolist())


def test_the_highest_rank(bench):
    """Only the start of so large a layout can travel."""
    dims = [(2, 3 * axis + 1) for axis in range(61)]
    data = np.arange(4096).astype(np.uint8)
    bench.strided.write(data)
    layout = Layout(dims, [(0, 2)])
    assert len(layout.dims) == 61
    bench.queue(layout, nbytes=1 << 13)
    bench.stream.synchronize()
    assert np.array_equal(bench.packed.read(0, 1 << 13), data[byte_offsets(dims[-12:], [(0, 2)])])


def test_offsets_beyond_32_bits():
    moving.check_far_apart()


@pytest.mark.gpu
def test_indices_beyond_32_bits(bench):
    row = np.arange(1, 252, dtype=np.uint8)
    layout = Layout([((1 << 32) // 251 + 100, 0), (251, -1)], [(250, 1)])
    bench.strided.write(row)
    with cuda.Allocation(layout.size) as packed:
        ends = bench.strided.address, packed.address
        entries.move(layout, *ends, layout.size, bench.stream.handle, unpack=False)
        bench.stream.synchronize()
        assert np.array_equal(packed.read(layout.size - 200 * 251), np.tile(row[::-1], 200))


def test_absolute_addresses_in_separate_allocations():
    moving.check_separate_allocations()


@pytest.mark.parametrize(
    ("first", "nbytes"), [(0, -1), (0, 33), (-1, 1), (1, 32), (33, 0), (2**63 - 1, 2**63 - 1)]
)
def test_bytes_that_the_layout_does_not_hold_are_refused(bench, first, nbytes):
    with pytest.raises(DriverError, match="does not hold"):
        bench.queue(Layout([], IRREGULAR), nbytes=nbytes, first=first)


@pytest.mark.parametrize("blocks", [[(0, 8)], IRREGULAR], ids=["regular", "irregular"])
def test_queueing_waits_for_nothing_and_keeps_the_streams_order(bench, blocks):
    layout = Layout([(50, 64)], blocks)
    bench.queue(layout)
    with bench.stream.hold() as latch:
        bench.stream.fill(bench.strided.address, 7, layout.high)
        bench.queue(layout)
        bench.stream.fill(bench.strided.address, 9, layout.high)
        assert not bench.stream.is_idle()
    bench.stream.synchronize()
    assert not latch.timed_out
    assert (bench.packed.read(0, layout.size) == 7).all()


@pytest.mark.emulator
@pytest.mark.parametrize("axis", range(3))
def test_a_face_takes_one_launch_whatever_its_runs(bench, axis):
    def calls(side):
        dims = [(side, side * side), (side, side), (side, 1)]
        del dims[axis]
        cuda.reset_counters()
        with cuda.Allocation(side**3) as cube:
            before = cuda.counters()
            ends = Layout(dims, [(0, 1)]), cube.address, bench.packed.address
            entries.move(*ends, side**2, bench.stream.handle, unpack=False)
            after = cuda.counters()
        return {name: after[name] - before[name] for name in after if name.startswith("cu")}

    calls(2)
    large = calls(256)
    assert large == calls(4)
    assert large["cuLaunchKernel"] == 1
    assert not any(count for name, count in large.items() if name.startswith("cuMem"))


def test_a_table_is_uploaded_once_for_all_its_repeats_and_threads(bench):
    item = Layout([], IRREGULAR)
    benches = [Bench(4096) for _ in range(4)]

    def check(count):
        with benches[count - 1] as own:
            own.check([(count, 64)], IRREGULAR, layout=item.repeated(count, 64))

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(check, range(1, 5)))
    assert table_stats()["uploads"] == 1


def test_a_dropped_tables_memory_is_reused_and_trimmed(bench):
    gpucomm.trim()
    before = table_stats()["bytes"]
    for blocks in (IRREGULAR, OTHER_IRREGULAR) * 3:
        bench.check([], blocks)
    assert table_stats() == {"bytes": before + 4096, "uploads": 6}
    kept = Layout([], IRREGULAR)
    bench.queue(kept)
    bench.check([], OTHER_IRREGULAR)
    gpucomm.trim()
    assert table_stats()["bytes"] == before + 4096
    bench.check([], IRREGULAR, layout=kept)
    del kept
    gpucomm.trim()
    assert table_stats()["bytes"] == before


def test_a_table_outlives_its_layout_while_a_kernel_needs_it(bench):
    data = np.arange(64, dtype=np.uint8)
    bench.strided.write(data)
    gpucomm.trim()
    with Bench(4096) as other:
        # Two idle tables, so that nothing is allocated while the stream is held.
        layouts = [Layout([], OTHER_IRREGULAR) for _ in range(2)]
        other.queue(layouts[0])
        other.queue(layouts[1])
        other.stream.synchronize()
        del layouts
        with bench.stream.hold() as latch:
            bench.queue(Layout([], IRREGULAR))
            other.check([], OTHER_IRREGULAR)
        bench.stream.synchronize()
    assert not latch.timed_out
    assert np.array_equal(bench.packed.read(0, 32), data[byte_offsets([], IRREGULAR)])


@pytest.mark.emulator
@pytest.mark.parametrize("symbol", ["cuMemAlloc", "cuMemcpyHtoDAsync", "cuLaunchKernel"])
def test_a_failed_call_is_reported_and_leaves_no_damage(bench, symbol):
    gpucomm.trim()
    layout = Layout([], IRREGULAR)
    cuda.inject_fault(symbol, 2, nth=1)
    try:
        with pytest.raises(DriverError, match=symbol):
            bench.queue(layout)
    finally:
        cuda.clear_faults()
    bench.check([], IRREGULAR, layout=layout)
