import numpy as np
import pytest

import gpucomm
from gpucomm._arrays.protocols import describe
from tests.frameworks import scenarios
from tests.frameworks.scenarios import HOST
from tests.support import cuda

pytestmark = pytest.mark.gpu


@pytest.fixture
def jax():
    module = pytest.importorskip("jax")
    if module.default_backend() != "gpu":
        pytest.skip("this JAX has no CUDA")
    return module


def slow_filler(jax):
    """A function that starts some tens of milliseconds of work, which ends in a filled array."""
    import jax.numpy as jnp

    @jax.jit
    def churn(values):
        for _ in range(64):
            values = jnp.sin(values)
        return values

    def fill(values, byte, nbytes):
        return jnp.full(nbytes, jnp.where(values[0] > 2, 0, byte), jnp.uint8)

    start, fill = jnp.ones(1 << 26, jnp.float32), jax.jit(fill, static_argnums=2)

    def slow_fill(byte, nbytes):
        values = start
        for _ in range(12):
            values = churn(values)
        return fill(values, byte, nbytes)

    return slow_fill


def test_takes_a_device_array_without_a_copy(jax):
    array = gpucomm.to_device(HOST)
    theirs = jax.dlpack.from_dlpack(array)
    assert theirs.unsafe_buffer_pointer() == array.address
    del array
    np.testing.assert_array_equal(np.asarray(theirs + 1), HOST + 1)


@pytest.mark.parametrize("ordered", [True, False])
def test_arrays_are_read_only_device_memory(jax, ordered):
    array = jax.device_put(HOST)
    found = describe(array, ordered=ordered)
    assert (found.address, found.shape) == (array.unsafe_buffer_pointer(), HOST.shape)
    assert (found.dtype, found.c_contiguous, found.readonly) == (np.float32, True, True)
    assert (found.on_device, found.device) == (True, 0)
    assert gpucomm.pointer_info(array).kind == "device"
    with pytest.raises(gpucomm.BufferAccessError, match="JAX arrays are read-only"):
        describe(array, writable=True)


def test_bfloat16(jax):
    bfloat16 = jax.numpy.bfloat16
    assert describe(jax.device_put(HOST.astype(bfloat16))).element.name == "bfloat16"
    assert jax.dlpack.from_dlpack(gpucomm.empty(4, "bfloat16")).dtype == bfloat16


def test_our_stream_waits_for_the_array_and_the_host_does_not(jax):
    slow_fill = slow_filler(jax)
    cuda.Stream(handle=describe(slow_fill(1, 1024)).stream_handle).synchronize()
    array = slow_fill(2, 1024)
    found = describe(array)
    stream = cuda.Stream(handle=found.stream_handle)
    assert not stream.is_idle()
    stream.synchronize()
    scenarios.assert_filled(found.address, 1024, 2, "after our stream")


@pytest.mark.mpi
@pytest.mark.usefixtures("jax")
def test_messages_wait_for_the_computation(comm):
    import jax

    slow_fill = slow_filler(jax) if comm.rank == 0 else None
    for nbytes in scenarios.SIZES:
        gpucomm.reset_stats()
        # The first turn compiles and sets up the route, either of which may wait for the device.
        for byte in range(1, 5):
            if comm.rank == 1:
                target = gpucomm.empty(nbytes, np.uint8)
                comm.Recv(target, 0)
                assert (np.asarray(jax.dlpack.from_dlpack(target)) == byte).all()
            elif byte % 2:
                comm.Send(slow_fill(byte, nbytes), 1)
            else:
                comm.Isend(slow_fill(byte, nbytes), 1).Wait()
            scenarios.plain_barrier()
        used = scenarios.routes_used()
        assert used == ({"ipc"} if nbytes == scenarios.SIZES[-1] else {"inline"})


@pytest.mark.mpi
@pytest.mark.usefixtures("jax")
def test_an_allreduce_reads_the_arrays_where_they_are(comm):
    import jax

    gpucomm.reset_stats()
    total = gpucomm.empty(12 << 20, np.float32)
    for turn in range(3):
        comm.Allreduce(jax.numpy.full(12 << 20, turn + comm.rank, np.float32), total)
        assert (total.to_numpy() == 2 * turn + 1).all()
    assert (gpucomm.stats()["collectives"]["direct"], gpucomm.stats()["fallbacks"]) == (3, {})
