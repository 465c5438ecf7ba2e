"""Seeded random calls of every collective in every form give what plain mpi4py gives."""

import itertools
from random import Random

import pytest

import gpucomm
from tests.collectives import jobs
from tests.collectives.jobs import NO_KERNELS, SMALL_LIMITS
from tests.collectives.memory import Memory
from tests.support import cuda
from tests.support.environment import TWO_NODES, has
from tests.support.messages import KIB, Buffer

SEEDS = [
    pytest.param(range(1), id="quick"),
    pytest.param(range(1, 9), id="long", marks=pytest.mark.slow),
]


def cases(comm, memory, seed, mixes=None):
    from tests.collectives.cases import FORMS, NAMES, NEIGHBORLY, Case

    graphs = jobs.topologies(comm)
    choice = Random(seed).choice
    for name, form in itertools.product(NAMES, FORMS):
        yield Case(choice(graphs) if name in NEIGHBORLY else comm, memory, name, form, seed, mixes)
    for graph in graphs:
        graph.Free()


def run_all(comms, seeds, mixes=None):
    memory = Memory()
    for seed, (number, comm) in itertools.product(seeds, enumerate(comms)):
        for case in cases(comm, memory, f"{seed}.{number}.{comm.size}", mixes):
            case.run()
    memory.free()


@pytest.mark.parametrize("seeds", SEEDS)
@pytest.mark.mpi(ranks=5, env=SMALL_LIMITS, timeout=170)
def test_one_to_five_ranks_on_one_node(comm, seeds):
    run_all(jobs.every_size(comm), seeds)


@pytest.mark.parametrize("seeds", SEEDS)
@pytest.mark.mpi(ranks=5, env=SMALL_LIMITS | TWO_NODES, timeout=170)
def test_two_nodes_interleaved_and_in_blocks(comm, seeds):
    if jobs.has_two_nodes(comm):
        run_all([comm, jobs.node_by_node(comm), comm.Split(comm.rank < 3)], seeds)


@pytest.mark.parametrize("seeds", SEEDS)
@pytest.mark.parametrize("env", [{}, TWO_NODES], ids=["one node", "two nodes"])
@pytest.mark.mpi(ranks=8, env=SMALL_LIMITS | jobs.A_GPU_EACH, timeout=400)
def test_eight_ranks_on_their_devices(comm, env, seeds):
    if env and not jobs.has_two_nodes(comm):
        return
    cuda.use_device(comm.rank % cuda.device_count())
    run_all([comm], seeds, ["device", "any device"])
    assert gpucomm.stats()["collectives"]["direct"] > 25 or not has("one node")


@pytest.mark.parametrize("seeds", SEEDS)
@pytest.mark.parametrize(
    "env",
    [
        pytest.param({}, id="default limits"),
        pytest.param(SMALL_LIMITS | {"GPUCOMM_SEGMENT_SIZE": "4KiB"}, id="in portions"),
        pytest.param(SMALL_LIMITS | {"GPUCOMM_SHARED_GPU_LIMIT": "20KiB"}, id="a shared GPU"),
        pytest.param(SMALL_LIMITS | NO_KERNELS, id="no PTX compiler"),
        pytest.param(SMALL_LIMITS | {"GPUCOMM_ROUTES": "inline,staged"}, id="staged only"),
    ],
)
@pytest.mark.mpi(ranks=3, timeout=170)
def test_other_settings(comm, env, seeds):
    cuda.use_device(comm.rank % cuda.device_count())
    run_all([comm], [f"{seed} {sorted(env)}" for seed in seeds])


@pytest.mark.compact
@pytest.mark.parametrize("seeds", SEEDS)
@pytest.mark.parametrize("env", [{}, TWO_NODES], ids=["one node", "two nodes"])
@pytest.mark.mpi(ranks=3, env=SMALL_LIMITS, timeout=170)
def test_many_in_flight_beside_messages(comm, env, seeds):
    """The messages have wildcards, so they would take anything of a collective's that they saw."""
    from mpi4py import MPI

    from tests.collectives.cases import FORMS, NAMES, Case

    if env and not jobs.has_two_nodes(comm):
        return
    ring, memory = comm.Create_cart([comm.size], [True]), Memory()
    before, after = ring.Shift(0, 1)
    # Between nodes, MPICH 5.0.2 itself can lose a message to a posted ANY_SOURCE receive.
    source = before if env else MPI.ANY_SOURCE
    sent = [Buffer(size, seed=ring.rank) for size in (100, 40 * KIB)]
    for seed in seeds:
        shared, local = Random(seed), Random(f"{seed} {ring.rank}")
        names = shared.sample(NAMES * 2, 2 * len(NAMES))
        for turn in range(6):
            batch = [
                Case(ring, memory, name, shared.choices(FORMS, [1, 4, 2])[0], f"{seed}.{turn}.{i}")
                for i, name in enumerate(names[turn::6])
            ]
            for case in batch:
                case.fill()
            received = [Buffer(buffer.size) for buffer in sent]
            requests = [ring.Irecv(buffer.array, source) for buffer in received]
            for case in batch:
                with case.named_on_failure():
                    case.start()
                if case is batch[ring.rank]:
                    requests += [ring.Isend(buffer.array, after) for buffer in sent]
            requests += [case.request for case in batch if case.request is not None]
            local.shuffle(requests)
            if turn % 2:
                MPI.Request.Waitall(requests)
            else:
                for request in requests:
                    request.Wait()
            for case in batch:
                case.check()
                case.free()
            for buffer in received:
                buffer.check_seed(before)
                buffer.free()
            memory.start_over()
    memory.free()
