import ctypes
import pickle
import re
import types

import numpy as np
import pytest

import gpucomm
from gpucomm._driver.streams import stream_handle
from gpucomm.cuda import Event, Stream
from tests.support import cuda


def test_devices_creates_no_context(run_python):
    program = """
import gpucomm
from tests.support import cuda

assert gpucomm.cuda.available() and len(gpucomm.cuda.devices()) == cuda.device_count()
print(any(cuda.primary_is_active(n) for n in range(cuda.device_count())))
"""
    assert run_python(program) == "False"


def test_device_facts():
    first = gpucomm.cuda.devices()[0]
    assert (first.ordinal, bool(first.name)) == (0, True)
    assert re.fullmatch(r"GPU-\w{8}(-\w{4}){3}-\w{12}", first.uuid)
    assert first.total_memory >= 1 << 30
    assert first.compute_capability >= (5, 0)


def test_a_driver_without_devices_is_not_available(run_python):
    program = "import gpucomm; print(gpucomm.cuda.available(), gpucomm.cuda.devices())"
    assert run_python(program, CUDA_VISIBLE_DEVICES="") == "False []"


def test_an_event_carries_order_between_streams(stream):
    waiting, event = Stream(), Event()
    assert (waiting.query(), event.query()) == (True, True)
    with stream.hold() as latch:
        event.record(stream.handle)
        waiting.wait(event)
        assert (waiting.query(), event.query()) == (False, False)
    waiting.synchronize()
    assert (event.query(), latch.timed_out) == (True, False)


def test_an_event_is_recorded_on_the_legacy_stream_by_default(stream):
    event, legacy = Event(), cuda.legacy_stream()
    legacy.delay(0.02)
    event.record()
    event.synchronize()
    assert legacy.is_idle()


@pytest.mark.parametrize("non_blocking", [False, True])
def test_a_stream_takes_turns_with_the_legacy_one_unless_told(non_blocking, stream):
    ours, event = Stream(non_blocking=non_blocking), Event()
    with cuda.legacy_stream().hold() as latch:
        cuda.Stream(handle=ours.handle).delay(0)
        event.record(ours)
        if non_blocking:
            event.synchronize()
        assert event.query() == non_blocking
    ours.synchronize()
    assert not latch.timed_out


def test_pickling_in_the_creating_process():
    event = Event(interprocess=True)
    pickled = pickle.dumps(event)
    assert pickle.loads(pickled) is event
    del event
    with pytest.raises(gpucomm.GpucommError, match="destroyed"):
        pickle.loads(pickled)
    with pytest.raises(TypeError, match="interprocess=True"):
        pickle.dumps(Event())
    with pytest.raises(TypeError, match="one process"):
        pickle.dumps(Stream())


@pytest.mark.mpi
def test_an_interprocess_event_orders_another_process():
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    if world.rank == 0:
        stream, event = cuda.Stream(), Event(interprocess=True)
        world.send(event, 1)
        assert world.recv(source=1) is event
        with stream.hold() as latch:
            event.record(stream.handle)
            world.Barrier()
            world.Barrier()
        world.Barrier()
        assert not latch.timed_out
    else:
        event = world.recv(source=0)
        assert not cuda.primary_is_active(0)
        stream = Stream()
        assert event.query()
        world.send(event, 0)
        world.Barrier()
        stream.wait(event)
        assert (event.query(), stream.query()) == (False, False)
        world.Barrier()
        stream.synchronize()
        assert event.query()
        del event
        world.Barrier()


def named_stream(**attributes):
    return type("Stream", (), attributes)()


def test_stream_handles():
    ours, handle = Stream(), 0x7000_0000
    assert stream_handle(ours) == ours.handle
    assert [stream_handle(number) for number in (0, 1, 2)] == [1, 1, 2]
    assert stream_handle(named_stream(handle=ctypes.c_void_p(None))) == 1
    for stream in (
        handle,
        np.uint64(handle),
        types.SimpleNamespace(__cuda_stream__=lambda: (0, handle)),
        named_stream(cuda_stream=handle),
        named_stream(native_handle=handle),
        named_stream(ptr=handle),
        named_stream(handle=ctypes.c_void_p(handle)),
    ):
        assert stream_handle(stream) == handle


def test_what_is_not_a_stream_never_reaches_the_driver():
    for wrong in (None, True, 1.0, "1", Event(), types.SimpleNamespace(ptr=0x7000_0000)):
        with pytest.raises(TypeError, match="expected a CUDA stream"):
            stream_handle(wrong)
    for wrong in (-1, 3, 2**64):
        with pytest.raises(ValueError, match="not the handle"):
            stream_handle(wrong)
    with pytest.raises(TypeError, match="Event"):
        Stream().wait(Stream())


FORKED_CHILD = """
import os, signal, gpucomm
from tests.support import cuda
from gpucomm._arrays.protocols import describe
{start}
if os.fork() == 0:
    signal.alarm(30)
    for action in (lambda: gpucomm.empty(1, "u1"), {actions}):
        try:
            action()
        except gpucomm.GpucommError as error:
            print(error, flush=True)
    os._exit(0)
os.wait()
"""


@pytest.mark.parametrize(
    ("start", "actions"),
    [
        ("cuda.use_device()", ["gpucomm.cuda.Stream"]),
        (
            "array, event = gpucomm.empty(4, 'u1'), gpucomm.cuda.Event()\n"
            "handle = gpucomm.share(array).handle",
            ["array.to_numpy", "lambda: describe(array)", "event.query", "handle.open"],
        ),
    ],
    ids=["started by a framework", "started by gpucomm"],
)
def test_a_forked_child_is_told_why_it_has_no_cuda(run_python, start, actions):
    program = FORKED_CHILD.format(start=start, actions=", ".join(actions))
    lines = run_python(program, PYTHONWARNINGS="ignore::DeprecationWarning").splitlines()
    assert len(lines) == 1 + len(actions)
    assert all("forked after CUDA" in line and "spawn" in line for line in lines), lines
