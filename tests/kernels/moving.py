"""Random layouts, and a check of packing and unpacking against NumPy's indexing."""

import contextlib
import itertools

import numpy as np

import gpucomm
from gpucomm._kernels.layout import Layout
from tests.kernels.compiled import entries
from tests.support import cuda

MARGIN = 32


def byte_offsets(dims, blocks):
    """Every byte's offset, in transfer order."""
    runs = [offset + np.arange(length) for offset, length in blocks]
    offsets = np.concatenate([np.empty(0, np.int64), *runs])
    for count, stride in reversed(dims):
        offsets = (stride * np.arange(count)[:, None] + offsets).ravel()
    return offsets


def random_layout(random, overlapping=False):
    """Dimensions in any order and direction, around an item of one run or several."""
    unit = int(random.choice([1, 2, 4, 8, 16]))
    run_count = random.choice([1, 1, 1, 2, 3, 9])
    lengths = random.integers(0 if run_count > 2 else 1, 5, run_count)
    if random.random() < 0.4:
        lengths[:] = lengths[-1] + 1
    ends = np.cumsum(lengths + random.integers(0, 3, run_count))
    blocks = unit * np.column_stack([ends - lengths + random.integers(-9, 9), lengths])
    if random.random() < 0.5:
        blocks = random.permutation(blocks)

    dims, span, items = [], unit * int(ends[-1]), 1
    for _ in range(random.choice([0, 1, 1, 2, 2, 3, 4, 6])):
        count = int(random.choice([1, 2, 3, 5, 11, 32] if items < 24 else [1, 2]))
        stride = span + unit * int(random.choice([0, 0, 1, 3]))
        if overlapping and random.random() < 0.5:
            stride = unit * int(random.integers(0, 3))
        span, items = span + (count - 1) * stride, items * count
        dims.insert(0, (count, stride if random.random() < 0.7 else -stride))
    if random.random() < 0.3:
        random.shuffle(dims)
    return dims, blocks.tolist()


class Bench:
    """Memory for both ends, and a stream, in the current context."""

    def __init__(self, nbytes=4 << 20, kind="device"):
        self.stream = cuda.Stream()
        self.strided, self.packed = cuda.Allocation(nbytes, kind), cuda.Allocation(nbytes)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        with contextlib.suppress(cuda.CudaError):
            self.stream.synchronize()
        self.strided.free()
        self.packed.free()
        self.stream.destroy()

    def queue(self, layout, origin=0, nbytes=None, *, packed_at=0, unpack=False, first=0):
        nbytes = layout.size if nbytes is None else nbytes
        base, packed = self.strided.address + origin, self.packed.address + packed_at
        entries.move(
            layout, base, packed, nbytes, self.stream.handle, unpack=unpack, first_byte=first
        )

    def check(self, dims, blocks, nbytes=None, *, shift=0, packed_shift=0, layout=None, first=0):
        """Pack, and unpack unless the layout overlaps itself. Every other byte must stay."""
        layout = layout or Layout(dims, blocks)
        origin, packed_at = MARGIN + shift - layout.low // 16 * 16, MARGIN + packed_shift
        places = origin + byte_offsets(dims, blocks)[first:][:nbytes]
        window = slice(packed_at, packed_at + len(places))
        random = np.random.default_rng(len(places))
        overlaps = np.bincount(places).max(initial=0) > 1
        for unpack in [False] if overlaps else [False, True]:
            strided = random.integers(0, 256, origin + layout.high + MARGIN, np.uint8)
            packed = random.integers(0, 256, packed_at + layout.size + MARGIN, np.uint8)
            self.strided.write(strided)
            self.packed.write(packed)
            self.queue(layout, origin, len(places), packed_at=packed_at, unpack=unpack, first=first)
            self.stream.synchronize()
            if unpack:
                strided[places] = packed[window]
            else:
                packed[window] = strided[places]
            case = f"{dims=} {blocks[:20]=} {first=} {nbytes=} {shift=} {packed_shift=} {unpack=}"
            assert np.array_equal(self.strided.read(0, len(strided)), strided), case
            assert np.array_equal(self.packed.read(0, len(packed)), packed), case


def check_random_layouts(seed, cases):
    random = np.random.default_rng(seed)
    with Bench() as bench:
        for _ in range(cases):
            dims, blocks = random_layout(random, overlapping=random.random() < 0.25)
            size = len(byte_offsets(dims, blocks))
            cut = int(random.integers(0, size + 1))
            nbytes = int(random.choice([size, size, cut, cut // 16 * 16]))
            shift, packed_shift = map(int, random.choice([0] * 12 + [1, 2, 4, 8], 2))
            bench.check(dims, blocks, nbytes, shift=shift, packed_shift=packed_shift)


def check_random_ranges(seed, cases):
    random = np.random.default_rng(seed)
    with Bench() as bench:
        for _ in range(cases):
            dims, blocks = random_layout(random, overlapping=random.random() < 0.25)
            cuts = random.integers(0, len(byte_offsets(dims, blocks)) + 1, 2)
            # Often only one end allows wide units.
            first, nbytes = min(cuts), abs(cuts[0] - cuts[1])
            first -= first % random.choice([1, 4, 16, 16])
            nbytes -= nbytes % random.choice([1, 4, 16, 16])
            bench.check(dims, blocks, int(nbytes), first=int(first))


def check_every_range():
    cases = [([(2, -32), (2, 8)], [(0, 3)]), ([(2, 16)], [(5, 2), (0, 3), (9, 1)])]
    with Bench(4096) as bench:
        for dims, blocks in cases:
            layout = Layout(dims, blocks)
            for first, end in itertools.combinations_with_replacement(range(layout.size + 1), 2):
                bench.check(dims, blocks, end - first, first=first, layout=layout)


def check_a_range_beyond_32_bits():
    row = np.arange(1, 252, dtype=np.uint8)
    layout = Layout([(1 << 40, 0), (251, -1)], [(250, 1)])
    with Bench(4096) as bench:
        bench.strided.write(row)
        bench.queue(layout, nbytes=1000, first=layout.size - 1003)
        bench.stream.synchronize()
        assert np.array_equal(bench.packed.read(0, 1000), np.tile(row[::-1], 4)[-1003:-3])


def check_layout(dims, blocks, nbytes=None, room=4 << 20):
    with Bench(room) as bench:
        bench.check(dims, blocks, nbytes)


def check_far_apart():
    """Strides and offsets beyond 32 bits, which is also beyond a 2D copy's pitch."""
    far = (1 << 32) + 24
    values = np.arange(1, 33, dtype=np.uint8).reshape(4, 8)
    cases = [([(2, far), (2, 16)], [(0, 8)]), ([(2, -far), (2, 16)], [(far, 8)])]
    cases.append(([], [(far, 8), (0, 8), (16, 8), (far + 16, 8)]))
    with Bench(4096) as bench, cuda.Allocation(far + 32) as memory:
        for dims, blocks in cases:
            ends = Layout(dims, blocks), memory.address, bench.packed.address, 32
            values += 32
            bench.packed.write(values)
            entries.move(*ends, bench.stream.handle, unpack=True)
            bench.stream.fill(bench.packed.address, 0, 32)
            entries.move(*ends, bench.stream.handle, unpack=False)
            bench.stream.synchronize()
            landed = [memory.read(int(at), 8) for at in byte_offsets(dims, blocks)[::8]]
            assert np.array_equal(landed, values)
            assert np.array_equal(bench.packed.read(0, 32), values.ravel())


def check_separate_allocations():
    """Absolute addresses, as with MPI.BOTTOM."""
    with contextlib.ExitStack() as stack:
        bench = stack.enter_context(Bench(4096))
        parts = [stack.enter_context(cuda.Allocation(64)) for _ in range(10)]
        for chosen in (parts[:2], parts, parts[::-1], parts[::3] + parts[1:2]):
            ends = Layout([], [(part.address, 64) for part in chosen]), 0, bench.packed.address
            data = np.random.default_rng(len(chosen)).integers(0, 256, 64 * len(chosen), np.uint8)
            bench.packed.write(data)
            entries.move(*ends, len(data), bench.stream.handle, unpack=True)
            bench.stream.fill(bench.packed.address, 0, len(data))
            entries.move(*ends, len(data), bench.stream.handle, unpack=False)
            bench.stream.synchronize()
            assert np.array_equal(np.concatenate([part.read() for part in chosen]), data)
            assert np.array_equal(bench.packed.read(0, len(data)), data)


def fallbacks():
    return gpucomm.stats()["fallbacks"]
