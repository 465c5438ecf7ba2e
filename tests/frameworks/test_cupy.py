import numpy as np
import pytest

import gpucomm
from gpucomm._arrays.protocols import describe
from gpucomm._driver.streams import stream_handle
from tests.frameworks import scenarios
from tests.frameworks.scenarios import HOST

pytestmark = pytest.mark.gpu


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


def pools(cupy):
    return {
        "device": cupy.cuda.MemoryPool(),
        "managed": cupy.cuda.MemoryPool(cupy.cuda.malloc_managed),
        "pool": cupy.cuda.MemoryAsyncPool(),
    }


@pytest.mark.parametrize("take", ["asarray", "from_dlpack"])
def test_takes_a_device_array_without_a_copy(cupy, take):
    array = gpucomm.to_device(HOST)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        theirs = getattr(cupy, take)(array)
        assert theirs.data.ptr == array.address
        assert getattr(cupy, take)(array[1:, ::2]).strides == (24, 8)
        theirs.set(HOST + 1)
        stream.synchronize()
    np.testing.assert_array_equal(array.to_numpy(), HOST + 1)
    del array
    np.testing.assert_array_equal(theirs.get(), HOST + 1)


def test_views(cupy):
    base = cupy.asarray(HOST)
    for view in (base, base.T, base[1:, ::-2], base[2, 3]):
        found = describe(view, writable=True)
        assert (found.address, found.shape, found.strides) == (
            view.data.ptr,
            view.shape,
            view.strides,
        )
        assert (found.dtype, found.kind, found.device) == (np.float32, "device", 0)
    assert describe(cupy.empty((0, 3))).nbytes == 0


def test_bfloat16(cupy):
    ml_dtypes = pytest.importorskip("ml_dtypes")
    pytest.importorskip("cupy", minversion="14")
    assert describe(cupy.empty(4, ml_dtypes.bfloat16)).element.name == "bfloat16"
    assert cupy.from_dlpack(gpucomm.empty(4, "bfloat16")).dtype == ml_dtypes.bfloat16


def test_current_stream(cupy):
    array = cupy.empty(4)
    assert describe(array).stream_handle == 1
    for stream in (cupy.cuda.Stream(non_blocking=True), cupy.cuda.Stream.ptds):
        with stream:
            assert describe(array).stream_handle == stream_handle(stream) == stream.ptr


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_allocators(cupy):
    for kind, pool in pools(cupy).items():
        with cupy.cuda.using_allocator(pool.malloc):
            assert describe(cupy.empty(1 << 20)[5:]).kind == kind


@pytest.mark.mpi
@pytest.mark.usefixtures("cupy")
def test_messages_follow_the_current_stream(comm):
    import cupy

    def allocate(nbytes):
        array = cupy.empty(nbytes, np.uint8)
        return array, array.data.ptr

    with cupy.cuda.Stream(non_blocking=True) as stream:
        for kind, pool in pools(cupy).items():
            routes = scenarios.EXPORTABLE if kind == "device" else scenarios.NOT_EXPORTABLE
            with cupy.cuda.using_allocator(pool.malloc):
                scenarios.check_stream_order(comm, allocate, stream.ptr, routes)
