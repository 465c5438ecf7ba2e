"""Copies between two GPUs that succeed with wrong bytes never reach a receive buffer."""

import numpy as np
import pytest

import gpucomm
from tests.support import cuda
from tests.support.messages import MIB, Buffer, routes_used, swap

pytestmark = pytest.mark.emulator


def checks():
    return gpucomm.stats()["peer_checks"]["checks"]


@pytest.mark.mpi
@pytest.mark.parametrize(
    ("kind", "in_stream"), [("device", False), ("pool", False), ("device", True)]
)
def test_a_corrupt_path_is_caught_on_first_use(comm, kind, in_stream):
    cuda.use_device(comm.rank)
    cuda.corrupt_peer_copies()
    stream, duplicate = cuda.Stream(), comm.Dup()
    for turn, each in enumerate((comm, comm, duplicate)):
        view = each.on_stream(stream.handle) if in_stream else each
        buffers = [Buffer(MIB, kind, seed=None if comm.rank else n) for n in range(4)]
        stream.delay(0.01)
        if comm.rank == 0:
            gpucomm.Request.Waitall([view.Isend(buffer.array, 1) for buffer in buffers])
        else:
            for buffer in buffers:
                view.Recv(buffer.array, 0)
        stream.synchronize()
        for seed, buffer in enumerate(buffers):
            buffer.check_seed(seed)
        assert checks() == (turn == 0 and comm.rank == 1)
        reasons = " ".join(gpucomm.stats()["fallbacks"])
        assert ("rank 0's GPU to rank 1's arrived damaged" in reasons) == (turn != 1)
        assert routes_used() == {"staged": 4}


@pytest.mark.mpi(ranks=1)
def test_a_corrupt_path_between_two_gpus_of_one_process_is_caught(comm):
    for is_corrupt, route in ((False, "local"), (True, "staged")):
        with cuda.pushed(cuda.create_context(0)):
            sent = Buffer(MIB, seed=1)
        with cuda.pushed(cuda.create_context(1)):
            received = Buffer(MIB)
        if is_corrupt:
            cuda.corrupt_peer_copies()
        comm.Sendrecv(sent.array, 0, recvbuf=received.array)
        received.check_seed(1)
        assert checks() == 1
        assert routes_used() == {route: 2}


@pytest.mark.mpi(ranks=1, fresh=True)
def test_a_corrupt_path_between_the_two_buffers_of_a_collective_is_caught(comm):
    values = np.arange(MIB // 4, dtype=np.int32)
    sent = gpucomm.to_device(values, device=0)
    cuda.corrupt_peer_copies()
    for name in ("Allreduce", "Allgather", "Alltoall", "Gather", "Scatter", "Scan"):
        received = gpucomm.to_device(np.zeros_like(values), device=1)
        getattr(comm, name)(sent, received)
        assert np.array_equal(received.to_numpy(), values), name


@pytest.mark.mpi(env={"GPUCOMM_ROUTES": "ipc,bounce"})
def test_with_no_other_route_both_ends_raise(comm):
    cuda.use_device(comm.rank)
    cuda.corrupt_peer_copies()
    buffer = Buffer(MIB, seed=None if comm.rank else 1)
    with pytest.raises(gpucomm.TransferError, match="damaged"):
        (comm.Recv if comm.rank else comm.Send)(buffer.array, 1 - comm.rank)
    if comm.rank == 1:
        buffer.check(np.uint8([]))


@pytest.mark.mpi
def test_a_sound_path_is_checked_once_and_one_gpu_never(comm):
    for device, expected in ((0, 0), (comm.rank, 1)):
        cuda.use_device(device)
        sent, received = Buffer(MIB, seed=comm.rank), Buffer(MIB)
        swap(comm, sent, received)
        assert checks() == expected
        comm.Barrier()
        gpucomm.trim()
        assert gpucomm.stats()["peer_checks"]["bytes"] == 0
        cuda.reset_counters()
        swap(comm.Dup(), sent, received)
        counters = cuda.counters()
        assert (counters["bytes_d2d"], counters["bytes_d2h"]) == (MIB, 0)
        assert gpucomm.stats()["peer_checks"]["bytes"] == 0
        assert counters["allocations"] == 1  # the ring
        received.check_seed(1 - comm.rank)
        assert routes_used() == {"ipc": 4}


@pytest.mark.mpi
def test_a_shared_array_is_opened_on_its_own_gpu(comm):
    """So sharing takes no path between GPUs, and a message from the view is checked like any."""
    cuda.use_device(comm.rank)
    source = Buffer(MIB, seed=3)
    with gpucomm.share(source.array) as export:
        view = comm.sendrecv(export.handle, 1 - comm.rank).open()
        assert gpucomm.pointer_info(view).device == 1 - comm.rank
        comm.Barrier()
        cuda.corrupt_peer_copies()
        comm.Sendrecv(view, comm.rank, recvbuf=Buffer(MIB).array)
        assert routes_used()["staged"] == 2
        view.close()
        comm.Barrier()
