import pytest

from gpucomm._cli.launch import run_ranks

PROGRAM = """
import os
from mpi4py import MPI
rank = MPI.COMM_WORLD.rank
os.environ["GPUCOMM_PIPELINE_DEPTH"] = "18"[rank]
import numpy as np
import gpucomm

comm = gpucomm.wrap(MPI.COMM_WORLD)
data = [np.random.default_rng(seed).integers(0, 256, 300_001, np.uint8) for seed in (0, 1)]
source, target = gpucomm.to_device(data[rank]), gpucomm.to_device(0 * data[rank])
comm.Sendrecv(source, 1 - rank, recvbuf=target, source=1 - rank)
assert np.array_equal(target.to_numpy(), data[1 - rank])
assert gpucomm.stats()["routes"][os.environ["GPUCOMM_ROUTES"]]["messages"] == 2
"""


@pytest.mark.needs("one node")
@pytest.mark.mpi(launches_itself=True)
@pytest.mark.parametrize("route", ["staged", "bounce"])
def test_ranks_may_differ_in_their_depth(route):
    small_chunks = {"GPUCOMM_CHUNK_SIZE": "16K", "GPUCOMM_BOUNCE_SIZE": "64K"}
    environment = {"GPUCOMM_ROUTES": route, **small_chunks}
    assert run_ranks(2, ["-m", "mpi4py", "-c", PROGRAM], environment=environment, timeout=90) == 0
