"""Memory that cannot be exported, and copy=True."""

import pickle

import numpy as np
import pytest

import gpucomm
from tests.sharing.arrays import LAYOUTS, Foreign, numbered
from tests.support import cuda


@pytest.mark.parametrize(
    ("kind", "setting"),
    [("pool", "cudaMallocAsync"), ("managed", "malloc_managed")],
)
def test_the_cures_are_named_and_a_copy_works(consumer, kind, setting):
    array = Foreign(numbered(), kind=kind)
    with pytest.raises(gpucomm.BufferAccessError, match=f"(?i){kind} memory.*copy=True.*{setting}"):
        gpucomm.share(array)
    with gpucomm.share(array, copy=True) as export:
        array.memory.free()
        arrived = consumer.run("handle.open().to_numpy()", handle=export.handle)
    np.testing.assert_array_equal(arrived, numbered())


@pytest.mark.parametrize("copy", [False, True])
def test_host_memory_points_to_shared_memory(copy):
    for array in (np.zeros(3), np.zeros(0), b"abc", Foreign(numbered(), kind="pinned")):
        with pytest.raises(gpucomm.BufferTypeError, match=r"multiprocessing\.shared_memory"):
            gpucomm.share(array, copy=copy)


def test_other_misuse():
    with pytest.raises(gpucomm.BufferTypeError, match="'int' is not an array"):
        gpucomm.share(1)
    with gpucomm.share(gpucomm.empty(1, "int8")) as export:
        with pytest.raises(TypeError, match=r"\.handle"):
            pickle.dumps(export)
        with pytest.raises(ValueError, match="NaN"):
            export.wait_closed(float("nan"))
        assert export.wait_closed(float("inf"))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_copy_exposes_only_its_elements(layout):
    whole = numbered() + 1
    part = LAYOUTS[layout](whole)
    array = Foreign(whole, part)
    with gpucomm.share(array, copy=True) as export, export.handle.open() as view:
        array.memory.write(np.zeros_like(whole))
        np.testing.assert_array_equal(view.to_numpy(), part)
        packed = layout in ("rows", "every other", "reversed with gaps")
        assert view.strides == (part.copy().strides if packed else part.strides)
        block = gpucomm.pointer_info(view)
        assert block.size % (2 << 20) == 0
        reachable = cuda.read(block.base, block.size).view(np.float32)
        assert set(np.unique(reachable)) == {0, *part.flat}


@pytest.mark.parametrize("step", [1, 2])
def test_a_copy_comes_after_the_arrays_stream(step):
    stream, whole = cuda.Stream(), np.zeros(4096, np.uint8)
    array = Foreign(whole, whole[::step], stream=stream)
    stream.delay(0.05)
    stream.fill(array.memory.address, 9, 4096)
    with gpucomm.share(array, copy=True) as export, export.handle.open() as view:
        assert (view.to_numpy() == 9).all()


def test_a_copy_of_an_array_and_a_stream_in_other_contexts():
    whole = numbered()
    with cuda.pushed(cuda.create_context()):
        stream = cuda.Stream()
    with cuda.pushed(cuda.create_context()):
        array = Foreign(whole, whole[..., ::2], stream=stream)
    with gpucomm.share(array, copy=True) as export, export.handle.open() as view:
        np.testing.assert_array_equal(view.to_numpy(), whole[..., ::2])


def test_a_copy_without_kernels(new_peer):
    peer = new_peer(CUDA_DISABLE_PTX_JIT="1")
    peer.run("from tests.sharing.arrays import LAYOUTS, Foreign, numbered; whole = numbered()")
    for name in ("rows", "every other", "reversed with gaps"):
        peer.run(
            "export = gpucomm.share(Foreign(whole, LAYOUTS[name](whole)), copy=True)", name=name
        )
        arrived = peer.run("export.handle.open().to_numpy()")
        np.testing.assert_array_equal(arrived, LAYOUTS[name](numbered()))


def test_a_view_is_passed_on_as_a_copy(consumer):
    with gpucomm.share(gpucomm.to_device(np.arange(3))) as export:
        consumer.run("view = handle.open()", handle=export.handle)
    consumer.run("second = gpucomm.share(view, copy=True)")
    with consumer.run("second.handle").open() as view:
        assert view.to_numpy().tolist() == [0, 1, 2]
    consumer.run("second.revoke()")
