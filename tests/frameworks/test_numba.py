import numpy as np
import pytest

import gpucomm
from gpucomm._arrays.protocols import describe
from gpucomm._driver.streams import stream_handle
from tests.frameworks import scenarios
from tests.frameworks.scenarios import HOST
from tests.support import cuda

pytestmark = pytest.mark.gpu


@pytest.fixture
def numba_cuda():
    module = pytest.importorskip("numba.cuda")
    if not module.is_available():
        pytest.skip("this Numba has no CUDA")
    return module


def address_of(array):
    return array.__cuda_array_interface__["data"][0]


def test_takes_a_device_array_without_a_copy(numba_cuda):
    array = gpucomm.to_device(HOST)
    theirs = numba_cuda.as_cuda_array(array)
    assert address_of(theirs) == array.address
    array[...] = HOST + 1
    del array
    host = theirs.copy_to_host()
    numba_cuda.synchronize()
    np.testing.assert_array_equal(host, HOST + 1)


def test_views(numba_cuda):
    base = numba_cuda.to_device(HOST)
    for view in (base, base[1:, ::2], numba_cuda.to_device(HOST.T)):
        found = describe(view, writable=True)
        assert (found.address, found.shape) == (address_of(view), view.shape)
        assert found.strides == tuple(view.strides)
        assert (found.dtype, found.kind, found.device) == (np.float32, "device", 0)


def test_the_arrays_own_stream(numba_cuda):
    stream = numba_cuda.stream()
    assert describe(numba_cuda.device_array(4)).stream_handle == 1
    assert (
        describe(numba_cuda.device_array(4, stream=numba_cuda.default_stream())).stream_handle == 1
    )
    found = describe(numba_cuda.device_array(4, stream=stream))
    assert found.stream_handle == stream_handle(stream) == int(stream)


def test_managed_and_pinned_arrays(numba_cuda):
    stream = numba_cuda.stream()
    found = describe(numba_cuda.managed_array(4, stream=stream))
    assert (found.kind, found.stream_handle) == ("managed", int(stream))
    assert describe(numba_cuda.pinned_array(4)).kind == "pinned"


@pytest.mark.mpi
@pytest.mark.usefixtures("numba_cuda")
def test_messages_follow_the_arrays_stream(comm):
    from numba import cuda as numba_cuda

    numba_cuda.current_context()
    # Numba's own streams take turns with the legacy one, which would hide a wrong choice.
    handle = cuda.Stream().handle

    def allocate(nbytes):
        array = numba_cuda.device_array(nbytes, np.uint8, stream=numba_cuda.external_stream(handle))
        return array, address_of(array)

    scenarios.check_stream_order(comm, allocate, handle, scenarios.EXPORTABLE)


def test_a_mapped_array_and_its_slices_are_waited_for(numba_cuda):
    numba_cuda.current_context()
    stream = cuda.Stream()
    mapped = numba_cuda.mapped_array(64, "u1", stream=numba_cuda.external_stream(stream.handle))
    for value, array in enumerate((mapped, mapped[8:]), 1):
        stream.delay(0.1)
        stream.fill(mapped.ctypes.data, value, 64)
        assert describe(array).kind == "pinned"
        assert set(array.tolist()) == {value}
