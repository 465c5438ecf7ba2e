import copy
import operator
import pickle
import random
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gpucomm
from gpucomm._arrays.protocols import describe
from tests.support import cuda
from tests.support.exporters import export

HOST = np.arange(60, dtype=np.int32).reshape(3, 4, 5)


class Owner:
    pass


class ByCapsule:
    """Shows only an array's DLPack side, as another framework sees it."""

    def __init__(self, array, max_version):
        self.__dlpack_device__ = array.__dlpack_device__
        self.__dlpack__ = lambda stream, **_: array.__dlpack__(
            stream=stream, max_version=max_version
        )


class ByInterface:
    def __init__(self, array):
        self.array = array
        self.__cuda_array_interface__ = array.__cuda_array_interface__


def wrapped(memory, owner=None, readonly=False):
    return gpucomm.DeviceArray._wrap(memory.address, (4, 4), None, "f4", 0, readonly, owner)


def test_attributes():
    array = gpucomm.empty((3, 4), np.float32)
    assert (array.shape, array.strides, array.dtype) == ((3, 4), (16, 4), np.float32)
    assert (array.ndim, array.size, array.nbytes, len(array)) == (2, 12, 48, 3)
    assert (array.device, array.readonly) == (0, False)
    assert repr(array) == "DeviceArray(shape=(3, 4), dtype=float32, device=0)"
    info = gpucomm.pointer_info(array)
    assert (info.kind, info.device, info.base) == ("device", 0, array.address)


@pytest.mark.parametrize(
    "host",
    [
        HOST,
        HOST.T,
        HOST[::-1, 1::2],
        np.float64(2.5),
        np.zeros((2, 0)),
        np.array([(1, 2.5)], "i1,f8"),
        np.array(["2001-02-03"], "M8[D]"),
        np.arange(3, dtype=">i4"),
    ],
    ids=["plain", "fortran", "strided", "0-d", "empty", "records", "dates", "swapped"],
)
def test_round_trip(host):
    np.testing.assert_array_equal(gpucomm.to_device(host).to_numpy(), host, strict=True)


def random_index(rng):
    def bound():
        return rng.choice([None, rng.randint(-6, 6)])

    def item():
        a_slice = slice(bound(), bound(), rng.choice([None, 1, 2, -1, -3]))
        return rng.choice([rng.randint(-5, 5), a_slice, a_slice, a_slice, None, ...])

    return tuple(item() for _ in range(rng.randint(0, 4)))


def test_indexing_is_numpys():
    rng, array = random.Random(1), gpucomm.to_device(HOST)
    for _ in range(400):
        key = random_index(rng)
        try:
            expected = HOST[key]
        except IndexError:
            with pytest.raises(IndexError):
                array[key]
        else:
            np.testing.assert_array_equal(array[key].to_numpy(), expected, str(key), strict=True)


@pytest.mark.parametrize("key", [1.0, True, [0, 1], np.array([0, 1]), "x"])
def test_only_basic_indices(key):
    with pytest.raises(IndexError, match="only integers"):
        gpucomm.empty(3, "f4")[key]


def test_assignment_changes_only_its_part():
    array, expected = gpucomm.to_device(HOST), HOST.copy()
    for key, values in [
        (0, 7),
        ((1, 2), [5, 4, 3, 2, 1]),
        (2, HOST[0, ::-1] * 1.0),
        ((1, 0, 1), -1),
        ((slice(None), 1), 3),
    ]:
        array[key] = expected[key] = values
    np.testing.assert_array_equal(array.to_numpy(), expected)
    with pytest.raises(ValueError, match="broadcast"):
        array[0] = np.zeros(3)


def test_a_tuple_is_assigned_as_a_record():
    expected = np.zeros(4, [("id", "i8"), ("mass", "f8"), ("place", "i2", 2)])
    array = gpucomm.to_device(expected)
    for key, values in [
        (..., (1, 2.5, [3, 4])),
        (1, (2**60 + 1, 0.5, 7)),
        (slice(2, 4), [(5, 1.5, (0, 1)), (6, 3.5, (2, 3))]),
    ]:
        array[key] = expected[key] = values
        np.testing.assert_array_equal(array.to_numpy(), expected)


@pytest.mark.filterwarnings("error")  # NumPy 1 only warns
@pytest.mark.parametrize("values", [300, [300], (-1,), range(256, 257)], ids=repr)
def test_an_integer_that_does_not_fit_is_refused(values):
    array = gpucomm.to_device(np.array([7], np.uint8))
    with pytest.raises((OverflowError, DeprecationWarning)):
        array[...] = values
    assert array.to_numpy().tolist() == [7]


def test_copies_leave_captures_intact():
    array = gpucomm.to_device([1, 2])
    with cuda.Stream().capturing():
        array[0] = 3
        assert array.to_numpy().tolist() == [3, 2]
    # The legacy stream, which copies use, would join this capture.
    with cuda.Stream(blocking=True).capturing():
        with pytest.raises(gpucomm.UnsupportedError, match="graph capture"):
            array.to_numpy()
        with pytest.raises(gpucomm.UnsupportedError, match="graph capture"):
            array[0] = 4


def test_assignment_in_fortran_order(memory):
    array = gpucomm.DeviceArray._wrap(memory.address, (4, 5), (4, 16), "i4", 0, False, None)
    array[...] = HOST[0]
    np.testing.assert_array_equal(memory.read(0, 80).view("i4"), HOST[0].T.ravel())
    np.testing.assert_array_equal(array.to_numpy(), HOST[0])


def test_bad_input(memory):
    array = gpucomm.empty(3, "f4")
    for error, cause, call in [
        (gpucomm.BufferValueError, "negative", lambda: gpucomm.empty((2, -1), "f4")),
        (gpucomm.BufferValueError, "too large", lambda: gpucomm.empty((2**40, 2**40), "f4")),
        (gpucomm.BufferTypeError, "integers", lambda: gpucomm.empty(2.0, "f4")),
        (gpucomm.BufferTypeError, "not a data type", lambda: gpucomm.empty(2, "float33")),
        (gpucomm.BufferTypeError, "object", lambda: gpucomm.to_device([None])),
        (gpucomm.DriverError, "no device 99", lambda: gpucomm.empty(2, "f4", device=99)),
        (gpucomm.DriverError, "OUT_OF_MEMORY", lambda: gpucomm.empty(2**46, "u1")),
        (gpucomm.BufferTypeError, "to_numpy", lambda: np.asarray(array)),
        (
            gpucomm.BufferTypeError,
            "host array",
            lambda: gpucomm.to_device(export("raw", memory.address, 4, "u1")),
        ),
        (
            gpucomm.BufferAccessError,
            "read-only",
            lambda: wrapped(memory, readonly=True)[0].__setitem__(0, 1),
        ),
        (TypeError, "gpucomm.empty", gpucomm.DeviceArray),
        (BufferError, "never a copy", lambda: array.__dlpack__(copy=True)),
        (BufferError, "never a copy", lambda: array.__dlpack__(dl_device=(1, 0))),
        (BufferError, "no type", gpucomm.empty(1, "i1,f4").__dlpack__),
    ]:
        with pytest.raises(error, match=cause):
            call()


def test_bfloat16_without_ml_dtypes(run_python):
    program = """
import numpy as np, gpucomm
from gpucomm._arrays.protocols import describe

array = gpucomm.empty(2, "bfloat16")
array[...] = np.array([0x3FC0, 0x4040], "u2").view(array.dtype)
again = gpucomm.to_device(array.to_numpy())
print(describe(again).element.name, again.to_numpy()["bfloat16"].tolist())
try:
    array[...] = 1.5
except gpucomm.BufferTypeError as error:
    print("ml_dtypes" in str(error))
"""
    assert run_python(program) == "bfloat16 [16320, 16448]\nTrue"


def test_bfloat16_with_ml_dtypes():
    ml_dtypes = pytest.importorskip("ml_dtypes")
    array = gpucomm.to_device(np.ones(2, ml_dtypes.bfloat16))
    array[1] = 1.5
    assert (array.dtype, array.to_numpy().tolist()) == (ml_dtypes.bfloat16, [1, 1.5])
    assert describe(ByCapsule(array, None)).element.name == "bfloat16"
    assert describe(ByInterface(array)).element.itemsize == 2


EXPORTS = {
    "direct": lambda array: array,
    "versioned": lambda array: ByCapsule(array, (1, 0)),
    "unversioned": lambda array: ByCapsule(array, None),
    "interface": ByInterface,
}


@pytest.mark.parametrize("way", EXPORTS)
def test_exports_describe_the_same_memory(way):
    array = gpucomm.to_device(HOST)
    for view in (array, array[::-1, 1, ::2], array[1, 1, 1]):
        found = describe(EXPORTS[way](view), writable=True)
        assert (found.address, found.shape, found.strides) == (
            view.address,
            view.shape,
            view.strides,
        )
        assert (found.dtype, found.kind) == (np.int32, "device")
    assert describe(EXPORTS[way](array[:0])).shape == (0, 4, 5)


@pytest.mark.parametrize("way", ["direct", "versioned", "interface"])
def test_exports_stay_read_only(way, memory):
    assert describe(EXPORTS[way](wrapped(memory, readonly=True)[1])).readonly


KEEPERS = {
    **{way: lambda array, way=way: describe(EXPORTS[way](array)) for way in EXPORTS},
    "view": lambda array: array[1:][0],
    "unused capsule": lambda array: array.__dlpack__(),
    "unused versioned capsule": lambda array: array.__dlpack__(max_version=(1, 0)),
}


@pytest.mark.parametrize("keeper", KEEPERS)
def test_whatever_is_made_from_an_array_keeps_its_owner(keeper, memory):
    owner = Owner()
    watched = weakref.ref(owner)
    with wrapped(memory, owner) as array:
        made = KEEPERS[keeper](array)
    del owner, array
    assert watched() is not None
    del made
    assert watched() is None


def test_closing_lets_go_at_once(memory):
    owner = Owner()
    watched = weakref.ref(owner)
    array = wrapped(memory, owner)
    del owner
    array.close()
    assert (watched(), repr(array)) == (None, "DeviceArray(closed)")
    for use in (array.to_numpy, array.__dlpack__, lambda: array[0], lambda: describe(array)):
        with pytest.raises(gpucomm.BufferAccessError, match="closed"):
            use()


def test_a_dlpack_consumer_comes_after_the_legacy_stream(memory, stream):
    array, legacy = wrapped(memory), cuda.legacy_stream()
    with legacy.hold() as latch:
        array.__dlpack__(stream=-1)
        assert stream.is_idle()
        array.__dlpack__(stream=stream.handle)
        assert not stream.is_idle()
    stream.synchronize()
    assert not latch.timed_out


def test_copies_come_after_the_legacy_stream():
    array, legacy = gpucomm.to_device(np.zeros(8, "u1")), cuda.legacy_stream()
    legacy.delay(0.02)
    legacy.fill(array.address, 3, 8)
    assert array.to_numpy().tolist() == [3] * 8
    legacy.delay(0.02)
    legacy.fill(array.address, 4, 8)
    array[...] = 5
    assert cuda.read(array.address, 8).tolist() == [5] * 8


def test_the_last_view_frees_the_memory_from_any_thread():
    views = [gpucomm.empty(1 << 22, "u1")[8:]]
    address, contexts = views[0].address, []
    assert gpucomm.pointer_info(address).kind == "device"
    thread = threading.Thread(
        target=lambda: (views.clear(), contexts.append(cuda.current_context()))
    )
    thread.start()
    thread.join()
    assert (gpucomm.pointer_info(address).kind, contexts) == ("host", [0])


@pytest.mark.emulator
def test_a_pointer_names_its_device_and_context(run_python):
    program = """
import gpucomm
from tests.support import cuda

assert len(gpucomm.cuda.devices()) == 2 and gpucomm.empty(0, "f4").device == 0
array = gpucomm.to_device([1, 2], device=1)
assert (array.device, array.to_numpy().tolist(), cuda.current_context()) == (1, [1, 2], 0)
context = cuda.use_device(1)
assert gpucomm.empty(4, "f4").device == gpucomm.cuda.Stream().device == 1
assert not cuda.primary_is_active(0)
assert gpucomm.pointer_info(gpucomm.empty(4, "f4", device=0)).device == 0
print(cuda.current_context() == context)
"""
    assert run_python(program) == "True"


def test_fork_reset_and_exit_are_safe(run_python):
    program = """
import os, warnings, gpucomm
from tests.support import cuda

warnings.simplefilter("ignore", DeprecationWarning)  # of a fork beside the driver's threads

def make():
    array = gpucomm.to_device([1, 2])
    return [array, array.__dlpack__(), gpucomm.cuda.Stream(), gpucomm.cuda.Event()]

things = make()
child = os.fork()
if child == 0:
    things.clear()
    os._exit(0)
assert os.waitpid(child, 0)[1] == 0
assert things[0].to_numpy().tolist() == [1, 2]

cuda.call("cuDevicePrimaryCtxReset_v2", 0)
kept_until_exit = make()
things.clear()
print(kept_until_exit[0].to_numpy().tolist())
"""
    assert run_python(program) == "[1, 2]"


def test_a_comparison_raises_and_identity_still_works():
    array, twin = gpucomm.to_device(HOST), gpucomm.to_device(HOST)
    for other in (twin, array[...], HOST, HOST.tolist(), 0, np.int32(0), None):
        for compare in (operator.eq, operator.ne):
            for operands in ((array, other), (other, array)):
                with pytest.raises(TypeError, match="to_numpy"):
                    compare(*operands)
    for container, item in (([array], twin), (array, 0)):
        with pytest.raises(TypeError, match="to_numpy"):
            operator.contains(container, item)
    for container in ({array}, {array: 1}, weakref.WeakSet([array])):
        assert array in container and twin not in container


@pytest.mark.parametrize("dtype", ["f4", ">i2", "?", "bfloat16", "u1,f8", "M8[s]", "S3"])
def test_a_pickle_or_a_copy_has_the_values_in_memory_of_its_own(dtype):
    array = gpucomm.empty((3, 4), dtype)
    array[...] = np.frombuffer(bytes([0, 1, 1] * 99), array.dtype, 12).reshape(3, 4)
    for original in (array, array[::-1, 1::2], array[1, 2, ...], array[:0]):
        copies = [pickle.loads(pickle.dumps(original, protocol)) for protocol in (2, 5)]
        for each in (*copies, copy.copy(original), copy.deepcopy(original)):
            assert type(each) is gpucomm.DeviceArray
            assert (each.shape, repr(each)) == (
                original.shape,
                repr(gpucomm.empty(each.shape, dtype)),
            )
            assert each.to_numpy().tobytes() == original.to_numpy().tobytes()
            assert each.size == 0 or each.address != original.address


@pytest.mark.emulator
@pytest.mark.mpi(ranks=1, env={"GPUCOMM_EMULATOR_DEVICES": "2"})
def test_set_device_picks_the_default_device_of_one_thread():
    for ordinal in (1, 0, 1):
        gpucomm.cuda.set_device(ordinal)
        assert gpucomm.empty(1, "u1").device == gpucomm.cuda.Stream().device == ordinal
    with ThreadPoolExecutor() as pool:
        assert pool.submit(gpucomm.empty, 1, "u1").result().device == 0
    with pytest.raises(gpucomm.DriverError, match="no device 2; this process sees 2"):
        gpucomm.cuda.set_device(2)
    with pytest.raises(TypeError):
        gpucomm.cuda.set_device(None)
    cuda.get("cuCtxPopCurrent_v2")
    assert not cuda.current_context()
