"""Arrays and streams of unusual kinds, and a driver that fails while they are being read."""

import contextlib
import ctypes
import mmap

import numpy as np
import pytest

import gpucomm
from gpucomm._arrays.protocols import describe
from tests.support import cuda, exporters
from tests.support.exporters import export


def test_a_buffer_that_cannot_be_read_raises_its_own_error():
    closed = mmap.mmap(-1, 8)
    closed.close()
    for writable in (False, True):
        with pytest.raises(ValueError, match="closed"):
            describe(closed, writable=writable)


def test_an_interface_serves_where_the_buffer_raises(memory):
    class Both(exporters.InterfaceArray, exporters._RaisingBuffer):
        pass

    array = Both(memory.address, (4,), "f4", None, None, False, None, 0)
    found = describe(array, writable=True)
    assert (found.address, found.nbytes, found.kind) == (memory.address, 16, "device")


def with_exchange_table(memory, stream, *, older=False, **fields):
    """An array that is no tensor of PyTorch's, and has DLPack's table of C functions."""

    def export_owned(array, result):
        result[0] = array._managed(True)
        return 0

    def current_stream(device_type, device_id, result):
        result[0] = stream.handle
        return 0

    functions = {"export_owned": export_owned, "current_stream": current_stream} | fields
    types = dict(exporters._Exchange._fields_)
    tables = [exporters._Exchange(1, 3, **{k: types[k](f) for k, f in functions.items() if f})]
    if older is not False:
        tables.append(exporters._Exchange(2, 0, ctypes.addressof(tables[0]) if older else None))
    capsule = exporters._new_capsule(ctypes.addressof(tables[-1]), b"dlpack_exchange_api", None)
    members = {"__dlpack_c_exchange_api__": capsule, "tables": tables}
    cls = type("Exchanging", (exporters.DLPackArray,), members)
    return cls(memory.address, (4,), "f4", stream.handle, None, False, None, 0)


@pytest.mark.parametrize(
    ("options", "is_usable"),
    [
        ({}, True),
        ({"older": True}, True),
        ({"older": None}, False),
        ({"export_owned": None}, False),
    ],
    ids=["ours", "newer, then ours", "only newer", "incomplete"],
)
def test_an_exchange_table_is_used_only_if_it_is_understood(memory, stream, options, is_usable):
    array = with_exchange_table(memory, stream, **options)
    found = describe(array)
    assert (found.address, found.nbytes) == (memory.address, 16)
    assert (found.stream_handle == stream.handle) == is_usable
    assert bool(array.ledger.consumer_streams) != is_usable
    del found
    assert array.ledger.exports == array.ledger.deletions == 1


@pytest.mark.parametrize("function", ["export_owned", "current_stream"])
def test_an_exchange_table_that_fails_without_saying_why(memory, stream, function):
    array = with_exchange_table(memory, stream, **{function: lambda *arguments: -1})
    with pytest.raises(BufferError, match="DLPack export failed"):
        describe(array)
    assert array.ledger.exports == array.ledger.deletions


def test_more_classes_and_dtypes_than_the_caches_hold():
    for size in range(1, 1100):
        cls = type("Bytes", (bytearray,), {})
        assert describe(cls(size)).nbytes == size
        assert describe(np.zeros(1, f"S{size}")).dtype == np.dtype(f"S{size}")


def test_a_record_whose_fields_overlap():
    union = np.dtype({"names": ["whole", "low"], "formats": ["u4", "u2"], "offsets": [0, 0]})
    host = np.array([0x10002, 0x30004], "u4").view(union)
    back = gpucomm.to_device(host).to_numpy()
    assert back.dtype == union and back["low"].tolist() == [2, 4]


def test_a_buffer_in_the_other_byte_order_is_not_taken_for_numbers():
    found = describe(memoryview(np.arange(3, dtype=">i4")))
    assert (found.dtype, found.shape) == (np.dtype("V4"), (3,))


def test_a_device_array_is_no_number_or_truth_value():
    array = gpucomm.to_device(np.arange(3))
    with pytest.raises(TypeError, match="0-d array has no length"):
        len(array[0])
    with pytest.raises(TypeError, match="no truth value"):
        bool(array)


def test_dlpack_cannot_carry_strides_that_split_elements(memory):
    with gpucomm.share(export("cai", memory.address, 4, "f4", strides=(6,))) as offer:
        view = offer.handle.open()
    with view, pytest.raises(gpucomm.BufferAccessError, match="whole elements"):
        view.__dlpack__(max_version=(1, 0))


def test_a_stream_of_cuda_bindings(stream):
    class CUstream:
        def __int__(self):
            return stream.handle

    event = gpucomm.cuda.Event()
    with stream.hold():
        event.record(CUstream())
        assert not event.query()
    event.synchronize()


@contextlib.contextmanager
def failing(symbol):
    cuda.inject_fault(symbol, 999)
    try:
        with pytest.raises(gpucomm.DriverError) as caught:
            yield
    finally:
        cuda.clear_faults()
    assert (caught.value.call, caught.value.code) == (symbol, 999)


@pytest.mark.emulator
def test_driver_faults_name_the_call_and_leave_the_objects_usable(stream):
    array, own_stream = gpucomm.to_device(np.arange(3)), gpucomm.cuda.Stream()
    context = cuda.current_context()
    for symbol, action in [
        ("cuCtxGetCurrent", own_stream.synchronize),
        ("cuPointerGetAttributes", array.to_numpy),
        ("cuStreamWaitEvent", lambda: array.__dlpack__(stream=stream.handle)),
    ]:
        with cuda.pushed(context):
            with failing(symbol):
                action()
            action()
            assert cuda.current_context() == context
    assert array.to_numpy().tolist() == [0, 1, 2]


@pytest.mark.emulator
def test_objects_whose_context_has_ended(run_python):
    program = """
import gpucomm
from tests.support import cuda
context = cuda.create_context()
cuda.call("cuCtxSetCurrent", context)
stream, event, array = gpucomm.cuda.Stream(), gpucomm.cuda.Event(), gpucomm.empty(4, "i4")
cuda.call("cuCtxDestroy_v2", context)
for action in (stream.query, event.synchronize, array.to_numpy):
    try:
        action()
    except gpucomm.GpucommError as error:
        print(type(error).__name__, "has ended" in str(error))
del stream, event, array
print(gpucomm.to_device([1, 2]).to_numpy())
"""
    assert run_python(program).splitlines() == [
        *["DriverUnavailableError True"] * 2,
        "BufferAccessError True",
        "[1 2]",
    ]
