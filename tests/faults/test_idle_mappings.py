"""A close waits for the device and holds up copies, so it avoids visible work, but not for long."""

import contextlib
import time

import pytest

import gpucomm
from tests.support import cuda
from tests.support.messages import MIB, Buffer, eventually, held

pytestmark = pytest.mark.emulator


def mappings():
    return gpucomm.stats()["ipc_cache"]["mappings"]


def send_or_receive(comm, buffer):
    (comm.Recv if comm.rank else comm.Send)(buffer.array, 1 - comm.rank)


@pytest.mark.mpi(env={"GPUCOMM_IPC_IDLE_TIMEOUT": ""})
def test_by_default_memory_that_is_freed_after_a_pause_comes_back_at_once(comm):
    """Frameworks free their caches when memory runs out, and try again straight away."""
    buffer = Buffer(4 * MIB, seed=None if comm.rank else 1)
    send_or_receive(comm, buffer)
    assert mappings() == comm.rank
    eventually(lambda: mappings() == 0, 10)
    request = comm.Ibarrier()
    eventually(request.Test)
    buffer.free()
    assert cuda.counters()["held_bytes"] == 0


@pytest.mark.mpi(env={"GPUCOMM_IPC_IDLE_TIMEOUT": "0.2"})
def test_no_close_begins_while_the_default_stream_is_busy(comm):
    stream, busy = cuda.Stream(), cuda.legacy_stream()
    buffer = Buffer(MIB, seed=None if comm.rank else 1, stream=stream)
    send_or_receive(comm, buffer)
    with held(busy):
        send_or_receive(comm, buffer)
        time.sleep(0.6)
        assert mappings() == comm.rank
        send_or_receive(comm, buffer)
    eventually(lambda: mappings() == 0)
    buffer.check_seed(1)


@contextlib.contextmanager
def never_drained(stream):
    """Yields a function that lets the work so far end, after queuing more."""
    latches = [stream.hold()]

    def renew():
        latches.append(stream.hold())
        latches.pop(0).release()

    try:
        yield renew
    finally:
        latches[0].release()


@pytest.mark.mpi(env={"GPUCOMM_IPC_IDLE_TIMEOUT": "0.5"})
def test_a_busy_context_delays_only_its_own_closes_and_not_for_long(comm):
    buffers = []
    for device in (1, 0):
        cuda.use_device(device)
        buffers.append(Buffer(4 * MIB, seed=None if comm.rank else 1))
    for buffer in buffers:
        send_or_receive(comm, buffer)
    if comm.rank == 1:
        cuda.use_device(1)
        began, seen = time.monotonic(), set()
        cuda.reset_counters()
        with never_drained(cuda.legacy_stream()) as renew:
            while mappings():
                seen.add(mappings())
                assert time.monotonic() < began + 10
                renew()
                time.sleep(0.05)
        assert 1 in seen
        assert cuda.counters()["cuStreamQuery"] <= 4 * (time.monotonic() - began) + 2
    request = comm.Ibarrier()
    eventually(request.Test)


@pytest.mark.mpi(env={"GPUCOMM_IPC_CACHE_LIMIT": "0"})
def test_a_close_for_the_limit_is_not_left_to_the_next_receive(comm):
    view = comm.nosync()
    buffers = [Buffer(4 * MIB, seed=None if comm.rank else 1) for _ in range(2)]
    send_or_receive(view, buffers[0])
    with never_drained(cuda.legacy_stream()) as renew:
        send_or_receive(view, buffers[1])
        eventually(lambda: renew() or time.sleep(0.05) or mappings() == comm.rank)
    comm.Barrier()
