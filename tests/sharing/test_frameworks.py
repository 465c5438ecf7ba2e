"""Real frameworks at both ends, and stand-ins that behave as they do."""

import importlib.util

import numpy as np
import pytest

import gpucomm
from tests.support import cuda, exporters

COUNTING = np.arange(24, dtype=np.float32).reshape(4, 6)

# How to take a view, and then the result's address, its values and a way to add 1 to it.
TAKERS = {
    "cupy by DLPack": (
        "import cupy; taken = cupy.from_dlpack(view)",
        "taken.data.ptr, taken.get()",
        "taken += 1; cupy.cuda.get_current_stream().synchronize()",
    ),
    "cupy by interface": (
        "import cupy; taken = cupy.asarray(view)",
        "taken.data.ptr, taken.get()",
        "taken += 1; cupy.cuda.get_current_stream().synchronize()",
    ),
    "torch by DLPack": (
        "import torch; taken = torch.from_dlpack(view)",
        "taken.data_ptr(), taken.cpu().numpy()",
        "taken += 1; torch.cuda.synchronize()",
    ),
    "jax by DLPack": (
        "import jax; taken = jax.numpy.from_dlpack(view)",
        "taken.unsafe_buffer_pointer(), np.array(taken)",
        None,
    ),
    "numba by interface": (
        "import numba.cuda; taken = numba.cuda.as_cuda_array(view)",
        "taken.__cuda_array_interface__['data'][0], taken.copy_to_host()",
        "taken.copy_to_device(taken.copy_to_host() + 1); numba.cuda.synchronize()",
    ),
}
MAKERS = {
    "cupy": "import cupy; array = cupy.asarray(host) * 2",
    "torch": "import torch; array = torch.from_numpy(host.copy()).cuda() * 2",
    "jax": "import jax; array = jax.numpy.asarray(host) * 2",
    "numba": "import numba.cuda; array = numba.cuda.to_device(host * 2)",
}


def require(*modules):
    for module in modules:
        if importlib.util.find_spec(module) is None:
            pytest.skip(f"{module} is not installed")


@pytest.mark.parametrize("framework", exporters.WITH_STREAM)
def test_each_protocols_stream_is_respected(consumer, framework):
    stream = cuda.Stream()
    with cuda.Allocation(4096) as memory:
        memory.write(np.zeros(4096, np.uint8))
        array = exporters.export(framework, memory.address, 4096, np.uint8, stream=stream.handle)
        stream.delay(0.05)
        stream.fill(memory.address, 4, 4096)
        with gpucomm.share(array) as export:
            consumer.run("view = handle.open()", handle=export.handle)
            assert (consumer.run("view.to_numpy()") == 4).all()
            assert consumer.run("view.readonly") == (framework == "jax")
            consumer.run("view.close()")
        assert export.wait_closed(0)


@pytest.mark.gpu
@pytest.mark.parametrize("taker", TAKERS)
def test_a_framework_takes_a_view_without_a_copy(new_peer, taker):
    require(taker.split()[0])
    take, inspect, add_one = TAKERS[taker]
    peer, array = new_peer(), gpucomm.to_device(COUNTING)
    with gpucomm.share(array) as export:
        peer.run("view = handle.open(); address = view.address", handle=export.handle)
    peer.run(take)
    peer.run("view.close(); del view")
    assert not export.wait_closed(0)
    address, values = peer.run(inspect)
    assert address == peer.run("address")
    np.testing.assert_array_equal(values, COUNTING)
    if add_one is not None:
        peer.run(add_one)
        np.testing.assert_array_equal(array.to_numpy(), COUNTING + 1)
    peer.run("del taken")
    # JAX lets go of Python objects at its next collection.
    for _ in range(100):
        peer.run("gc.collect()")
        if export.wait_closed(0.2):
            return
    pytest.fail("the framework's array is gone, but the view is still held")


@pytest.mark.gpu
@pytest.mark.parametrize("maker", MAKERS)
def test_a_frameworks_array_is_shared(consumer, new_peer, maker):
    require(maker)
    peer = new_peer()
    peer.run(MAKERS[maker], host=COUNTING)
    peer.run("export = gpucomm.share(array); del array; gc.collect()")
    consumer.run("view = handle.open()", handle=peer.run("export.handle"))
    np.testing.assert_array_equal(consumer.run("view.to_numpy()"), COUNTING * 2)
    assert consumer.run("view.readonly") == (maker == "jax")
    consumer.run("view.close()")


@pytest.mark.gpu
def test_pytorch_to_cupy(new_peer):
    require("torch", "cupy")
    producer, reader = new_peer(), new_peer()
    reader.start("import cupy")
    producer.run(
        """
        import torch
        grid = torch.zeros(64, 32, device="cuda")
        grid.add_(0)  # a kernel's first launch may wait for the device
        halves = torch.full((5,), 1.5, dtype=torch.bfloat16, device="cuda")
        torch.cuda.synchronize()
        """
    )
    reader.result()
    producer.run(
        """
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(500_000_000)
            grid.add_(3)
            exports = gpucomm.share(grid[8:, ::2]), gpucomm.share(halves)
        """
    )
    reader.run("part = cupy.from_dlpack(handle.open())", handle=producer.run("exports[0].handle"))
    assert reader.run("part.shape, part.strides") == ((56, 16), (128, 8))
    assert (reader.run("part.get()") == 3).all()
    reader.run("part += 1; del part")
    assert producer.run("exports[0].wait_closed(20)")
    expected = np.full((64, 32), 3.0)
    expected[8:, ::2] = 4
    np.testing.assert_array_equal(producer.run("grid.cpu().numpy()"), expected)

    bits = reader.run(
        "handle.open().to_numpy().tobytes()", handle=producer.run("exports[1].handle")
    )
    assert bits == b"\xc0\x3f" * 5
    assert producer.run("torch.from_dlpack(exports[1].handle.open()).dtype == torch.bfloat16")


@pytest.mark.gpu
def test_jax_to_jax(new_peer):
    require("jax")
    producer, reader = new_peer(), new_peer()
    reader.start("import jax")
    producer.run(MAKERS["jax"], host=COUNTING)
    reader.result()
    handle = producer.run("gpucomm.share({'params': [array, array + 1]}, opens=1).handle")
    reader.run(
        "views = handle.open(); params = jax.tree.map(jax.numpy.from_dlpack, views)", handle=handle
    )
    assert reader.run("params['params'][1].unsafe_buffer_pointer() == views['params'][1].address")
    np.testing.assert_array_equal(reader.run("np.array(sum(params['params']))"), COUNTING * 4 + 1)


MODEL = """
import torch
torch.manual_seed(seed)
model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(6))).cuda()
model[5].weight = model[0].weight
def run():
    return model(torch.ones(1, 2048, device="cuda")).detach().cpu().numpy()
"""


@pytest.mark.gpu
@pytest.mark.parametrize("is_expandable", [False, True])
def test_a_pytorch_model(new_peer, is_expandable):
    require("torch")
    setting = f"expandable_segments:{is_expandable}"
    trainer, server = new_peer(PYTORCH_CUDA_ALLOC_CONF=setting), new_peer()
    server.start(MODEL, seed=1)
    trainer.run(MODEL, seed=2)
    server.result()
    kind = trainer.run("gpucomm._arrays.protocols.describe(model[0].weight).kind")
    assert kind == ("VMM" if is_expandable else "device")
    server.run(
        """
        state = {name: torch.from_dlpack(view) for name, view in handle.open().items()}
        model.load_state_dict(state, assign=True)
        """,
        handle=trainer.run("gpucomm.share(model.state_dict(), opens=1).handle"),
    )
    assert server.run("model[5].weight.data_ptr() == model[0].weight.data_ptr()")
    trainer.run("_ = model[0].weight.data.mul_(2); torch.cuda.synchronize()")
    np.testing.assert_allclose(server.run("run()"), trainer.run("run()"), rtol=1e-4, atol=1e-6)
