"""Packs and unpacks keep the promises about streams, and cost the same for any number of runs."""

import numpy as np
import pytest

import gpucomm
from tests.layouts.memory import NO_KERNELS, WITH_AND_WITHOUT_KERNELS, Arena
from tests.support import cuda
from tests.support.messages import KIB, Buffer, eventually, held, swap

pytestmark = pytest.mark.mpi
EITHER_WAY = pytest.mark.parametrize("env", WITH_AND_WITHOUT_KERNELS)
# On a GPU, what holds a stream is itself a kernel.
EITHER_WAY_WITH_STREAMS = pytest.mark.parametrize(
    "env",
    [
        pytest.param({}, id="kernels"),
        pytest.param(NO_KERNELS, id="copies", marks=pytest.mark.emulator),
    ],
)


def scratch_in_use():
    scratch = gpucomm.stats()["scratch"]
    return scratch["bytes"] - scratch["idle_bytes"]


class Column:
    """Every other 16 bytes of an arena: `size` in all."""

    def __init__(self, size, stream=None, seed=0):
        self.arena = Arena(2 * size, seed=seed)
        self.model = self.arena.model((size // 16, 32), "u1")[:, :16]
        self.array = self.arena.like(self.model, stream=stream)

    def fill(self, stream, byte):
        stream.fill(self.arena.address, byte, self.arena.expected.size)
        self.arena.expected[:] = byte


def warm_up_scratch(comm, size, count):
    """Growing the pool, or mapping a peer's block, may wait for a stream that a test holds."""
    peer, sent = 1 - comm.rank, Column(size)
    spares = [Column(size) for _ in range(count)]
    requests = [comm.Irecv(spare.array, peer) for spare in spares]
    comm.Barrier()
    for _ in spares:
        comm.Send(bytes(size), peer)
    type(requests[0]).Waitall(requests)
    eventually(lambda: scratch_in_use() == 0)
    requests = [comm.Isend(sent.array, peer) for _ in spares]
    comm.Barrier()
    plain = Buffer(size)
    for _ in spares:
        comm.Recv(plain.array, peer)
    type(requests[0]).Waitall(requests)
    swap(comm, sent, spares[0])
    gpucomm.reset_stats()


@EITHER_WAY_WITH_STREAMS
def test_nonblocking_calls_come_after_a_held_stream_without_waiting_for_it(comm, env):
    stream, peer, other = cuda.Stream(), 1 - comm.rank, comm.Dup()
    free = [Column(128 * KIB, cuda.Stream(), seed) for seed in (comm.rank, 7)]
    free[1].model[...] = Column(128 * KIB, seed=peer).model
    for size in (KIB, 128 * KIB):
        warm_up_scratch(comm, size, 6)
    for size in (KIB, 128 * KIB):
        sent, received, replaced = (Column(size, stream) for _ in range(3))
        backwards = replaced.arena.like(replaced.model[::-1], stream=stream)
        with held(stream):
            sent.fill(stream, 1 + comm.rank)
            received.fill(stream, 0xEE)
            replaced.fill(stream, 3 + comm.rank)
            requests = [
                comm.Irecv(received.array, peer, 0),
                comm.Isend(sent.array, peer, 0),
                comm.Isendrecv_replace(backwards, peer, 1, peer, 1),
                comm.Isend(b"later", peer, 0),
            ]
            swap(other, *free)  # no internal stream is waiting for the stream
            assert not any(request.Test() for request in requests[:3])
            comm.Barrier()
        later = bytearray(5)
        comm.Recv(later, peer, 0)
        type(requests[0]).Waitall(requests)
        received.model[...], replaced.model[...] = 1 + peer, 3 + peer
        for column in (received, replaced, free[1]):
            column.arena.check()
        assert later == b"later"
        eventually(lambda: scratch_in_use() == 0)
    assert gpucomm.stats()["scratch"]["growths"] == 0


@EITHER_WAY
def test_a_replace_packs_before_it_unpacks_though_the_peer_receives_late(comm, env):
    for size in (KIB, 128 * KIB):
        for view in (comm, comm.nosync()):
            mine, theirs = Column(size, seed=comm.rank), Column(size, seed=1 - comm.rank)
            if comm.rank == 0:
                view.Sendrecv_replace(mine.array, 1, 0, 1, 0)
            else:
                view.Ssend(mine.array, 0)
                view.Recv(mine.array, 0)
            mine.model[...] = theirs.model
            mine.arena.check()


def test_on_stream_does_not_wait_on_the_ipc_route(comm):
    stream, peer, rounds, size = cuda.Stream(), 1 - comm.rank, 4, 128 * KIB
    view = comm.on_stream(stream.handle)
    sent, received = Column(size), Column(size)
    results = [Buffer(2 * size) for _ in range(rounds)]
    warm_up_scratch(comm, size, 2 * rounds)
    for _ in range(2):
        stream.delay(0.02)
        swap(view, sent, received)
        stream.synchronize()
    eventually(lambda: scratch_in_use() == 0)
    comm.Barrier()
    with held(stream):
        for turn, result in enumerate(results):
            sent.fill(stream, 2 * turn + comm.rank)
            received.fill(stream, 0xEE)
            swap(view, sent, received)
            source = received.arena.address
            cuda.call("cuMemcpyDtoDAsync_v2", result.address, source, 2 * size, stream.handle)
        comm.Barrier()
    stream.synchronize()
    for turn, result in enumerate(results):
        received.model[...] = 2 * turn + peer
        result.check(received.arena.expected)
    eventually(lambda: scratch_in_use() == 0)
    assert gpucomm.stats()["fallbacks"] == {}


@EITHER_WAY_WITH_STREAMS
def test_on_stream_and_another_contexts_stream_give_the_right_data(comm, env):
    peer, context = 1 - comm.rank, cuda.use_device(0)
    streams = [cuda.Stream()]
    if cuda.device_count() > 1:
        cuda.use_device(1)
        streams.append(cuda.Stream())
        cuda.use_device(0)
    assert cuda.current_context() == context
    for stream in streams:
        for size in (KIB, 128 * KIB):
            sent, received = Column(size), Column(size)
            stream.delay(0.02)
            sent.fill(stream, 1 + comm.rank)
            received.fill(stream, 0xEE)
            swap(comm.on_stream(stream.handle), sent, received)
            stream.synchronize()
            received.model[...] = 1 + peer
            received.arena.check()


@EITHER_WAY
def test_a_halo_exchange_moves_every_face(comm, env):
    """One column, as a view and as a subarray, and in place with Sendrecv_replace."""
    from mpi4py import MPI

    peer = 1 - comm.rank
    for rows in (64, 10_000):
        arena = Arena(rows * 48, seed=comm.rank)
        grid = arena.model((rows, 6), "i8")
        theirs = Arena(rows * 48, "host", peer).model((rows, 6), "i8")
        comm.Sendrecv(arena.like(grid[:, 1]), peer, 0, arena.like(grid[:, 5]), peer, 0)
        edge, halo, swapped = (
            [
                arena.like(grid),
                1,
                MPI.INT64_T.Create_subarray([rows, 6], [rows, 1], [0, n]).Commit(),
            ]
            for n in (4, 0, 3)
        )
        comm.Sendrecv(edge, peer, 0, halo, peer, 0)
        grid[:, [5, 0]] = theirs[:, [1, 4]]
        arena.check()
        comm.Sendrecv_replace(arena.like(grid[::-1, 2]), peer, 0, peer, 0)
        comm.Isendrecv_replace(swapped, peer, 0, peer, 0).Wait()
        grid[:, 2:4] = theirs[:, 2:4]
        arena.check()


@pytest.mark.emulator
def test_driver_calls_do_not_depend_on_the_number_of_runs(comm):
    polls = ("cuEventQuery", "cuThreadExchangeStreamCaptureMode", "cuCtx", "cuStreamGetCtx")
    cube, peer = gpucomm.empty((256, 256, 256), "f4"), 1 - comm.rank

    def calls(sent, received):
        for _ in range(2):
            cuda.reset_counters()
            comm.nosync().Sendrecv(sent, peer, 0, received, peer, 0)
        counts = cuda.counters()
        return {n: counts[n] for n in counts if n.startswith("cu") and not n.startswith(polls)}

    two_runs = calls(cube[:2, :128], cube[2:4, :128])
    for counts in (two_runs, calls(cube[:, 1], cube[:, 0]), calls(cube[:, :, 1], cube[:, :, 0])):
        assert counts["cuLaunchKernel"] == 2
        assert counts["cuMemcpyDtoDAsync"] == 1
        assert sum(counts.values()) < 40, counts
        waits = ("cuMemAlloc", "cuMemFree", "cuCtxSynchronize", "cuStreamSynchronize")
        assert not any(counts.get(name) for name in waits), counts


@pytest.mark.emulator
def test_a_failed_launch_is_reported_and_leaves_nothing_behind(comm):
    peer = 1 - comm.rank
    for size in (KIB, 128 * KIB):
        sent, received = Column(size, seed=comm.rank), Column(size)
        swap(comm, sent, received)
        cuda.inject_fault("cuLaunchKernel", 701, 1)
        with pytest.raises(gpucomm.DriverError, match="cuLaunchKernel"):
            swap(comm, sent, received)
        comm.Barrier()
        assert not comm.Iprobe()
        comm.Barrier()
        if comm.rank == 0:
            comm.Send(np.zeros(size, "u1"), peer)
        else:
            cuda.inject_fault("cuLaunchKernel", 701, 1)
            with pytest.raises(gpucomm.DriverError, match="cuLaunchKernel"):
                comm.Recv(received.array, peer)
        eventually(lambda: scratch_in_use() == 0)


@pytest.mark.mpi(env={"GPUCOMM_SCRATCH_LIMIT": "256K"})
@pytest.mark.parametrize("call", ["Send", "Recv", "Sendrecv_replace"])
def test_on_stream_does_not_run_ahead_with_scratch_over_its_limit(comm, call):
    """Else a loop would take more for every step that the host is ahead of the GPU."""
    from mpi4py.MPI import PROC_NULL

    stream, size = cuda.Stream(), 512 * KIB
    view = comm.on_stream(stream.handle)
    column, plain, spare = Column(size), Buffer(size, seed=comm.rank), Buffer(size)
    for _ in range(2):
        swap(view, plain, spare)
        stream.synchronize()
    comm.Barrier()
    if comm.rank == 1:
        stream.delay(0.3)
        dest, source = {"Send": (PROC_NULL, 0), "Recv": (0, PROC_NULL)}.get(call, (0, 0))
        view.Sendrecv(plain.array, dest, 0, spare.array, source, 0)
    elif call == "Sendrecv_replace":
        view.Sendrecv_replace(plain.array, 1, 0, 1, 0)
        assert stream.is_idle()
    else:
        getattr(view, call)(column.array, 1)
        assert scratch_in_use() == 0
    stream.synchronize()
