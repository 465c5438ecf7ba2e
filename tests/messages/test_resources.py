"""What steady traffic costs, and what is left afterwards."""

import os
import time
from pathlib import Path

import numpy as np
import pytest

import gpucomm
from tests.support import cuda
from tests.support.messages import EACH_ROUTE, MIB, Buffer, eventually, routes_used, swap

SET_UP = ("allocations", "registrations", "ipc_opens", "device_syncs", "cuEventCreate")


@pytest.mark.emulator
@pytest.mark.mpi
def test_a_repeated_large_message_is_one_device_copy(comm):
    buffer = Buffer(16 * MIB, seed=1 if comm.rank == 0 else None)
    transfer = comm.Send if comm.rank == 0 else comm.Recv
    transfer(buffer.array, 1 - comm.rank)
    cuda.reset_counters()
    for _ in range(5):
        transfer(buffer.array, 1 - comm.rank)
    counters = cuda.counters()
    assert (counters["copies_d2d"], counters["bytes_d2d"]) == (
        (5, 5 * 16 * MIB) if comm.rank == 1 else (0, 0)
    )
    unwanted = ("bytes_h2d", "bytes_d2h", *SET_UP)
    assert {name: counters[name] for name in unwanted} == dict.fromkeys(unwanted, 0)
    buffer.check_seed(1)


@pytest.mark.mpi
@pytest.mark.parametrize("env", EACH_ROUTE)
def test_steady_traffic_sets_nothing_up(comm, env):
    pairs = [(Buffer(size, seed=size), Buffer(size)) for size in (8, 50_000, 3 * MIB)]

    def rounds(count):
        for _ in range(count):
            for sent, received in pairs:
                swap(comm, sent, received)

    rounds(2)
    gpucomm.reset_stats()
    if cuda.EMULATED:
        cuda.reset_counters()
    rounds(10)
    if cuda.EMULATED:
        assert [cuda.counters()[name] for name in SET_UP[:-1]] == [0, 0, 0, 0]
    stats = gpucomm.stats()
    assert [stats[pool]["growths"] for pool in ("pinned", "landing", "bounce")] == [0, 0, 0]
    assert stats["ipc_cache"]["opens"] == 0
    for _, received in pairs:
        received.check_seed(received.size)


@pytest.mark.mpi
def test_trim_releases_everything_and_traffic_goes_on(comm):
    kinds = [("device", "device"), ("pool", "device"), ("device", "host"), ("host", "device")]
    for _ in range(2):
        for size in (8, MIB):
            for source_kind, target_kind in kinds:
                received = Buffer(size, target_kind)
                swap(comm, Buffer(size, source_kind, seed=1), received)
                received.check_seed(1)
        held = [("pinned", "bytes"), ("bounce", "bytes"), ("landing", "idle_bytes")]
        held.append(("ipc_cache", "mappings"))
        assert all(gpucomm.stats()[pool][key] for pool, key in held)
        comm.Barrier()
        gpucomm.trim()
        assert not any(gpucomm.stats()[pool][key] for pool, key in held)
        comm.Barrier()


@pytest.mark.mpi(env={"GPUCOMM_LANDING_LIMIT": "3M"})
def test_idle_host_receive_buffers_stay_within_their_limit(comm):
    peer, received = 1 - comm.rank, [Buffer(MIB) for _ in range(8)]
    requests = [comm.Irecv(buffer.array, peer) for buffer in received]
    requests += [comm.Isend(Buffer(MIB, "host", seed=seed).array, peer) for seed in range(8)]
    gpucomm.Request.Waitall(requests)
    for seed, buffer in enumerate(received):
        buffer.check_seed(seed)
    assert gpucomm.stats()["landing"]["idle_bytes"] == 3 * MIB


def address_space():
    with open("/proc/self/statm") as statm:
        return int(statm.read().split()[0]) * os.sysconf("SC_PAGE_SIZE")


def has_no_worker():
    try:
        return all(
            "worker" not in path.read_text() for path in Path("/proc/self/task").glob("*/comm")
        )
    except OSError:  # a thread has just ended
        return False


# The C library would reserve 64 MiB more whenever another thread first allocates.
@pytest.mark.mpi(
    ranks=1, fresh=True, env={"GPUCOMM_LANDING_LIMIT": "140M", "MALLOC_ARENA_MAX": "1"}
)
def test_posted_receives_take_their_own_size_and_leave_no_more_than_the_limit(comm):
    array, slack = gpucomm.empty(65 * MIB, "u1"), 8 * MIB
    # Leaves a worker's stack for the next worker. The driver's first thread may take the first.
    for _ in range(2):
        comm.Sendrecv(b"first use", 0, 0, array)
        gpucomm.trim()
        eventually(has_no_worker)
    before = address_space()
    requests = [comm.Irecv(array) for _ in range(8)]
    assert address_space() - before < 8 * 65 * MIB + slack
    for request in requests:
        comm.Send(b"short", 0)
        request.Wait()
    assert address_space() - before < 140 * MIB


@pytest.mark.compact
@pytest.mark.mpi(fresh=True, env={"GPUCOMM_EMULATOR_DELAY_US": "0"})
def test_more_receives_can_be_posted_than_there_are_memory_maps(comm):
    from mpi4py import MPI

    count, too_long = 35_000 if comm.rank else 0, Buffer(MIB, "host")
    alone, rows = gpucomm.wrap(MPI.COMM_SELF), gpucomm.empty((count + 1, 1), "i8")
    requests = [alone.Irecv(rows[row]) for row in range(count)]
    # These areas have no guard page, and Open MPI writes past the end of a plain buffer.
    for size in (8, 8000):
        if comm.rank == 0:
            comm.Send(too_long.array, 1)
            comm.Send(Buffer(size, "host", seed=1).array, 1)
            continue
        received = Buffer(size)
        with pytest.raises(MPI.Exception) as raised:
            comm.Recv(received.array, 0)
        assert raised.value.Get_error_class() == MPI.ERR_TRUNCATE
        comm.Recv(received.array, 0)
        received.check_seed(1)
    for row, request in enumerate(requests):
        alone.Send(np.array([row]), 0)
        request.Wait()
    assert rows.to_numpy()[:count, 0].tolist() == list(range(count))


@pytest.mark.mpi(env={"GPUCOMM_IPC_CACHE_LIMIT": "4M"})
def test_a_peers_freed_memory_is_let_go(comm):
    received, kept = Buffer(MIB), []
    for turn in range(200):
        if comm.rank == 0:
            kept.append(Buffer(MIB, seed=turn))
            comm.Send(kept[-1].array, 1)
            if len(kept) > 10:
                kept.pop(0).free()
        else:
            comm.Recv(received.array, 0)
            received.check_seed(turn)
            # The limit, and the latest allocation.
            eventually(lambda: gpucomm.stats()["ipc_cache"]["mapped_bytes"] <= 6 * MIB)
        comm.Barrier()
    for buffer in kept:
        buffer.free()
    eventually(lambda: gpucomm.stats()["ipc_cache"]["mapped_bytes"] == 0)
    if cuda.EMULATED:
        eventually(lambda: cuda.counters()["held_bytes"] == 0)
    assert routes_used() == {"ipc": 200}


def context_switches():
    total = 0
    for thread in os.listdir("/proc/self/task"):
        with open(f"/proc/self/task/{thread}/status") as status:
            total += sum(int(line.split()[1]) for line in status if "ctxt_switches" in line)
    return total


@pytest.mark.emulator
@pytest.mark.mpi
@pytest.mark.needs("a progress thread")
def test_an_idle_process_does_not_tick(comm):
    def is_quiet():
        before = context_switches()
        time.sleep(0.2)
        return context_switches() - before < 20

    request = comm.Irecv(Buffer(MIB).array, 1 - comm.rank)
    assert not is_quiet()
    comm.Barrier()
    comm.Send(Buffer(MIB).array, 1 - comm.rank)
    request.Wait()
    eventually(is_quiet)
