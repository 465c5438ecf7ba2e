"""On an MPI with no poll hook, only the helper thread turns the engine inside MPI's own waits.

`ci/any-mpi no-hook` runs every multi-rank test this way.
"""

import pytest

from tests.support.messages import EACH_ROUTE, SIZES, Buffer


@pytest.mark.mpi(env={"NO_POLL_HOOK": "1"})
@pytest.mark.parametrize("env", EACH_ROUTE)
def test_mpi4pys_own_waits_complete_requests(comm, env):
    from mpi4py import MPI

    from gpucomm._mpi import table

    assert not table.capabilities()["poll_hook"]
    other = 1 - comm.rank
    sent = [Buffer(size, seed=comm.rank) for size in SIZES]
    received = [Buffer(size) for size in SIZES]
    receives = [comm.Irecv(buffer.array, other) for buffer in received]
    MPI.Request.Waitall([comm.Isend(buffer.array, other) for buffer in sent])
    while not MPI.Request.Testall(receives):
        pass
    for buffer in received:
        buffer.check_seed(other)
