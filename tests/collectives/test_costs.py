"""What a collective costs, by the emulator's counters and by `stats()`."""

import numpy as np
import pytest

import gpucomm
from tests.collectives import jobs
from tests.support import cuda
from tests.support.environment import TWO_NODES
from tests.support.messages import KIB, MIB, unintercepted

pytestmark = pytest.mark.emulator


def counted(comm, call):
    """The emulator's counters and gpucomm's, for a call that has been made before."""
    call()
    comm.Barrier()
    cuda.reset_counters()
    gpucomm.reset_stats()
    call()
    comm.Barrier()
    return cuda.counters(), gpucomm.stats()


def ones(size):
    return gpucomm.to_device(np.ones(size // 4, np.float32))


@pytest.mark.mpi(ranks=3)
def test_large_collectives_on_a_node_move_no_host_bytes_and_allocate_nothing(comm):
    from mpi4py import MPI

    sent, received = ones(16 * MIB), ones(16 * MIB)
    part, whole, results = sent[: 64 * KIB], sent[: 192 * KIB], received[: 192 * KIB]
    calls = {
        "Allreduce": lambda: comm.Allreduce(sent, received),
        "Bcast": lambda: comm.Bcast(sent, root=1),
        "Iallreduce": lambda: comm.Iallreduce(MPI.IN_PLACE, whole, MPI.MAX).Wait(),
        "Allgather": lambda: comm.Allgather(part, results),
        "Alltoall": lambda: comm.Alltoall(whole, results),
        "Alltoallv": lambda: comm.Alltoallv(MPI.IN_PLACE, results),
        "Gather": lambda: comm.Gather(part, results),
        "Scatterv": lambda: comm.Scatterv(whole, received[: 64 * KIB]),
        "Reduce": lambda: comm.Reduce(whole, results),
        "Reduce_scatter_block": lambda: comm.Reduce_scatter_block(whole, received[: 64 * KIB]),
        "Scan": lambda: comm.Scan(whole, results),
        "Exscan": lambda: comm.Exscan(whole, results),
    }
    for name, call in calls.items():
        counters, _ = counted(comm, call)
        for counter in ("bytes_d2h", "bytes_h2d", "allocations", "registrations", "ipc_opens"):
            assert counters[counter] == 0, (name, counter)
        assert counters["device_syncs"] == 0, name
        if name == "Allreduce":
            assert (received.to_numpy() == 3).all()


@pytest.mark.mpi
@pytest.mark.needs("a progress thread")
def test_a_small_allreduce_is_one_copy_down_and_one_up(comm):
    sent, received = ones(4), ones(4)
    counters, _ = counted(comm, lambda: comm.Allreduce(sent, received))
    copies = [counters[f"copies_{way}"] for way in ("d2h", "h2d", "d2d")]
    assert copies == [1, 1, 0] and counters["cuLaunchKernel"] == counters["allocations"] == 0
    assert received.to_numpy() == [2]

    on_host = np.ones(MIB, np.float32)
    counters, _ = counted(comm, lambda: comm.Allreduce(on_host, on_host.copy()))
    assert counters["calls"] == counters["cuPointerGetAttributes"]


def gpu_operations(counters):
    copies = sum(counters[f"copies_{way}"] for way in ("h2d", "d2h", "d2d"))
    return copies + counters["cuLaunchKernel"] + counters["cuMemsetD8Async"]


def check_counted_targets(comm, size):
    from mpi4py import MPI

    sent, received = (gpucomm.empty(size // 4, "float32", device=comm.rank) for _ in range(2))
    block = sent[: size // 4 // comm.size]
    # With the bytes that may leave the busiest GPU, over the size.
    calls = {
        "Allreduce": (1.8, lambda: comm.Allreduce(sent, received)),
        "Allreduce in place": (1.8, lambda: comm.Allreduce(MPI.IN_PLACE, received)),
        "Allgather": (1, lambda: comm.Allgather(block, received)),
        "Alltoall": (1, lambda: comm.Alltoall(sent, received)),
        "Bcast": (1.25, lambda: comm.Bcast(sent, root=3)),
    }
    for name, (most_leaving, call) in calls.items():
        counters, stats = counted(comm, call)
        assert gpu_operations(counters) <= 1 and not stats["fallbacks"], name
        assert counters["calls"] - counters["cuEventQuery"] <= 24, (name, counters)
        assert counters["allocations"] == counters["bytes_d2h"] == counters["bytes_h2d"] == 0, name
        leaving = [counters[f"bytes_leaving_{device}"] for device in range(comm.size)]
        busiest = unintercepted(comm).allreduce(np.array(leaving)).max() / size
        assert 0.8 < busiest <= most_leaving, (name, busiest)
        if comm.rank == 0:
            calls_made = counters["calls"] - counters["cuEventQuery"]
            print(f"{name}, {size} B: {calls_made} driver calls, {busiest:.3f} leaving")


@pytest.mark.parametrize("size", [MIB, pytest.param(256 * MIB, marks=pytest.mark.slow)])
@pytest.mark.mpi(ranks=8, env=jobs.A_GPU_EACH, timeout=900)
@pytest.mark.needs("a progress thread")
def test_a_warm_call_on_eight_gpus_is_one_kernel(comm, size):
    from mpi4py import MPI

    from gpucomm._p2p import housekeeping

    housekeeping.switch_off()  # its calls come by the second, and an emulated kernel takes several
    cuda.use_device(comm.rank)
    scalar, gathered = (gpucomm.to_device(np.ones(n), device=comm.rank) for n in (1, 8))
    persistent = comm.Allreduce_init(MPI.IN_PLACE, scalar)
    gradients = [gpucomm.to_device(np.ones(n, "f4"), device=comm.rank) for n in range(1, 1600, 10)]
    bundle = gpucomm.bundle(gradients)
    for operations, call in (
        (1, lambda: (persistent.Start(), persistent.Wait())),
        (1, lambda: comm.Allgatherv(scalar, [gathered, [1] * 8])),
        (3, lambda: comm.Allreduce(MPI.IN_PLACE, bundle)),
    ):
        counters, stats = counted(comm, call)
        assert gpu_operations(counters) <= operations, stats
        assert counters["allocations"] == 0
    check_counted_targets(comm, size)
    assert len(gradients) == 160
    assert all((it.to_numpy() == 64).all() for it in (scalar, gathered, *gradients))


@pytest.mark.mpi
def test_a_neighbour_collective_is_one_kernel(comm):
    pair = comm.Create_dist_graph_adjacent([1 - comm.rank] * 6, [1 - comm.rank] * 6)
    sent, received = ones(6 * KIB), ones(6 * KIB)
    counters, _ = counted(comm, lambda: pair.Neighbor_alltoall(sent, received))
    assert gpu_operations(counters) == counters["cuLaunchKernel"] == 1


@pytest.mark.mpi(ranks=5, env={"GPUCOMM_ROUTES": "inline,bounce"})
def test_the_rounds_of_an_allreduce_by_messages_do_not_grow_with_the_ranks(comm):
    sent, received, costs = ones(MIB), ones(MIB), {}
    for part in jobs.every_size(comm):
        counters, stats = counted(part, lambda part=part: part.Allreduce(sent, received))
        assert (received.to_numpy() == part.size).all()
        costs[part.size] = (counters["cuLaunchKernel"], stats["collectives"]["rounds"])
    everyones = unintercepted(comm).allgather(costs)
    worst = {n: np.max([it[n] for it in everyones if n in it], 0) for n in range(2, 6)}
    assert (worst[2] > 0).all() and all((worst[n] <= worst[2]).all() for n in worst), worst


@pytest.mark.parametrize("env", [{}, TWO_NODES], ids=["one node", "two nodes"])
@pytest.mark.mpi(ranks=3, env={"GPUCOMM_SEGMENT_SIZE": "96KiB", "GPUCOMM_INLINE_LIMIT": "4KiB"})
def test_scratch_does_not_grow_with_the_message(comm, env):
    """Idle scratch is kept, so what is held at the end is the most that was held."""
    from mpi4py import MPI

    if env and not jobs.has_two_nodes(comm):
        return
    held = []
    for size in (768 * KIB, 3072 * KIB):
        sent, received = ones(size), ones(size)
        cuda.reset_counters()
        comm.Allreduce(sent, received)
        assert (received.to_numpy() == 3).all()
        comm.Allreduce(MPI.IN_PLACE, sent[::2], MPI.MAX)
        comm.Scan(sent, received)
        comm.Reduce_scatter_block(MPI.IN_PLACE, received)
        comm.Alltoall(MPI.IN_PLACE, received)
        comm.Bcast(sent[::2])
        held.append(gpucomm.stats()["scratch"]["bytes"])
    assert cuda.counters()["allocations"] == 0 and 0 < held[0] == held[1], held


@pytest.mark.mpi(ranks=5, env=TWO_NODES)
def test_a_broadcast_crosses_the_network_once(comm):

    if not jobs.has_two_nodes(comm):
        return
    size = 2 * MIB
    array, other = ones(size), ones(size)
    calls = {
        "Bcast": (1, lambda: comm.Bcast(array, root=0)),
        "Bcast from the smaller node": (1, lambda: comm.Bcast(array, root=3)),
        "bcast": (1, lambda: comm.bcast({"weights": array}, root=2)),
        "Allreduce": (2, lambda: comm.Allreduce(array, other)),
    }
    for name, (crossings, call) in calls.items():
        counters, stats = counted(comm, call)
        if name != "bcast":
            assert stats["collectives"]["direct"] > 0 == stats["routes"]["ipc"]["bytes"], name
        # Both ends count a message.
        staged = unintercepted(comm).allreduce(stats["routes"]["staged"]["bytes"])
        assert staged == 2 * crossings * size, name
        for way in ("bytes_d2h", "bytes_h2d"):
            assert unintercepted(comm).allreduce(counters[way]) == crossings * size, name
