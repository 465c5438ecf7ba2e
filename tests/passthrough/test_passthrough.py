"""The passthrough route. `ci/any-mpi cuda-aware` runs this with an MPI that has it."""

import os
import threading

import numpy as np
import pytest

import gpucomm
from tests.support import cuda
from tests.support.exporters import export
from tests.support.messages import MIB, Buffer, eventually, filled, held, routes_used, swap, warm_up

SIZE = 3 * MIB + 5
ALONE = {"GPUCOMM_ROUTES": "inline,passthrough"}
WITH_FALLBACK = {"GPUCOMM_ROUTES": "inline,passthrough,staged"}

is_aware = bool(os.environ.get("CUDA_AWARE_MPI"))
aware = pytest.mark.skipif(not is_aware, reason="CUDA_AWARE_MPI is not set")
unaware = pytest.mark.skipif(is_aware, reason="CUDA_AWARE_MPI is set")


def check_swap(comm, route, kinds=("device", "device")):
    sent, received = Buffer(SIZE, kinds[0], seed=comm.rank), Buffer(SIZE, kinds[1])
    gpucomm.reset_stats()
    swap(comm, sent, received)
    received.check_seed(1 - comm.rank)
    reasons = gpucomm.stats()["fallbacks"]
    assert routes_used() == {route: 2}
    return " ".join(reasons)


def test_it_is_off_unless_asked_for():
    from gpucomm._base import settings

    (setting,) = [row for row in settings.TABLE if row.name == "GPUCOMM_ROUTES"]
    assert "passthrough" not in setting.default


@unaware
@pytest.mark.mpi(env=WITH_FALLBACK)
def test_it_is_refused_without_cuda_support(comm):
    assert "passthrough: this MPI does not report CUDA support" in check_swap(comm, "staged")


@unaware
@pytest.mark.mpi(env=ALONE)
def test_a_refusal_with_no_other_route_names_the_cause(comm):
    with pytest.raises(gpucomm.TransferError, match="does not report CUDA support"):
        comm.Send(Buffer(SIZE).array, 1 - comm.rank)


@aware
@pytest.mark.mpi(env=ALONE)
def test_mpi_carries_the_bytes(comm):
    check_swap(comm, "passthrough")
    assert gpucomm.stats()["pinned"]["bytes"] == 0


@aware
@pytest.mark.mpi(env=WITH_FALLBACK)
def test_other_memory_is_staged(comm):
    for kind in ("pool", "vmm", "managed"):
        for kinds in ((kind, "device"), ("device", kind)):
            assert "only memory from cudaMalloc" in check_swap(comm, "staged", kinds)
    check_swap(comm, "staged", ("device", "host"))
    check_swap(comm, "passthrough")


@aware
@pytest.mark.mpi(env=ALONE)
def test_both_ends_come_after_their_streams(comm):
    warm_up(comm, SIZE)
    stream = cuda.Stream()
    for slow_rank in range(2):
        buffer = Buffer(SIZE, stream=stream)
        with held(stream) as latch:
            if comm.rank != slow_rank:
                latch.release()
            stream.fill(buffer.address, 7 + comm.rank, SIZE)
            request = (comm.Isend, comm.Irecv)[comm.rank](buffer.array, 1 - comm.rank)
            comm.Barrier()
            assert not any(request.Test() for _ in range(200))
            comm.Barrier()
        request.Wait()
        buffer.check(filled(SIZE, 7))


@aware
@pytest.mark.mpi(env=ALONE)
def test_it_moves_while_the_program_is_elsewhere_and_on_a_fresh_thread(comm):
    buffer = Buffer(SIZE, seed=None if comm.rank else 3)
    requests = []
    call = (comm.Isend, comm.Irecv)[comm.rank]
    thread = threading.Thread(target=lambda: requests.append(call(buffer.array, 1 - comm.rank)))
    gpucomm.reset_stats()
    thread.start()
    thread.join()
    eventually(lambda: gpucomm.stats()["routes"]["passthrough"]["messages"] == 1)
    requests[0].Wait()
    buffer.check_seed(3)


@aware
@pytest.mark.mpi(env=ALONE)
def test_it_moves_in_calls_that_the_progress_thread_makes_for_other_requests(comm):
    peer, room = 1 - comm.rank, np.empty(8000, np.uint8)
    sent, received = Buffer(SIZE, seed=comm.rank), Buffer(SIZE)
    idle = [comm.Irecv(room, peer, 1) for _ in range(100)]
    gpucomm.reset_stats()
    requests = [comm.Irecv(received.array, peer, 0), comm.Isend(sent.array, peer, 0)]
    eventually(lambda: gpucomm.stats()["routes"]["passthrough"]["messages"] == 2)
    for request in idle:
        request.Cancel()
    gpucomm.Request.Waitall(requests + idle)
    received.check_seed(peer)


@aware
@pytest.mark.mpi(env=ALONE)
def test_truncation_a_strided_view_and_a_collective(comm):
    from mpi4py import MPI

    if comm.rank == 0:
        comm.Send(Buffer(SIZE, seed=1).array, 1)
    else:
        short = Buffer(MIB)
        with pytest.raises(MPI.Exception) as caught:
            comm.Recv(short.array, 0)
        assert caught.value.Get_error_class() == MPI.ERR_TRUNCATE
        short.check(Buffer(SIZE, "host", seed=1).array[:MIB])

    buffer = Buffer(2 * MIB, seed=comm.rank)
    expected = buffer.read().copy()
    expected[::2] = Buffer(2 * MIB, "host", seed=0).array[::2]
    view = export("cai", buffer.address, MIB, np.uint8, strides=(2,))
    (comm.Send, comm.Recv)[comm.rank](view, 1 - comm.rank)
    buffer.check(expected)

    values = gpucomm.to_device(np.arange(MIB) * (comm.rank + 1))
    gpucomm.reset_stats()
    comm.Allreduce(MPI.IN_PLACE, values)
    assert set(routes_used()) == {"passthrough"}
    assert (values.to_numpy() == 3 * np.arange(MIB)).all()
