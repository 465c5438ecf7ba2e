"""Sharing and messages in one job, over one mapping cache."""

import os
import sys

import numpy as np
import pytest

import gpucomm
from tests.support import cuda

SIZE = 2 << 20
PART = slice(4096, 4096 + (256 << 10))
PART_SIZE = PART.stop - PART.start


def filled(byte, size=SIZE):
    return gpucomm.to_device(np.full(size, byte, np.uint8))


def plain_world():
    from mpi4py import MPI

    return MPI.COMM_WORLD


@pytest.mark.mpi(ranks=2, env={"GPUCOMM_IPC_CACHE_LIMIT": "1", "GPUCOMM_ROUTES": "ipc"})
def test_slices_of_twenty_allocations_in_flight_and_one_shared(comm):
    world = plain_world()
    if comm.rank == 0:
        arrays = [filled(n) for n in range(20)]
        with gpucomm.share(arrays[7]) as export:
            world.send(export.handle, 1)
            for _ in range(3):
                for request in [comm.Isend(array[PART], 1) for array in arrays]:
                    request.Wait()
        world.Barrier()
        assert export.wait_closed(0)
        assert arrays[7][:2].to_numpy().tolist() == [99, 7]
        return

    view = world.recv(source=0).open()
    for _ in range(3):
        arrived = [filled(255, PART_SIZE) for _ in range(20)]
        for request in [comm.Irecv(array, 0) for array in arrived]:
            request.Wait()
        assert all((array.to_numpy() == n).all() for n, array in enumerate(arrived))
        gpucomm.trim()
        assert gpucomm.stats()["ipc_cache"]["mappings"] == 1
        assert (view.to_numpy() == 7).all()
    view[0] = 99
    view.close()
    cache = gpucomm.stats()["ipc_cache"]
    assert cache["opens"] == cache["closes"] >= 1 + 3 * 19
    assert cache["hits"] >= 3
    if cuda.EMULATED:
        counters = cuda.counters()
        assert (counters["cuIpcCloseMemHandle"], counters["open_mappings"]) == (cache["opens"], 0)
    world.Barrier()


@pytest.mark.mpi(ranks=2, env={"GPUCOMM_ROUTES": "ipc"})
def test_a_view_is_a_message_buffer_and_may_close_in_flight(comm):
    world = plain_world()
    if comm.rank == 0:
        shared = filled(0)
        with gpucomm.share(shared) as export:
            world.send(export.handle, 1)
            world.Barrier()
        assert not export.wait_closed(0)
        comm.Send(filled(5), 1)
        assert export.wait_closed(20)
        assert (shared.to_numpy() == 5).all()
    else:
        with world.recv(source=0).open() as view:
            request = comm.Irecv(view, 0)
        world.Barrier()
        request.Wait()
    world.Barrier()


@pytest.mark.mpi(ranks=2)
def test_a_view_can_be_sent(comm):
    world = plain_world()
    if comm.rank == 0:
        arrived = filled(0)
        with gpucomm.share(filled(6)) as export:
            world.send(export.handle, 1)
            comm.Recv(arrived, 1)
        assert (arrived.to_numpy() == 6).all()
        assert export.wait_closed(20)
    else:
        with world.recv(source=0).open() as view:
            comm.Send(view, 0)
    world.Barrier()


def in_a_child(action):
    sys.stdout.flush()
    child = os.fork()
    if child == 0:
        status = 1
        try:
            action()
            status = 0
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.mpi(ranks=2, fresh=True)
def test_forks_before_and_after_device_traffic(comm):
    other = 1 - comm.rank
    comm.Sendrecv(np.zeros(1 << 20), other, recvbuf=np.empty(1 << 20), source=other)

    def use_cuda():
        with gpucomm.share(filled(3)) as export, export.handle.open() as view:
            assert (view.to_numpy() == 3).all()

    in_a_child(use_cuda)

    ours, arrived = filled(comm.rank), filled(9)
    comm.Sendrecv(ours, other, recvbuf=arrived, source=other)
    before = gpucomm.stats()["ipc_cache"]
    assert before["mappings"] > 0
    in_a_child(gpucomm.trim)
    arrived[...] = 9
    comm.Sendrecv(ours, other, recvbuf=arrived, source=other)
    assert (arrived.to_numpy() == other).all()
    after = gpucomm.stats()["ipc_cache"]
    assert (after["opens"], after["closes"]) == (before["opens"], 0)
    plain_world().Barrier()
