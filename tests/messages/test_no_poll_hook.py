"""On an MPI with no poll hook, only the progress thread turns the engine inside MPI's own waits.

`ci/any-mpi no-hook` runs every multi-rank test this way.
"""

import pytest

import gpucomm
from tests.support import cuda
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


@pytest.mark.mpi(ranks=1, env={"NO_POLL_HOOK": "1"})
def test_gpucomms_waitall_takes_a_null_request_beside_an_open_one(comm):
    """MPICH's own aborts on that."""
    stream, received = cuda.Stream(), Buffer(1000)
    sent = Buffer(1000, seed=1, stream=stream)
    for wait in (gpucomm.Request.Waitall, gpucomm.Request.waitall):
        stream.delay(0.05)
        wait([gpucomm.Request(), comm.Irecv(received.array, 0), comm.Isend(sent.array, 0)])
        received.check_seed(1)
