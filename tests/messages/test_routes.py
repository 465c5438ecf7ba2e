"""Each route carries the right bytes, and falls back to the next by itself."""

import numpy as np
import pytest

import gpucomm
from tests.support import cuda
from tests.support.environment import TWO_NODES
from tests.support.exporters import FRAMEWORKS, export
from tests.support.messages import (
    EACH_ROUTE,
    INLINE,
    KIB,
    MIB,
    RTS_SIZE,
    SIZES,
    SMALL_AND_LARGE,
    Buffer,
    pattern,
    route_of,
    routes_used,
    swap,
    unintercepted,
)


@pytest.mark.compact
@pytest.mark.mpi
@pytest.mark.parametrize("env", EACH_ROUTE)
def test_every_size_arrives_by_the_expected_route(comm, env):
    for size in SIZES:
        buffer = Buffer(size, seed=size if comm.rank == 0 else None)
        if comm.rank == 0:
            comm.Send(buffer.array, dest=1, tag=3)
        else:
            comm.Recv(buffer.array, source=0, tag=3)
        buffer.check_seed(size)
        route = "inline" if size <= INLINE else route_of(env)
        assert gpucomm.stats()["routes"][route] == {"messages": 1, "bytes": size}
        assert routes_used() == {route: 1}


@pytest.mark.mpi
def test_every_framework_sends_and_receives(comm):
    for size in SMALL_AND_LARGE:
        for framework in FRAMEWORKS:
            sent = Buffer(size, seed=comm.rank, framework=framework)
            received = Buffer(size, framework="cai" if framework == "jax" else framework)
            swap(comm, sent, received)
            received.check_seed(1 - comm.rank)
            assert routes_used() == {"inline" if size <= INLINE else "ipc": 2}


@pytest.mark.compact
@pytest.mark.mpi(ranks=1)
def test_messages_to_self(comm):
    for kind in ("device", "pool"):
        for size in SIZES:
            sent, received = Buffer(size, kind, seed=1), Buffer(size, kind)
            comm.Sendrecv(sent.array, 0, recvbuf=received.array)
            received.check_seed(1)
            assert routes_used() == {"inline" if size <= INLINE else "local": 2}
    on_host = Buffer(MIB, "host")
    comm.Sendrecv(Buffer(MIB, seed=2).array, 0, recvbuf=on_host.array)
    on_host.check_seed(2)


@pytest.mark.mpi(ranks=4, env=TWO_NODES)
def test_ranks_on_two_nodes_are_staged(comm):
    """Only MPICH can pretend to be two nodes; elsewhere all four ranks are neighbours."""
    from mpi4py import MPI

    node = unintercepted(comm).Split_type(MPI.COMM_TYPE_SHARED)
    neighbours = node.allgather(comm.rank)
    assert len(neighbours) == (2 if MPI.get_vendor()[0] == "MPICH" else 4)
    for distance in range(1, 4):
        peer = comm.rank ^ distance
        sent, received = Buffer(5 * MIB + 13, seed=comm.rank), Buffer(5 * MIB + 13)
        comm.Sendrecv(sent.array, peer, 0, received.array, peer, 0)
        received.check_seed(peer)
        assert routes_used() == {"ipc" if peer in neighbours else "staged": 2}
    assert gpucomm.stats()["ipc_cache"]["mappings"] == len(neighbours) - 1


@pytest.mark.mpi
def test_arrays_inside_one_allocation_arrive_whole(comm):
    for size in SMALL_AND_LARGE:
        block = Buffer(4 * size, seed=7 if comm.rank == 0 else None)
        expected = block.read().copy()
        source = pattern(4 * size, 7)
        for source_offset, target_offset in (
            (0, 2 * size + 9),
            (size + 3, 1),
            (3 * size, size + 5),
        ):
            if comm.rank == 0:
                comm.Send(export("cupy", block.address + source_offset, size, np.uint8), 1)
            else:
                comm.Recv(export("cupy", block.address + target_offset, size, np.uint8), 0)
                expected[target_offset:][:size] = source[source_offset:][:size]
        block.check(expected)


@pytest.mark.mpi(env={"GPUCOMM_BOUNCE_SIZE": "1M"})
def test_every_allocator_at_either_end(comm):
    kinds = ("device", "pool", "vmm", "managed")
    for size in (1000, 3 * MIB + 1):
        for source_kind in kinds:
            for target_kind in kinds:
                if comm.rank == 0:
                    buffer = Buffer(size, source_kind, seed=1)
                    comm.Send(buffer.array, 1)
                else:
                    buffer = Buffer(size, target_kind)
                    comm.Recv(buffer.array, 0)
                buffer.check_seed(1)
                buffer.free()
                is_exportable = source_kind in ("device", "vmm")
                route = "inline" if size <= INLINE else "ipc" if is_exportable else "bounce"
                if route == "bounce" and comm.rank == 0:
                    (reason,) = gpucomm.stats()["fallbacks"]
                    assert reason.lower() == f"ipc: {source_kind} memory cannot be exported"
                assert routes_used() == {route: 1}
                if route == "ipc":
                    gpucomm.trim()  # or the next allocation would meet this one's mapping


@pytest.mark.mpi
def test_a_new_allocation_at_an_old_address_gives_the_new_bytes(comm):
    addresses = []
    received = Buffer(4 * MIB)
    for seed in range(6):
        if comm.rank == 0:
            sent = Buffer(4 * MIB, seed=seed)
            addresses.append(sent.address)
            comm.Send(sent.array, 1)
            sent.free()
        else:
            comm.Recv(received.array, 0)
            received.check_seed(seed)
    assert comm.rank == 1 or len(set(addresses)) < len(addresses), "no address was reused"
    routes = routes_used()  # while a stale mapping is in the way, by bounce
    assert routes["ipc"] + routes.get("bounce", 0) == 6


@pytest.mark.emulator
@pytest.mark.mpi
def test_a_failed_open_is_remembered_by_both(comm):
    if comm.rank == 1:
        cuda.inject_fault("cuIpcOpenMemHandle", 801)
    for turn in range(3):
        buffer = Buffer(MIB, seed=turn if comm.rank == 0 else None)
        (comm.Send if comm.rank == 0 else comm.Recv)(buffer.array, 1 - comm.rank)
        buffer.check_seed(turn)
        reasons = sorted(gpucomm.stats()["fallbacks"])
        failure = "cuIpcOpenMemHandle failed with CUDA_ERROR_NOT_SUPPORTED"
        where = "when rank 1 received from rank 0"
        expected = [f"{route}: {failure} {where}" for route in ("bounce", "ipc")]
        assert reasons == (expected if turn == 0 else [])
        assert routes_used() == {"staged": 1}
        cuda.reset_counters()
    received = Buffer(MIB)
    swap(comm, Buffer(MIB, seed=comm.rank), received)
    received.check_seed(1 - comm.rank)
    assert routes_used() == {"staged": 2}
    assert cuda.counters()["cuIpcOpenMemHandle"] == cuda.counters()["cuIpcGetMemHandle"] == 0


@pytest.mark.emulator
@pytest.mark.mpi(env={"GPUCOMM_EMULATOR_FAULTS": "deny-hidden-devices"})
def test_each_rank_sees_another_gpu_as_device_0():
    import os

    from mpi4py import MPI

    os.environ["CUDA_VISIBLE_DEVICES"] = str(MPI.COMM_WORLD.rank)
    comm = gpucomm.wrap(MPI.COMM_WORLD)
    for turn in range(2):
        received = Buffer(MIB)
        swap(comm, Buffer(MIB, seed=comm.rank), received)
        received.check_seed(1 - comm.rank)
        assert bool(gpucomm.stats()["fallbacks"]) == (turn == 0)
        assert routes_used() == {"staged": 2}


@pytest.mark.emulator
@pytest.mark.mpi
def test_a_failed_export_falls_back(comm):
    cuda.inject_fault("cuIpcGetMemHandle", 801, nth=1)
    for route in ("bounce", "ipc"):
        received = Buffer(MIB)
        swap(comm, Buffer(MIB, seed=comm.rank), received)
        received.check_seed(1 - comm.rank)
        assert routes_used() == {route: 2}


@pytest.mark.emulator
@pytest.mark.mpi
def test_ranks_on_different_gpus(comm):
    cuda.use_device(comm.rank)
    for kind, route in (("device", "ipc"), ("pool", "bounce")):
        received = Buffer(MIB, kind)
        swap(comm, Buffer(MIB, kind, seed=comm.rank), received)
        received.check_seed(1 - comm.rank)
        assert routes_used() == {route: 2}
    assert not cuda.primary_is_active(1 - comm.rank)


@pytest.mark.mpi(env={"GPUCOMM_ROUTES": "ipc"})
def test_a_message_that_no_allowed_route_can_carry_raises(comm):
    with pytest.raises(gpucomm.TransferError, match=r"GPUCOMM_ROUTES.*pool memory cannot be"):
        comm.Send(Buffer(MIB, "pool").array, 1 - comm.rank)
    # Known only once the receive is matched, so both ends hear of it.
    with pytest.raises(gpucomm.TransferError, match=r"GPUCOMM_ROUTES.*host memory"):
        if comm.rank == 0:
            comm.Send(Buffer(MIB).array, 1)
        else:
            comm.Recv(Buffer(MIB, "host").array, 0)
    for size, route in ((RTS_SIZE, "inline"), (RTS_SIZE + 1, "ipc")):
        received = Buffer(size)
        swap(comm, Buffer(size, seed=comm.rank), received)
        received.check_seed(1 - comm.rank)
        assert routes_used() == {route: 2}


@pytest.mark.mpi
def test_the_receivers_setting_counts_too():
    from mpi4py import MPI

    from gpucomm._base import settings

    if MPI.COMM_WORLD.rank == 1:
        settings.ROUTES = ("inline", "staged")
    comm = gpucomm.wrap(MPI.COMM_WORLD)
    received = Buffer(300 * KIB)
    swap(comm, Buffer(300 * KIB, seed=comm.rank), received)
    received.check_seed(1 - comm.rank)
    assert routes_used() == {"staged": 2}


@pytest.mark.mpi(fresh=True)
def test_traffic_goes_on_after_a_device_reset(comm):
    for _ in range(2):
        cuda.use_device()
        for size in SMALL_AND_LARGE:
            for kind in ("device", "pool"):
                received = Buffer(size, kind)
                swap(comm, Buffer(size, kind, seed=comm.rank), received)
                received.check_seed(1 - comm.rank)
        assert routes_used() == {"inline": 4, "ipc": 2, "bounce": 2}
        comm.Barrier()
        cuda.call("cuDevicePrimaryCtxReset_v2", 0)
        comm.Barrier()
