"""When one rank's driver fails, each rank gets an error or the right result, and none hangs."""

import itertools
from random import Random

import pytest

import gpucomm
from tests.collectives import jobs
from tests.collectives.jobs import SMALL_LIMITS
from tests.collectives.memory import Memory
from tests.objects.arrays import scratch_in_use
from tests.support import cuda
from tests.support.environment import TWO_NODES
from tests.support.messages import eventually

pytestmark = pytest.mark.emulator

# None that the tests' own copies or the imitation arrays call.
SYMBOLS = (
    *("cuMemcpyDtoHAsync", "cuMemcpyHtoDAsync", "cuMemcpyDtoDAsync"),
    *("cuLaunchKernel", "cuEventQuery", "cuMemAlloc"),
)


@pytest.mark.parametrize(
    "seeds", [range(1), pytest.param(range(1, 9), marks=pytest.mark.slow)], ids=["quick", "long"]
)
@pytest.mark.parametrize("env", [{}, TWO_NODES], ids=["one node", "two nodes"])
@pytest.mark.mpi(ranks=3, env=SMALL_LIMITS, timeout=170)
def test_an_error_or_the_right_result(comm, env, seeds):
    from tests.collectives.cases import FORMS, NAMES, Case

    if env and not jobs.has_two_nodes(comm):
        return
    ring, memory, failures = comm.Create_cart([comm.size], [True]), Memory(), 0
    for seed, turn, name in itertools.product(seeds, range(2), NAMES):
        shared = Random(f"{seed} {turn} {name} {env}")
        case = Case(ring, memory, name, shared.choice(FORMS), shared.random())
        case.fill()
        fault = shared.choice(SYMBOLS), 999, shared.choice([1, 1, 2, None])
        if ring.rank == shared.randrange(ring.size):
            cuda.inject_fault(*fault)
        try:
            case.start()
            if case.request is not None:
                case.request.Wait()
        except gpucomm.GpucommError:
            failures += 1
            cuda.clear_faults()
            case.stream.synchronize()
        else:
            cuda.clear_faults()
            case.check()
        case.free()
        memory.start_over()
        eventually(lambda: scratch_in_use() == 0)
    assert comm.allreduce(failures) > 5
    Case(ring, memory, "Allreduce", "blocking", 0).run()
