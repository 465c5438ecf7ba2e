"""What a consumer sees: the same memory, layout and type, after the exporter's queued work."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest

import gpucomm
from tests.sharing.arrays import LAYOUTS, Foreign, numbered
from tests.sharing.peer import ROOT, eventually
from tests.support import cuda, exporters

FACTS = "view.shape, view.strides, view.dtype, view.readonly"


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_view_has_the_layout_of_the_array(consumer, layout):
    whole = numbered()
    part = LAYOUTS[layout](whole)
    with gpucomm.share(Foreign(whole, part)) as export:
        consumer.run("view = handle.open()", handle=export.handle)
        assert consumer.run("isinstance(view, gpucomm.DeviceArray)")
        assert consumer.run(FACTS) == (part.shape, part.strides, part.dtype, False)
        np.testing.assert_array_equal(consumer.run("view.to_numpy()"), part)


@pytest.mark.parametrize(
    "dtype",
    [
        *("bool", "int8", "uint64", "float16", "complex128", ">i4", "S5", "datetime64[ms]"),
        np.dtype([("id", "u1"), ("place", "f8", (2,))], align=True),
    ],
    ids=str,
)
def test_the_type_travels(consumer, dtype):
    host = np.arange(5).astype(dtype)
    with gpucomm.share(gpucomm.to_device(host)) as export:
        consumer.run("view = handle.open()", handle=export.handle)
    assert consumer.run("view.dtype") == host.dtype
    np.testing.assert_array_equal(consumer.run("view.to_numpy()"), host)


@pytest.mark.parametrize("copy", [False, True])
def test_bfloat16_travels(consumer, copy):
    with gpucomm.share(gpucomm.empty((2, 3), "bfloat16"), copy=copy) as export:
        consumer.run("view = handle.open()", handle=export.handle)
    assert consumer.run("view.dtype == gpucomm.empty(0, 'bfloat16').dtype")
    assert "bfloat16" in consumer.run("repr(view)")


@pytest.mark.parametrize("copy", [False, True])
def test_read_only_stays_read_only(consumer, copy):
    with gpucomm.share(Foreign(numbered(), readonly=True), copy=copy) as export:
        consumer.run("view = handle.open()", handle=export.handle)
    assert consumer.run("view.readonly and view.__cuda_array_interface__['data'][1]")
    with pytest.raises(gpucomm.BufferAccessError, match="read-only"):
        consumer.run("view[...] = 0")


@pytest.mark.parametrize("copy", [False, True])
def test_an_empty_array(consumer, copy):
    with gpucomm.share(gpucomm.empty((3, 0), "int16"), copy=copy) as export:
        arrived = consumer.run("handle.open().to_numpy()", handle=export.handle)
    assert (arrived.shape, arrived.dtype) == ((3, 0), np.int16)
    assert export.wait_closed(20)


def test_writes_show_on_both_sides(consumer):
    array = gpucomm.to_device(np.zeros(8, np.int32))
    with gpucomm.share(array[2:6]) as export:
        consumer.run("view = handle.open(); view[...] = 7", handle=export.handle)
        assert array.to_numpy().tolist() == [0, 0, 7, 7, 7, 7, 0, 0]
        array[3] = 9
        assert consumer.run("view.to_numpy().tolist()") == [7, 9, 7, 7]


def test_many_consumers_by_pickle_and_by_bytes(consumer, new_peer):
    other = new_peer()
    with gpucomm.share(gpucomm.to_device(np.zeros(2, np.int8))) as export:
        consumer.run("view = handle.open(); view[0] = 1", handle=export.handle)
        other.run("view = gpucomm.SharedHandle.from_bytes(data).open()", data=bytes(export.handle))
        other.run("view[1] = 2")
        assert consumer.run("view.to_numpy().tolist()") == [1, 2]
        consumer.run("view.close()")
        assert not export.wait_closed(0)
        other.run("view.close()")
        assert export.wait_closed(0)
    assert not other.run("'mpi4py.MPI' in sys.modules")


def test_a_repeated_open_needs_no_word_with_the_exporter(consumer, new_peer):
    exporter = new_peer()
    exporter.run("export = gpucomm.share(gpucomm.to_device(np.arange(4)))")
    consumer.run("first = handle.open()", handle=exporter.run("export.handle"))
    consumer.run("gpucomm.reset_stats()")
    exporter.pause()
    assert consumer.run("{handle.open().address for _ in range(20)} == {first.address}")
    assert consumer.run("gpucomm.stats()['ipc_cache']['opens']") == 0
    exporter.resume()
    consumer.run("first.close()")
    assert consumer.run("handle.open().to_numpy().tolist()") == [0, 1, 2, 3]


def test_an_open_in_the_exporting_process():
    array = gpucomm.to_device(numbered())
    with gpucomm.share(array[1]) as export, export.handle.open() as view:
        assert view.address == array[1].address
        assert view.exporter_alive()
        assert not export.wait_closed(0)
    assert export.wait_closed(0)
    with pytest.raises(gpucomm.RevokedHandleError):
        export.handle.open()


def test_a_view_comes_after_the_work_queued_before_share(consumer):
    stream, unrelated = cuda.Stream(), cuda.Stream()
    array = Foreign(np.zeros(1 << 16, np.uint8), stream=stream)
    with gpucomm.share(gpucomm.to_device(np.arange(3))) as ready:
        consumer.run("other = ready.open()", ready=ready.handle)
        consumer.run("cuda.Stream(); cuda.read(other.address, 8)")
        with unrelated.hold() as unrelated_latch, stream.hold() as latch:
            stream.fill(array.memory.address, 5, 1 << 16)
            export = gpucomm.share(array)
            consumer.run(
                """
                def read():
                    global view, seen
                    view = handle.open()
                    seen = cuda.read(view.address, view.nbytes)
                reader = threading.Thread(target=read)
                reader.start()
                """,
                handle=export.handle,
            )
            eventually(lambda: not export.wait_closed(0))
            # An open that is under way holds up no other, and outlasts a revocation.
            export.revoke()
            assert consumer.run("ready.open().shape") == (3,)
            assert consumer.run("reader.is_alive()")
            latch.release()
            consumer.run("reader.join()")
            assert not latch.timed_out and not unrelated_latch.timed_out
    assert (consumer.run("seen") == 5).all()
    with pytest.raises(gpucomm.RevokedHandleError):
        consumer.run("handle.open()")


def test_an_interprocess_event_orders_later_work(consumer):
    stream, event = cuda.Stream(), gpucomm.cuda.Event(interprocess=True)
    array = Foreign(np.zeros(4096, np.uint8), stream=stream)
    with gpucomm.share(array) as export:
        consumer.run("view = handle.open(); event.query()", handle=export.handle, event=event)
        consumer.run("own = gpucomm.cuda.Stream()")
        with stream.hold():
            stream.fill(array.memory.address, 3, 4096)
            event.record(stream.handle)
            consumer.run("own.wait(event)")
            assert not consumer.run("own.query()")
        assert (consumer.run("view.to_numpy()") == 3).all()
        consumer.run("del own, event")


@pytest.mark.parametrize("copy", [False, True])
def test_a_capturing_stream_is_refused_and_left_intact(copy):
    stream = cuda.Stream()
    array = Foreign(numbered(), stream=stream)
    with stream.capturing(), pytest.raises(gpucomm.UnsupportedError, match="captured"):
        gpucomm.share(array, copy=copy)


@pytest.mark.parametrize("layout", ["whole", "every other"])
def test_a_copy_leaves_another_streams_capture_intact(layout):
    whole = numbered()
    part = LAYOUTS[layout](whole)
    array = Foreign(whole, part, stream=cuda.Stream())
    with cuda.Stream().capturing():
        export = gpucomm.share(array, copy=True)
    with export, export.handle.open() as view:
        np.testing.assert_array_equal(view.to_numpy(), part)


@pytest.mark.emulator
@pytest.mark.parametrize("device", [0, 1])
def test_an_empty_array_that_names_no_gpu_is_on_the_current_one(device):
    cuda.call("cuInit", 0)
    with cuda.pushed(cuda.get("cuDevicePrimaryCtxRetain", device)):
        export = gpucomm.share(exporters.export("numba", 0, 0, "f4"))
    with export, export.handle.open() as view:
        assert (view.shape, view.device) == ((0,), device)


@pytest.mark.emulator
def test_the_gpu_is_found_by_uuid(new_peer):
    swapped, blind = new_peer(CUDA_VISIBLE_DEVICES="1,0"), new_peer(CUDA_VISIBLE_DEVICES="1")
    with gpucomm.share(gpucomm.to_device(np.arange(3), device=0)) as export:
        swapped.run("view = handle.open()", handle=export.handle)
        assert swapped.run("view.device, view.to_numpy().tolist()") == (1, [0, 1, 2])
        assert not swapped.run("cuda.primary_is_active(0) or cuda.current_context()")
        swapped.run("view.close()")
        with pytest.raises(gpucomm.SharingError, match="CUDA_VISIBLE_DEVICES"):
            blind.run("handle.open()", handle=export.handle)
        assert export.wait_closed(0)


@pytest.mark.emulator
def test_a_failed_mapping_is_explained_and_holds_nothing(consumer):
    with gpucomm.share(gpucomm.empty(4, "int8")) as export:
        consumer.run("cuda.inject_fault('cuIpcOpenMemHandle_v2', 801, 1)")
        with pytest.raises(gpucomm.SharingError, match=r"cuIpcOpenMemHandle.*container"):
            consumer.run("handle.open()", handle=export.handle)
        assert export.wait_closed(0)
        assert consumer.run("handle.open().shape") == (4,)


@pytest.mark.parametrize(
    ("example", "verdict"),
    [("frame_ring", "200 frames arrived intact"), ("weight_handoff", "5 versions of the weights")],
)
def test_the_examples(example, verdict):
    command = [sys.executable, str(ROOT / "examples" / f"{example}.py")]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert (done.returncode, done.stderr) == (0, "")
    assert verdict in done.stdout


@pytest.mark.emulator
@pytest.mark.parametrize("deleted", ["filled", "emptied", "filled|emptied", "nothing"])
def test_the_emulator_shows_a_wait_that_the_ring_lacks(tmp_path, deleted):
    source = (ROOT / "examples" / "frame_ring.py").read_text()
    source, count = re.subn(rf"({deleted})\[slot\]\.wait\(stream\)", "pass", source)
    (tmp_path / "ring.py").write_text(source)
    environment = os.environ | {"GPUCOMM_EMULATOR_DELAY_US": "5000"}
    environment["PYTHONPATH"] = f"{ROOT}:{environment.get('PYTHONPATH', '')}"
    command = [sys.executable, tmp_path / "ring.py"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, env=environment)
    assert (done.returncode, "frames are wrong" in done.stderr) == (count > 0, count > 0), done
