"""Transfers advance inside MPI's own calls, on any transport, and none waits for another."""

import ctypes

import numpy as np
import pytest

import gpucomm
from gpucomm._cli.launch import run_ranks
from tests.support import cuda
from tests.support.messages import EACH_ROUTE, KIB, MIB, Buffer, held, swap


@pytest.mark.compact
@pytest.mark.mpi
@pytest.mark.parametrize("env", EACH_ROUTE)
def test_mpis_own_calls_end_while_transfers_are_open(comm, env):
    from mpi4py import MPI

    plain, peer = comm.plain().Dup(), 1 - comm.rank
    calls = [comm.Barrier, lambda: plain.Allreduce(MPI.IN_PLACE, np.ones(100)), lambda: None]
    for seed, call in enumerate(calls * 4):
        sent, received = Buffer(4 * MIB, seed=seed), Buffer(4 * MIB)
        requests = [comm.Irecv(received.array, peer), comm.Isend(sent.array, peer)]
        call()
        MPI.Request.Waitall(requests)
        received.check_seed(seed)
    plain.Free()


def send_from_inside_a_pass():
    from mpi4py import MPI

    from gpucomm._mpi import table

    get_pointer, get_name = (
        ctypes.pythonapi.PyCapsule_GetPointer,
        ctypes.pythonapi.PyCapsule_GetName,
    )
    get_pointer.restype, get_name.restype = ctypes.c_void_p, ctypes.c_char_p
    capsule = ctypes.py_object(table.__pyx_capi__["send_now"])
    send_now = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_int64] * 7)(
        get_pointer(capsule, get_name(capsule))
    )

    def send(*_):
        send_now(0, 0, 0, MPI.BYTE.handle, MPI.PROC_NULL, 0, MPI.COMM_WORLD.handle)

    send()
    print("sent outside a pass", flush=True)
    comm, array = gpucomm.wrap(MPI.COMM_WORLD), gpucomm.to_device(np.ones(4))
    comm.Iallreduce(MPI.IN_PLACE, array, MPI.Op.Create(send, commute=True)).Wait()


@pytest.mark.emulator
@pytest.mark.mpi(launches_itself=True)
def test_a_test_build_aborts_on_a_blocking_call_in_a_pass(capfd, pytestconfig):
    program = f"""
import sys
sys.path.insert(0, {str(pytestconfig.rootpath)!r})
from gpucomm._mpi import table
print("test build:", table.IS_TEST_BUILD, flush=True)
from {__name__} import send_from_inside_a_pass
send_from_inside_a_pass()
"""
    status = run_ranks(2, ["-c", program], timeout=60)
    output, errors = capfd.readouterr()
    if "test build: False" in output:
        pytest.skip("needs a build with -DGPUCOMM_ASSERTIONS")
    assert status != 0
    assert "sent outside a pass" in output
    assert "a progress pass made the blocking call MPI_Send" in errors


@pytest.mark.compact
@pytest.mark.mpi
@pytest.mark.parametrize("size", [KIB, 80 * KIB])
def test_an_idle_stream_never_waits_for_a_busy_one(comm, size):
    busy, idle, other = cuda.Stream(), cuda.Stream(), comm.Dup()
    views = comm.nosync().on_stream(busy.handle), other.nosync().on_stream(idle.handle)
    pairs = [(Buffer(size, seed=comm.rank), Buffer(size)) for _ in views]
    for view, stream, pair in zip(views, (busy, idle), pairs, strict=True):
        stream.delay(0.02)
        swap(view, *pair)
        stream.synchronize()
    pairs[1][0].write(np.full(size, 7, np.uint8))
    has_ipc = gpucomm.stats()["ipc_cache"]["mappings"] > 0
    with held(busy):
        requests = []
        for _ in range(12):
            requests.append(views[0].Isend(pairs[0][0].array, 1 - comm.rank))
            requests.append(views[0].Irecv(pairs[0][1].array, 1 - comm.rank))
            if has_ipc and size > 64 * KIB:  # elsewhere the host would wait
                swap(views[0], *pairs[0])
        swap(views[1], *pairs[1])
        idle.synchronize()
        pairs[1][1].check(np.full(size, 7, np.uint8))
    gpucomm.Request.Waitall(requests)
    busy.synchronize()
    pairs[0][1].check_seed(1 - comm.rank)
    other.Free()


@pytest.mark.emulator
@pytest.mark.mpi
def test_the_default_stream_of_one_gpu_never_waits_for_that_of_another(comm):
    streams, buffers = [], []
    for device in (0, 1):
        cuda.use_device(0 if comm.rank else device)
        streams.append(cuda.Stream() if comm.rank else cuda.legacy_stream())
        buffers.append(Buffer(MIB, seed=None if comm.rank else device, stream=streams[-1]))

    def send(device):
        cuda.use_device(device)
        comm.on_stream(streams[device].handle).Send(buffers[device].array, 1, device)

    if comm.rank == 0:
        for device in (0, 1):
            send(device)
            streams[device].synchronize()
        with held(streams[0]):
            send(0)
            send(1)
            streams[1].synchronize()
        streams[0].synchronize()
        return
    for _ in range(2):
        requests = [comm.Irecv(buffer.array, 0, tag) for tag, buffer in enumerate(buffers)]
        gpucomm.Request.Waitall(requests)
    for seed, buffer in enumerate(buffers):
        buffer.check_seed(seed)


@pytest.mark.emulator
@pytest.mark.mpi(ranks=1)
def test_a_dlpack_array_never_waits_for_the_stream_of_another(comm):
    busy, idle, other = cuda.Stream(), cuda.Stream(), comm.Dup()
    waiting = Buffer(8, seed=1, framework="dlpack", stream=busy)
    ready, received = Buffer(8, seed=2, framework="dlpack", stream=idle), Buffer(8, "host")
    for is_warm in (False, True):  # the first grows pools, which may wait for the device
        with held(busy) if is_warm else busy.hold(0.5):
            requests = [comm.Issend(waiting.array, 0) for _ in range(50)]
            other.Sendrecv(ready.array, 0, 0, received.array)
            received.check_seed(2)
        for request in requests:
            comm.Recv(received.array)
            request.Wait()
        received.check_seed(1)


@pytest.mark.emulator
@pytest.mark.mpi(env={"GPUCOMM_ANSWER_TIMEOUT": "0.2"})
@pytest.mark.parametrize("env", EACH_ROUTE)
def test_a_send_waits_for_a_receiver_that_is_only_slow(comm, env):
    """A route's first use allocates, which waits for the device."""
    buffer = Buffer(MIB, seed=None if comm.rank else 1)
    comm.Barrier()
    if comm.rank == 0:
        comm.Send(buffer.array, 1)
    else:
        cuda.Stream().delay(1.5)
        comm.Recv(buffer.array, 0)
    buffer.check_seed(1)


@pytest.mark.emulator
@pytest.mark.mpi
def test_a_call_does_not_poll_every_queued_step(comm):
    stream, steps, costs = cuda.Stream(), 300, []
    view, sent, received = comm.on_stream(stream.handle), Buffer(80 * KIB, seed=1), Buffer(80 * KIB)
    alone, small = gpucomm.wrap(comm.Split(comm.rank)), (Buffer(8000, "host"), Buffer(8000, "host"))
    for _ in range(2):
        stream.delay(0.02)
        swap(view, sent, received)
        stream.synchronize()
    with held(stream):
        for _ in range(steps):
            swap(view, sent, received)
        for _ in range(200):
            cuda.reset_counters()
            alone.Sendrecv(small[0].array, 0, 0, small[1].array)
            costs.append(cuda.counters()["calls"])
        assert min(costs) < steps / 10  # the others may have earned a search, by taking long
        comm.Barrier()
    stream.synchronize()
    received.check_seed(1)
