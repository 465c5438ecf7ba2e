"""Writing to a DeviceArray, and its views and copies, against NumPy."""

import gc
import random
import weakref

import numpy as np
import pytest

import gpucomm
from gpucomm.cuda import Stream
from tests.support import cuda
from tests.support.messages import eventually, held

DTYPES = ["u1", "f2", "i4", "f8", "c16", "u1,<u2"]


def random_values(generator, shape, dtype):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    content = bytes(byte & 63 for byte in generator.randbytes(size))  # so no NaN
    return np.frombuffer(content, dtype).reshape(shape).copy()


def random_view(generator, lengths, sides):
    """A function that takes a view with those lengths of an array with those sides."""
    key = []
    for length, side in zip(lengths, sides, strict=True):
        step = generator.choice([1, 1, 2, -1, -2]) if 2 * length <= side else 1
        start = generator.randrange(side - max(length - 1, 0) * abs(step))
        chosen = range(side)[start :: abs(step)][:length][:: 1 if step > 0 else -1]
        stop = None if chosen.stop < 0 else chosen.stop
        key.append(slice(chosen.start, stop, chosen.step) if length else slice(0))
    is_turned = generator.random() < 0.3
    return lambda array: (array.T if is_turned else array)[(*key, ...)]


@pytest.mark.parametrize("dtype", DTYPES)
def test_assignments_give_what_numpy_gives(dtype):
    generator, stream = random.Random(dtype), Stream(non_blocking=True)
    for _ in range(150):
        sides = [generator.choice([4, 6])] * generator.randrange(4)
        lengths = [generator.choice([0, 1, 2, 2, 3, 3, side, side]) for side in sides]
        expected, other = (random_values(generator, sides, dtype) for _ in range(2))
        array, target = gpucomm.to_device(expected), random_view(generator, lengths, sides)
        source = random_view(generator, [generator.choice([n, n, n, 1]) for n in lengths], sides)
        way = generator.choice(["host", "device", "overlapping", "fill"])
        queue = generator.choice([None, stream])
        if way == "fill":
            value = other.reshape(-1)[0] if generator.random() < 0.5 else np.zeros((), dtype)
            target(array).fill(value, queue)
            target(expected)[...] = value
        else:
            given = {"host": other, "device": gpucomm.to_device(other), "overlapping": array}[way]
            target(array).copy_from(source(given), queue)
            target(expected)[...] = source(expected if way == "overlapping" else other).copy()
        stream.synchronize()
        assert array.to_numpy().tobytes() == expected.tobytes(), (way, sides, lengths)


def test_reshape_is_a_view_exactly_where_numpys_is():
    generator = random.Random(0)
    for _ in range(400):
        sides = [6] * generator.randrange(1, 4)
        host = random_values(generator, sides, "i2")
        view = random_view(generator, [generator.choice([0, 1, 2, 3, 6, 6]) for _ in sides], sides)
        array, shape = gpucomm.to_device(host), []
        for _ in range(generator.randrange(3) if view(host).size else 0):
            left = view(host).size // int(np.prod(shape))
            shape.append(generator.choice([n for n in range(1, left + 1) if left % n == 0]))
        shape.insert(generator.randrange(len(shape) + 1), -1)
        ours, theirs = view(array).reshape(*shape), view(host).reshape(*shape)
        assert np.array_equal(ours.to_numpy(), theirs) and ours.shape == theirs.shape
        ours[...] = theirs[...] = -1
        assert np.array_equal(array.to_numpy(), host)


def test_copy_and_float():
    array = gpucomm.to_device(np.arange(6, dtype="f2").reshape(2, 3))
    made = array.T.copy()
    array.fill(9)
    assert made.strides == (4, 2) and made.to_numpy().tolist() == [[0, 3], [1, 4], [2, 5]]
    assert float(made[2, 1]) == 5 == float(made[2:, 1:])
    assert array.reshape((3, 2)).shape == (3, 2)


@pytest.mark.parametrize(
    ("action", "error", "text"),
    [
        (lambda a: a.fill([1, 2, 3]), ValueError, "sequence"),
        (lambda a: a.fill(a[0]), ValueError, "one value"),
        (lambda a: a.fill(1, "default"), TypeError, "CUDA stream"),
        (lambda a: a.copy_from(a.T), ValueError, r"\(3, 2\) into shape \(2, 3\)"),
        (lambda a: a[0].copy_from(a), ValueError, "broadcast"),
        (lambda a: a[:, 0].copy_from([1, 2, 3]), ValueError, "broadcast"),
        (lambda a: a.copy_from(gpucomm.empty(3, "f8")), TypeError, "float64 to float32"),
        (lambda a: a.reshape(4), ValueError, "cannot reshape"),
        (float, TypeError, "this has 6"),
        (lambda a: a + 1, TypeError, "unsupported operand"),
    ],
)
def test_bad_input_changes_nothing(action, error, text):
    array = gpucomm.to_device(np.full((2, 3), 7, "f4"))
    with pytest.raises(error, match=text):
        action(array)
    assert (array.to_numpy() == 7).all()


class Foreign:
    def __init__(self, array, stream):
        self.array = array
        self.__cuda_array_interface__ = array.__cuda_array_interface__ | {"stream": stream}


@pytest.mark.mpi(ranks=1)  # a process with no garbage, whose release would wait for the device
def test_with_a_stream_nothing_waits():
    stream, host = Stream(non_blocking=True), np.arange(4, dtype="f4")
    array, row = gpucomm.to_device(np.zeros((6, 4), "f4")), gpucomm.to_device(host)

    def write():
        array[0].fill(0.1, stream)
        array[1].fill(0, stream)
        array[2].copy_from(host, stream)
        array[3, ::-1].copy_from(row, stream)
        array[4:, 0].copy_from(array[3, :2], stream)

    for _ in range(8):  # first use loads the kernels and grows the pool
        write()
    stream.synchronize()
    array.fill(5)
    with held(cuda.Stream(handle=stream.handle)):
        write()
        host[:] = -1
        assert (array.to_numpy() == 5).all()
    stream.synchronize()
    rows = [[0.1] * 4, [0] * 4, [0, 1, 2, 3], [3, 2, 1, 0], [3, 5, 5, 5], [2, 5, 5, 5]]
    assert np.array_equal(array.to_numpy(), np.array(rows, "f4"))


@pytest.mark.mpi(ranks=1)
def test_a_frameworks_array_is_read_after_its_stream_and_kept_until_then():
    ours, theirs = Stream(non_blocking=True), Stream(non_blocking=True)
    target, values = (gpucomm.to_device(np.zeros(64, "u1")) for _ in range(2))
    source = Foreign(values, theirs.handle)
    alive = weakref.ref(source)
    with held(cuda.Stream(handle=theirs.handle)):
        values.fill(3, theirs)
        target.copy_from(source, ours)
        del source
        gc.collect()
        assert alive() is not None and not ours.query()
    ours.synchronize()
    assert (target.to_numpy() == 3).all()
    eventually(lambda: alive() is None)


@pytest.mark.emulator
@pytest.mark.mpi(ranks=1, env={"GPUCOMM_EMULATOR_FAULTS": "corrupt-peer-copies"})
def test_a_copy_from_another_gpu_trusts_no_path_between_them():
    host = np.arange(12.0).reshape(3, 4)
    near, far = gpucomm.empty((4, 3), "f8", device=0), gpucomm.to_device(host, device=1)
    near[...] = far.T
    assert np.array_equal(near.to_numpy(), host.T)
    near.T.copy_from(far[::-1][1], stream := Stream(device=0))
    stream.synchronize()
    assert (host[1] == near.to_numpy().T).all()
    with pytest.raises(ValueError, match="stream is on device 1, and the array on 0"):
        near.fill(1, Stream(device=1))
