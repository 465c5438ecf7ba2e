"""Which stream an interprocess event is recorded on, or waited for in."""

import pytest

import gpucomm
from gpucomm.cuda import Event, Stream
from tests.support import cuda
from tests.support.messages import held

pytestmark = pytest.mark.emulator  # for its second GPU

# PyTorch's default streams all have the handle 0.
TORCH_STREAM = """
class TorchStream:
    cuda_stream = 0
    def __init__(self, device_index):
        self.device_index = device_index
"""


@pytest.mark.parametrize(
    ("made_on", "stream"), [(1, "None"), (1, "0"), (1, "TorchStream(1)"), (0, "TorchStream(1)")]
)
def test_a_record_does_not_follow_the_current_device(new_peer, made_on, stream):
    maker, peer = new_peer(), new_peer()
    maker.run(f"event = gpucomm.cuda.Event(device={made_on}, interprocess=True)")
    peer.run(TORCH_STREAM)
    peer.run(
        f"""
        import pickle
        event = pickle.loads(pickled)
        cuda.use_device(1)
        latch = cuda.legacy_stream().hold()
        cuda.use_device(0)
        event.synchronize()
        event.record({stream})
        cuda.synchronize()
        """,
        pickled=maker.run("__import__('pickle').dumps(event)"),
    )
    assert not maker.run("event.query()")
    peer.run("latch.release()")
    maker.run("event.synchronize()")


def test_another_devices_default_stream_is_refused_by_the_events_maker(new_peer):
    maker = new_peer()
    maker.run(TORCH_STREAM)
    with pytest.raises(ValueError, match="device 1"):
        maker.run("gpucomm.cuda.Event(device=0).record(TorchStream(1))")


@pytest.mark.parametrize(
    ("waiter", "stream"),
    [
        ("own", "own.handle"),
        ("own", "type('Stream', (), {'ptr': own.handle})()"),
        ("legacy[0]", "None"),
        ("legacy[1]", "None"),
        ("legacy[1]", "TorchStream(1)"),
    ],
)
def test_any_stream_waits_for_an_event_and_the_host_does_not(consumer, waiter, stream):
    """The event is of GPU 1, and GPU 0 is current."""
    event, producing = Event(device=1, interprocess=True), Stream(device=1, non_blocking=True)
    consumer.run(TORCH_STREAM)
    consumer.run(
        """
        legacy = {device: (cuda.use_device(device), cuda.legacy_stream())[1] for device in (1, 0)}
        own = cuda.Stream()
        """
    )
    with cuda.pushed(cuda.get("cuDevicePrimaryCtxRetain", 1)):
        busy = cuda.Stream(handle=producing.handle)
    with held(busy):
        event.record(producing)
        consumer.run(f"event.wait({stream})", event=event)
        assert not consumer.run(f"{waiter}.is_idle()")
    consumer.run("[each.synchronize() for each in (own, *legacy.values())]")


def test_a_wait_holds_on_a_gpu_that_the_consumer_has_not_used_yet(new_peer):
    event, producing = Event(device=1, interprocess=True), Stream(device=1, non_blocking=True)
    consumer = new_peer()
    consumer.run("cuda.use_device(0)")
    with cuda.pushed(cuda.get("cuDevicePrimaryCtxRetain", 1)):
        busy = cuda.Stream(handle=producing.handle)
    with held(busy):
        event.record(producing)
        consumer.run("event.wait(); cuda.use_device(1)", event=event)
        assert not consumer.run("cuda.legacy_stream().is_idle()")


def test_a_wait_refuses_a_capture_and_leaves_it_intact():
    event, stream = Event(), cuda.Stream()
    with stream.capturing(), pytest.raises(gpucomm.UnsupportedError, match="capture"):
        event.wait(stream.handle)
    with pytest.raises(TypeError, match="expected a CUDA stream"):
        event.wait("default")
