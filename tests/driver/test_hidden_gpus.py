"""Ranks that each see only their own GPU, by CUDA_VISIBLE_DEVICES."""

import os

import pytest

import gpucomm
from tests.support import cuda
from tests.support.messages import MIB, Buffer, routes_used, swap

pytestmark = [pytest.mark.emulator, pytest.mark.mpi]


@pytest.mark.parametrize(
    ("kind", "is_corrupt", "route"),
    [("device", False, "ipc"), ("pool", False, "bounce"), ("device", True, "staged")],
)
def test_they_copy_directly_once_the_pattern_has_arrived_intact(kind, is_corrupt, route):
    from mpi4py import MPI

    os.environ["CUDA_VISIBLE_DEVICES"] = str(MPI.COMM_WORLD.rank)
    comm = gpucomm.wrap(MPI.COMM_WORLD)
    assert len(gpucomm.cuda.devices()) == 1
    if is_corrupt:
        cuda.corrupt_peer_copies()
    for turn in range(2):
        received = Buffer(MIB)
        swap(comm, Buffer(MIB, kind, seed=comm.rank), received)
        received.check_seed(1 - comm.rank)
        checks = comm.allgather(gpucomm.stats()["peer_checks"]["checks"])
        # A rank that hears of the damage in time has nothing left to check.
        first = [[1, 1], [0, 1], [1, 0]] if is_corrupt else [[1, 1]]
        assert checks in (first if turn == 0 else [[0, 0]])
        assert routes_used() == {route: 2}
