"""A user-defined reduction runs inside gpucomm's calls, and may use or change the context."""

import numpy as np
import pytest

import gpucomm
from tests.support import cuda
from tests.support.messages import MIB, Buffer, swap

pytestmark = [pytest.mark.emulator, pytest.mark.mpi]


def addition(side_effect):
    from mpi4py import MPI

    def add(left, right, _):
        side_effect()
        np.frombuffer(right, "f4")[:] += np.frombuffer(left, "f4")

    return MPI.Op.Create(add, commute=True)


def reduce_everywhere(comm, operation, device):
    for count in (16, 1 << 16):
        for call in (comm.Allreduce, lambda *arguments: comm.Iallreduce(*arguments).Wait()):
            own = gpucomm.to_device(np.ones(count, "f4"), device=device)
            result = gpucomm.empty(count, "f4", device=device)
            yield
            call(own, result, operation)
            assert (result.to_numpy() == 2).all()


def check_messages(comm):
    cuda.use_device(0)
    for size in (1000, MIB):
        sent, received = Buffer(size, seed=comm.rank), Buffer(size)
        cuda.legacy_stream().delay(0.01)
        swap(comm, sent, received)
        received.check_seed(1 - comm.rank)


def test_a_reduction_sees_the_callers_context(comm):
    mine, seen = cuda.use_device(0), set()
    for _ in reduce_everywhere(comm, addition(lambda: seen.add(cuda.current_context())), 1):
        assert cuda.current_context() == mine
    assert mine in seen
    assert seen <= {mine, 0}  # the progress thread has none


def test_a_reduction_may_switch_device(comm):
    other = cuda.use_device(1)
    for _ in reduce_everywhere(comm, addition(lambda: cuda.call("cuCtxSetCurrent", other)), 0):
        cuda.use_device(0)
    check_messages(comm)
