"""A close waits for the device and holds up copies. So only what is of no use is closed, by no
message, and not while there is work to be seen, unless the exporter is short of memory."""

import contextlib
import time

import pytest

import gpucomm
from tests.support import cuda
from tests.support.messages import MIB, Buffer, eventually, held, routes_used

pytestmark = pytest.mark.emulator

SMALL_GPU = {"GPUCOMM_EMULATOR_MEMORY_MIB": "64", "GPUCOMM_ROUTES": "inline,ipc,staged"}


def mappings():
    return gpucomm.stats()["ipc_cache"]["mappings"]


def new_buffer(comm, size=MIB, seed=1):
    return Buffer(size, seed=None if comm.rank else seed)


def send_or_receive(comm, buffer):
    (comm.Recv if comm.rank else comm.Send)(buffer.array, 1 - comm.rank)


def meet(comm):
    eventually(comm.Ibarrier().Test)


@pytest.mark.mpi
def test_a_message_after_a_pause_waits_for_no_kernel(comm):
    stream, buffer = cuda.Stream(), new_buffer(comm)
    send_or_receive(comm, buffer)
    with held(stream):
        time.sleep(7.5)  # for an exporter to take it for out of use
        send_or_receive(comm, buffer)
    assert (mappings(), cuda.counters()["ipc_closes"]) == (comm.rank, 0)
    buffer.check_seed(1)


@pytest.mark.mpi
def test_a_new_allocation_at_a_stale_address_waits_for_no_kernel(comm):
    stream, buffer = cuda.Stream(), new_buffer(comm)
    send_or_receive(comm, buffer)
    if comm.rank == 0:
        address = buffer.address
        buffer.free()
        buffer = new_buffer(comm, seed=2)
        assert buffer.address == address
    gpucomm.reset_stats()
    with held(stream):
        send_or_receive(comm, buffer)
    buffer.check_seed(2)
    assert routes_used() == {"bounce": 1}

    eventually(lambda: cuda.counters()["ipc_closes"] == comm.rank)
    meet(comm)
    send_or_receive(comm, buffer)
    assert routes_used() == {"ipc": 1}


@pytest.mark.mpi
def test_freed_memory_comes_back_though_both_ranks_are_idle(comm):
    freed, kept = new_buffer(comm), new_buffer(comm)
    for buffer in (freed, kept):
        send_or_receive(comm, buffer)
    freed.free()
    eventually(lambda: mappings() == comm.rank and cuda.counters()["held_bytes"] == 0)
    meet(comm)
    send_or_receive(comm, kept)
    assert gpucomm.stats()["ipc_cache"]["opens"] == 2 * comm.rank


@pytest.mark.mpi
def test_mappings_end_with_the_last_communicator_to_their_exporter():
    from mpi4py import MPI

    first, last = (gpucomm.wrap(MPI.COMM_WORLD.Dup()) for _ in range(2))
    send_or_receive(first, new_buffer(first))
    first.Free()
    time.sleep(2.5)
    assert mappings() == last.rank
    last.Free()
    eventually(lambda: mappings() == 0)


@pytest.mark.mpi(env=SMALL_GPU)
def test_on_a_full_gpu_memory_that_is_freed_after_a_pause_comes_back_at_once(comm):
    """Frameworks free their caches when memory runs out, and try again straight away."""
    buffer = new_buffer(comm, 58 * MIB)
    send_or_receive(comm, buffer)
    assert mappings() == comm.rank
    eventually(lambda: mappings() == 0)
    meet(comm)
    buffer.free()
    assert cuda.counters()["held_bytes"] == 0


@pytest.mark.mpi
def test_no_close_begins_while_the_default_stream_is_busy(comm):
    stream, busy = cuda.Stream(), cuda.legacy_stream()
    freed, kept = (Buffer(MIB, seed=None if comm.rank else 1, stream=stream) for _ in range(2))
    for buffer in (freed, kept):
        send_or_receive(comm, buffer)
    freed.free()
    with held(busy):
        time.sleep(4.5)
        assert mappings() == 2 * comm.rank
        send_or_receive(comm, kept)
    eventually(lambda: mappings() == comm.rank)
    meet(comm)
    kept.check_seed(1)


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


@pytest.mark.mpi(env=SMALL_GPU)
@pytest.mark.needs("a progress thread")
def test_a_busy_context_delays_only_its_own_closes_and_for_a_full_gpu_not_for_long(comm):
    buffers = []
    for device in (1, 0):
        cuda.use_device(device)
        buffers.append(new_buffer(comm, 58 * MIB))
    for buffer in buffers:
        send_or_receive(comm, buffer)
    if comm.rank == 0:
        for buffer in buffers:
            buffer.free()
    else:
        cuda.use_device(1)
        began, seen = time.monotonic(), set()
        cuda.reset_counters()
        with never_drained(cuda.legacy_stream()) as renew:
            while mappings():
                seen.add(mappings())
                assert time.monotonic() < began + 20
                renew()
                time.sleep(0.05)
        assert 1 in seen
        assert cuda.counters()["cuStreamQuery"] <= 4 * (time.monotonic() - began) + 2
    meet(comm)


@pytest.mark.mpi(env={"GPUCOMM_IPC_CACHE_LIMIT": "0"})
def test_while_closes_are_put_off_what_is_mapped_stays_bounded(comm):
    view, size = comm.nosync(), 24 * MIB
    buffers = [new_buffer(comm, size, seed) for seed in range(6)]
    send_or_receive(view, buffers[0])
    with held(cuda.legacy_stream()):
        for buffer in buffers[1:]:
            send_or_receive(view, buffer)
    assert routes_used() == {"ipc": 4, "bounce": 2}
    eventually(lambda: mappings() == comm.rank)
    meet(comm)
    for seed, buffer in enumerate(buffers):
        buffer.check_seed(seed)
