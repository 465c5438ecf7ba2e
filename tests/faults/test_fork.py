"""A forked child must not wait for a lock that one of its parent's threads held."""

import os
import signal
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest

import gpucomm
from tests.support import cuda
from tests.support.messages import KIB, Buffer, eventually, held, only


@pytest.mark.emulator
@pytest.mark.mpi
@pytest.mark.parametrize("env", [only("ipc"), only("bounce")])  # the check's pattern; the ring
def test_a_child_can_trim_while_its_parent_allocates(comm, env):
    cuda.use_device(comm.rank)
    buffer = Buffer(300 * KIB, seed=None if comm.rank else 1)
    if comm.rank:
        comm.Recv(buffer.array, 0)
        buffer.check_seed(1)
        return
    warnings.simplefilter("ignore", DeprecationWarning)  # of a fork beside threads
    with ThreadPoolExecutor(1) as pool:
        with held(cuda.Stream()):
            cuda.reset_counters()
            sending = pool.submit(comm.Send, buffer.array, 1)
            eventually(lambda: cuda.counters()["cuMemAlloc"])
            child = os.fork()
            if child == 0:
                signal.alarm(5)
                gpucomm.trim()
                os._exit(0)
        sending.result()
    assert os.waitpid(child, 0)[1] == 0
